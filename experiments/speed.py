"""Speed and memory on BloodMNIST, seed 0. Run it on an idle machine, before the other experiments.

A round's time is the median over all rounds but the first, which includes start-up. Memory is the
peak of all processes' proportional set sizes together, so a shared library counts once. Reading
it takes a tenth of a core, so it has runs of its own.
"""

import contextlib
import json
import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from experiments import federations
from experiments.lab import Lab, Row, fedunlearn, forget, print_table

STOCK = Path(__file__).parent / "stock"


def peak(work: Callable[[], object]) -> Row:
    most, done = 0, threading.Event()

    def watch() -> None:
        nonlocal most
        while not done.wait(1):
            with contextlib.suppress(psutil.Error):
                children = psutil.Process().children(recursive=True)
                most = max(most, sum(child.memory_full_info().pss for child in children))

    threading.Thread(target=watch, daemon=True).start()
    try:
        work()
        return {"peak_gb": most / 1e9}
    finally:
        done.set()


def ours(lab: Lab) -> Row:
    status = json.loads(fedunlearn("status", federations.with_paper_marker(lab), "--json"))
    seconds = np.median([trained["seconds"] for trained in status["rounds"][1:]])
    return {"seconds": float(seconds), "test_accuracy": 100 * status["test"]["accuracy"]}


def stock(lab: Lab) -> Row:
    """With one core a client, which is faster than Flower's default of two."""
    result, federation = lab.work / "stock.json", federations.with_paper_marker(lab)
    flags = ["--run-config", f"federation='{federation}' rounds=20 result='{result}'"]
    flags += ["--federation-config", "num-supernodes=10 client-resources-num-cpus=1"]
    fedunlearn("isolate", "flwr", "run", STOCK, "--stream", *flags)
    figures = json.loads(result.read_text())
    return {
        "seconds": float(np.median(np.diff(figures["times"])[1:])),
        "test_accuracy": 100 * figures["accuracy"],
    }


def request(lab: Lab, method: str) -> Row:
    with lab.scratch(federations.with_paper_marker(lab)) as directory:
        flags, started = federations.marked_records(directory), time.perf_counter()
        seconds = forget(directory, *flags, f"--method={method}")["seconds"]
        whole = time.perf_counter() - started
    return {"seconds": whole, "unlearning": seconds["unlearning"], "evidence": seconds["evidence"]}


def crowd(lab: Lab, clients: int) -> None:
    with tempfile.TemporaryDirectory(dir=lab.work) as directory:
        flags = ["--dataset", lab.data / "bloodmnist.npz", "--clients", clients, "--rounds", 2]
        fedunlearn("train", directory, *flags)


def main() -> None:
    lab = Lab.from_arguments("speed", __doc__)
    cases = {
        "A round: fedunlearn": partial(ours, lab),
        "A round: stock Flower": partial(stock, lab),
        "forget": partial(request, lab, "maverick"),
        "forget --method retrain": partial(request, lab, "retrain"),
        "Memory: training 10 clients": partial(peak, partial(crowd, lab, 10)),
        "Memory: training 100 clients": partial(peak, partial(crowd, lab, 100)),
        "Memory: forget": partial(peak, partial(request, lab, "maverick")),
    }
    rows = lab.run(cases)
    print_table(rows, ["seconds", "test_accuracy", "unlearning", "evidence", "peak_gb"])


if __name__ == "__main__":
    main()
