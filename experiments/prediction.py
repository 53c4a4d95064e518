"""The speed and the peak memory of `predict`, on BloodMNIST's test images many times over."""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from experiments.lab import CLI, Lab, Row, print_table

WRITE = """
import sys, numpy as np
images = np.load(sys.argv[1])["test_images"]
np.savez_compressed(sys.argv[2], images=images[np.arange(int(sys.argv[3])) % len(images)])
"""


def case(lab: Lab, count: int) -> Row:
    """Measure the whole command, with its start. The peak counts file-backed pages too."""
    blood = lab.data / "bloodmnist.npz"
    model = lab.trained(
        "prediction", blood, "--rounds=1", "--clients=2", "--set=scenario.records=200"
    )
    with tempfile.TemporaryDirectory(dir=lab.work) as name:
        images = Path(name, "images.npz")
        # In another process, since a child's peak starts from its parent's.
        subprocess.run([sys.executable, "-c", WRITE, blood, images, str(count)], check=True)
        started = time.perf_counter()
        process = subprocess.Popen([CLI, "predict", model, images, "--out", Path(name, "p.csv")])
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
    if status:
        sys.exit("fedunlearn predict failed")
    return {
        "seconds": seconds,
        "cpu_seconds": usage.ru_utime + usage.ru_stime,
        "images_a_second": count / seconds,
        "peak_mb": usage.ru_maxrss / 1024,
    }


def main() -> None:
    lab = Lab.from_arguments("prediction", __doc__)
    rows = lab.run({f"{n:,} images": partial(case, lab, n) for n in (20_000, 200_000)})
    print_table(rows, ["seconds", "cpu_seconds", "images_a_second", "peak_mb"])


if __name__ == "__main__":
    main()
