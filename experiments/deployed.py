"""BloodMNIST at three deployed sites on loopback, which share this machine with the server."""

import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

from experiments.lab import Lab, Row, fedunlearn, print_table
from fedunlearn.cli.display import progress_bars
from fedunlearn.deployment.local import local_deployment

ROUNDS, RECORDS = 3, 200


def case(lab: Lab) -> Row:
    given = {"dataset": str(lab.data / "bloodmnist.npz"), "clients": 3}
    with (
        tempfile.TemporaryDirectory(dir=lab.work) as name,
        progress_bars() as report,
        local_deployment(Path(name, "federation"), given, report) as deployment,
    ):
        deployment.train(ROUNDS)
        site, rounds = deployment.federation.site("client-1"), deployment.federation.state.rounds
        (file := Path(name, "ids.txt")).write_text("\n".join(site.index.columns["ids"][:RECORDS]))
        times = [time.perf_counter()]
        fedunlearn("client", "request", site.directory, "--records", file, "--wait")
        times.append(time.perf_counter())
        fedunlearn("client", "leave", deployment.federation.site("client-0").directory)
        records, withdrawal = np.diff([*times, time.perf_counter()]).tolist()
        deployment.federation.reload()
        statuses = {receipt.status for receipt in deployment.federation.state.receipts.values()}
    seconds = float(np.median([trained.seconds for trained in rounds]))
    return {
        "round": seconds,
        "records": records,
        "withdrawal": withdrawal,
        "status": sorted(statuses),
    }


def main() -> None:
    lab = Lab.from_arguments("deployed", __doc__)
    rows = lab.run({"Three sites": partial(case, lab)})
    print_table(rows, ["round", "records", "withdrawal", "status"])


if __name__ == "__main__":
    main()
