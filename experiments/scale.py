"""`check`, loading and a round on BloodMNIST's training images as PNGs, once and ten times over."""

import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from experiments.lab import Lab, Row, fedunlearn, forget, print_table
from fedunlearn.data.npz import read_npz
from fedunlearn.federation.creation import open_or_create
from fedunlearn.settings import Settings


def check(lab: Lab, count: int) -> Row:
    """Time the whole command on distinct files: BloodMNIST's images, each shifted sideways."""
    records = read_npz(lab.data / "bloodmnist.npz").records
    with tempfile.TemporaryDirectory(dir=lab.work) as name:
        for number in range(count):
            shift, row = divmod(number, len(records))
            (folder := Path(name, "images", str(records.labels[row]))).mkdir(0o700, True, True)
            Image.fromarray(np.roll(records.store[row], shift, 1)).save(folder / f"{number}.png")
        command = [sys.executable, "-m", "fedunlearn", "check", "--dataset=images", "--json"]
        before = os.times()
        found = json.loads(subprocess.check_output(command, cwd=name))
        after = os.times()
    cpu = [times.children_user + times.children_system for times in (before, after)]
    return {
        "records": found["records"],
        "seconds": after.elapsed - before.elapsed,
        "cpu_seconds": cpu[1] - cpu[0],
    }


def case(lab: Lab, copies: int) -> Row:
    dataset = read_npz(lab.data / "bloodmnist.npz")
    with tempfile.TemporaryDirectory(dir=lab.work) as name:
        images, directory = Path(name, "images"), Path(name, "federation")
        for split, times in {"train": copies, "validation": 1, "test": 1}.items():
            records = dataset.part(split).records
            for row, (image, label) in enumerate(zip(records.images, records.labels, strict=True)):
                (first := images / split / str(label) / f"{row}-0.png").parent.mkdir(
                    0o777, True, True
                )
                Image.fromarray(image).save(first)
                for copy in range(1, times):
                    first.with_name(f"{row}-{copy}.png").hardlink_to(first)
        started = time.perf_counter()
        with open_or_create(directory, Settings(dataset=str(images)), lambda _: None) as federation:
            loading = time.perf_counter() - started
            ids = federation.site("client-0").index.columns["ids"][:20]
        fedunlearn("train", directory, "--rounds", 1)
        (trained,) = json.loads(fedunlearn("status", directory, "--json"))["rounds"]
        figures = {"loading": loading, "first_round": trained["seconds"]}
        if copies == 1:
            return figures
        for other in range(1, 10):  # the request must do without them
            (directory / f"clients/client-{other}/records/images.npy").unlink()
        (file := Path(name, "ids.txt")).write_text("\n".join(ids))
        receipt = forget(directory, "--client=client-0", "--records", file)
    return figures | {"unlearning": receipt["seconds"]["unlearning"]}


def main() -> None:
    lab = Lab.from_arguments("scale", __doc__)
    cases = {f"{11_959 * copies:,} images": partial(case, lab, copies) for copies in (1, 10)}
    checks = {f"check, {n:,} images": partial(check, lab, n) for n in (12_000, 120_000)}
    rows = lab.run(cases | checks)
    print_table({n: rows[n] for n in rows if n in cases}, ["loading", "first_round", "unlearning"])
    print_table({n: rows[n] for n in rows if n in checks}, ["seconds", "cpu_seconds"])


if __name__ == "__main__":
    main()
