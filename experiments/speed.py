"""Speed and memory on BloodMNIST, seed 0. Run it on an idle machine, before the other experiments.

A round's time is the median over all rounds but the first, which includes start-up. Memory is the
peak of all processes' proportional set sizes together, so a shared library counts once. Reading
it takes a tenth of a core, so it has runs of its own.
"""

import contextlib
import json
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from PIL import Image

from experiments import federations
from experiments.lab import Lab, Row, fedunlearn, forget, print_table
from experiments.ridge import RIDGE

STOCK = Path(__file__).parent / "stock"
FEW_ROUNDS = 3
FLOAT32 = federations.PLAIN, "--rounds=4", "--set=runtime.precision=float32"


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


def ours(lab: Lab, federation: Callable[[Lab], Path]) -> Row:
    status = json.loads(fedunlearn("status", federation(lab), "--json"))
    seconds = [trained["seconds"] for trained in status["rounds"]]
    return {
        "seconds": float(np.median(seconds[1:] or seconds)),
        "all_rounds": sum(seconds),
        "test_accuracy": 100 * status["test"]["accuracy"],
    }


def variant(name: str, *flags: str) -> Callable[[Lab], Path]:
    return lambda lab: lab.trained(f"speed-{name}", lab.data / "bloodmnist.npz", *flags)


WITH_RIDGE = variant("ridge", *RIDGE)


def stock(lab: Lab, federation: Callable[[Lab], Path], rounds: int, *, tuned: bool = True) -> Row:
    """In float32, with one core a client, which is faster than Flower's default of two.

    If `tuned`, it keeps the settings for glibc's allocator that `isolate` gives every process.
    """
    result, directory = lab.work / "stock.json", federation(lab)
    flags = ["--run-config", f"federation='{directory}' rounds={rounds} result='{result}'"]
    flags += ["--federation-config", "num-supernodes=10 client-resources-num-cpus=1"]
    untuned = {} if tuned else {"GLIBC_TUNABLES": ""}
    fedunlearn("isolate", "flwr", "run", STOCK, "--stream", *flags, **untuned)
    figures = json.loads(result.read_text())
    return {
        "seconds": float(np.median(np.diff(figures["times"])[1:])),
        "all_rounds": float(np.ptp(figures["times"])),
        "test_accuracy": 100 * figures["accuracy"],
    }


def enlarged(size: int, every: int, lab: Lab) -> Path:
    """Train on one in `every` of BloodMNIST's images, enlarged to this size."""
    source, arrays = np.load(lab.data / "bloodmnist.npz"), dict[str, Any]()
    for key in source:
        own = source[key][::every]
        arrays[key] = (
            np.array([Image.fromarray(x).resize((size, size)) for x in own])
            if "images" in key
            else own
        )
    np.savez(file := lab.work / f"blood-{size}.npz", **arrays)
    return lab.trained(f"speed-{size}", file, federations.PLAIN, f"--rounds={FEW_ROUNDS}")


AT_128, AT_224 = partial(enlarged, 128, 10), partial(enlarged, 224, 30)


def request(lab: Lab, method: str) -> Row:
    """Time the request for the marked records; with `ridge`, for a patient's three."""
    trained = WITH_RIDGE if method == "ridge" else federations.with_paper_marker
    with lab.scratch(trained(lab)) as directory:
        flags = federations.marked_records(directory)
        if method == "ridge":
            flags = federations.ordinary_records(directory, "client-0", 3)
        started = time.perf_counter()
        subprocess.run([sys.executable, "-c", "import torch"], check=True)
        imported = time.perf_counter()
        seconds = forget(directory, *flags, f"--method={method}")["seconds"]
        return {
            "seconds": time.perf_counter() - imported,
            "work": seconds["total"],
            "unlearning": seconds["unlearning"],
            "import_torch": imported - started,
        }


def median_request(lab: Lab, method: str) -> Row:
    runs = [request(lab, method) for _ in range(5)]
    return {key: float(np.median([run[key] for run in runs])) for key in runs[0]}


def crowd(lab: Lab, clients: int) -> None:
    with tempfile.TemporaryDirectory(dir=lab.work) as directory:
        flags = ["--dataset", lab.data / "bloodmnist.npz", "--clients", clients, "--rounds", 2]
        fedunlearn("train", directory, *flags)


def main() -> None:
    lab = Lab.from_arguments("speed", __doc__)
    cases = {
        "A round: fedunlearn": partial(ours, lab, federations.with_paper_marker),
        "A round: stock Flower": partial(
            stock, lab, federations.with_paper_marker, 20, tuned=False
        ),
        "A round: tuned Flower": partial(stock, lab, federations.with_paper_marker, 4),
        "A round: float32": partial(ours, lab, variant("float32", *FLOAT32)),
        "At 128 px: fedunlearn": partial(ours, lab, AT_128),
        "At 128 px: tuned Flower": partial(stock, lab, AT_128, FEW_ROUNDS),
        "At 224 px: fedunlearn": partial(ours, lab, AT_224),
        "At 224 px: tuned Flower": partial(stock, lab, AT_224, FEW_ROUNDS),
        "ridge": partial(ours, lab, WITH_RIDGE),
        "ridge at 40 px": partial(
            ours, lab, variant("ridge-40", *RIDGE, "--set=ridge.input-size=40")
        ),
        "forget": partial(median_request, lab, "maverick"),
        "forget with ridge": partial(median_request, lab, "ridge"),
        "Memory: training 10 clients": partial(peak, partial(crowd, lab, 10)),
        "Memory: training 100 clients": partial(peak, partial(crowd, lab, 100)),
        "Memory: forget": partial(peak, partial(request, lab, "maverick")),
    }
    rows = lab.run(cases)
    columns = ["seconds", "all_rounds", "test_accuracy", "work", "unlearning", "import_torch"]
    print_table(rows, [*columns, "peak_gb"])


if __name__ == "__main__":
    main()
