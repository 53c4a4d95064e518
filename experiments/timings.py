"""Times the commands and API calls, for both strategies. Use an idle machine.

The images are DermaMNIST's, moved by a few pixels so that no two are alike, three to a patient.
Memory is the peak of the largest process. A FedAvg federation gets one round, and `central` one
epoch. `experiments.deployed` times what needs a running server.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import cache, partial
from multiprocessing import get_context
from multiprocessing.pool import Pool
from pathlib import Path

import numpy as np

import fedunlearn
from experiments.lab import CLI, Lab, Row, print_table, run_steps
from fedunlearn.federation.filing import draft_requests
from fedunlearn.request import RequestSpec
from fedunlearn.runtime.job import Forget
from fedunlearn.settings import Forgetting

SIZES = (1_200, 12_000, 120_000)
STRATEGIES = {
    "fedavg": ["--rounds=1", "--set=guard.budget=100"],
    "ridge": ["--strategy=ridge", "--set=ridge.input-size=32"],
}
CLIENTS, REPORTED, LISTED, IMAGES_A_REQUEST = 10, 200, 2000, 12
APART = {
    "deploy create": "d --address=127.0.0.1:9443 --dataset=data.npz",
    "client join": "s d/invitation.json --dataset=data.npz --share=site-1",
    "client request": "s --patient=p1",
    "client update": "s --dataset=more.npz --share=site-1",
    "central": "c --dataset=data.npz --set=training.epochs=1",
}
"""Commands that use no simulation."""
MODULE_CALLS = """
import numpy as np, torch, fedunlearn as fu
model, data = fu.load("f", force=True), np.load("new.npz")
x, y = torch.tensor(data["train_images"]).permute(0, 3, 1, 2) / 255, data["train_labels"]
sets = dict(forget=(x[:200], y[:200]), retain=(x[600:], y[600:]), unseen=(x[200:600], y[200:600]))
fu.audit(model.network, fu.unlearn(model.network, **sets).candidate, **sets)
"""


def write_data(lab: Lab, file: Path, count: int, first: int = 0) -> None:
    source = np.load(lab.data / "dermamnist.npz")
    images, labels = source["train_images"], source["train_labels"].ravel()
    arrays = {f"{s}_{k}": source[f"{s}_{k}"] for s in ("val", "test") for k in ("images", "labels")}
    rows = np.arange(first, first + count)
    copies, originals = np.divmod(rows, len(images))
    moved = [
        np.roll(images[row], (n % 3, n // 3), (0, 1))
        for n, row in zip(copies, originals, strict=True)
    ]
    arrays |= {
        "train_images": np.array(moved),
        "train_labels": labels[originals],
        "train_ids": np.char.add("scan-", rows.astype(str)),
        "train_patients": np.char.add("p", (rows // 3).astype(str)),
        "train_clients": np.char.add("site-", (rows // 3 % CLIENTS).astype(str)),
    }
    np.savez(file, **arrays)


def measured(folder: Path, *command: object) -> list[float]:
    """Return a command's seconds and gigabytes. A child's peak starts at its parent's size."""
    return small_parent().apply(_measured, [folder, *command])


@cache
def small_parent() -> Pool:
    return get_context("forkserver").Pool(1)


def _measured(folder: Path, *command: object) -> list[float]:
    started = time.perf_counter()
    with (log := folder / "log.txt").open("w") as output:
        process = subprocess.Popen(
            list(map(str, command)), cwd=folder, stdout=output, stderr=output
        )
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{command[1]} failed: {log.read_text()[-500:]}")
    return [round(time.perf_counter() - started, 2), round(usage.ru_maxrss / 1e6, 2)]


def commands(lab: Lab, strategy: str, size: int) -> Row:
    with tempfile.TemporaryDirectory(dir=lab.work) as name:
        folder = Path(name)
        cli, python = (
            partial(measured, folder, CLI),
            partial(measured, folder, sys.executable, "-c"),
        )
        write_data(lab, folder / "data.npz", size + 300 * (strategy == "ridge"))
        write_data(lab, folder / "more.npz", size + 300 * (strategy == "ridge") + size // 100)
        write_data(lab, folder / "new.npz", max(size // 10, 1000), first=size)
        row = {
            "import torch": python("import torch"),
            "check": cli("check", "--dataset=data.npz"),
            "train": cli("train", "f", "--dataset=data.npz", *STRATEGIES[strategy]),
            "forget a patient": cli("forget", "f", "--client=site-1", "--patient=p1"),
        }
        request = (federation := fedunlearn.Federation(folder / "f")).status().requests[0].request
        row["its work"] = [round(federation.receipt(request).seconds.total, 2)]
        row |= {
            "forget a site": cli("forget", "f", "--client=site-2", "--all"),
            "retrain": cli("retrain", "f"),
            "update": cli("update", "f", "--dataset=more.npz"),
            "status": cli("status", "f"),
            "export": cli("export", "f", "model.safetensors"),
            "predict, a tenth": cli(
                "predict", "model.safetensors", "new.npz", "--split=train", "--out=p.csv"
            ),
            "report": cli("report", "f"),
            "letter": cli("report", "f", "--request", request),
            "verify": cli("verify", "f"),
            "backup": cli("backup", "f", "backup.tar"),
            "restore": cli("restore", "restored", "backup.tar"),
            "copies": cli("copies", "f"),
        }
        calls = {
            "status": "status()",
            "forget": "forget('site-3', patient='p3')",
            "predict": "predict('new.npz', split='train')",
        }
        for title, call in calls.items():
            row[f"Federation.{title}"] = python(f"import fedunlearn as f; f.Federation('f').{call}")
        if strategy == "fedavg":
            row["load, unlearn and audit"] = python(MODULE_CALLS)
            row |= {name: cli(*name.split(), *flags.split()) for name, flags in APART.items()}
    return {"commands": row}


def many_requests(lab: Lab) -> Row:
    """Serve 200 requests one by one, and write the report. Then file the rest in batches."""
    with tempfile.TemporaryDirectory(dir=lab.work) as name:
        write_data(lab, (folder := Path(name)) / "data.npz", SIZES[1])
        cli = partial(measured, folder, CLI)
        cli("train", "f", "--dataset=data.npz", *STRATEGIES["fedavg"])
        federation, steps = fedunlearn.Federation(folder / "f"), []
        with (stored := federation.stored).lock():
            for number in range(REPORTED):
                site = stored.site(f"site-{number % CLIENTS}")
                ids = site.index.columns["ids"][number // CLIENTS * IMAGES_A_REQUEST :]
                drafts = draft_requests(stored, RequestSpec(site.name, ids[:IMAGES_A_REQUEST]))
                drafts.leave_at(site)
                steps.append(
                    Forget(
                        requests=drafts.requests,
                        options=Forgetting(guard=stored.state.settings.guard),
                    )
                )
            run_steps(stored, *steps)
        row = {f"report, {REPORTED} requests": cli("report", "f", "--images")}
        row["its megabytes"] = [round((folder / "f/report.html").stat().st_size / 1e6, 2)]
        for client in range(CLIENTS):
            patients = range(SIZES[1] // 3 - CLIENTS + client, 0, -CLIENTS)[
                : (LISTED - REPORTED) // CLIENTS
            ]
            spec = RequestSpec(f"site-{client}", patients=[f"p{number}" for number in patients])
            federation.serve(spec)
        count = len(federation.status().requests)
        row[f"status, {count} requests"] = cli("status", "f")
        row[f"status --json, {count} requests"] = cli("status", "f", "--json")
        row[f"forget a patient, after {count} requests"] = cli(
            "forget", "f", "--client=site-1", "--patient=p1001"
        )
    return {"commands": row}


def main() -> None:
    lab = Lab.from_arguments("timings", __doc__)
    cases: dict[str, Callable[[], Row]] = {
        f"{strategy}, {size:,}": partial(commands, lab, strategy, size)
        for strategy in STRATEGIES
        for size in SIZES
    }
    rows = lab.run(cases | {"Many requests": partial(many_requests, lab)})
    titles = {title: None for row in rows.values() for title in row["commands"]}
    print_table({t: {n: r["commands"].get(t) for n, r in rows.items()} for t in titles}, list(rows))


if __name__ == "__main__":
    main()
