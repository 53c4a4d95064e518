"""Time a local epoch of the default ResNet18 in float32, with and without Winograd's method."""

import statistics
import time

import numpy as np

from fedunlearn.benchmark.provenance import processor
from fedunlearn.data.records import Records
from fedunlearn.models.classifier import Classifier
from fedunlearn.models.hardware import Hardware, threads
from fedunlearn.models.training import train_locally
from fedunlearn.settings import Architecture, ModelSpec, Training

RECORDS, SIDE, CLASSES = 640, 28, 10
BATCH_SIZES = (16, 32, 64, 128)
REPEATS = 7


def build(*, winograd: bool) -> Classifier:
    """Build a float32 model. The layers that are chosen for bfloat16 use no Winograd."""
    spec = ModelSpec(architecture=Architecture(), classes=CLASSES, image_size=SIDE, seed=0)
    model = Classifier.build(spec, Hardware(bfloat16=not winograd))
    model.hardware = Hardware()
    return model


def epoch_seconds(model: Classifier, records: Records, batch_size: int) -> float:
    """Return the CPU time of one epoch, which other processes hardly disturb."""
    settings, started = Training(epochs=1, batch_size=batch_size), time.process_time()
    train_locally(model, records, settings, server_round=1, rng=np.random.default_rng(0))
    return time.process_time() - started


def main() -> None:
    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(RECORDS, SIDE, SIDE, 3), dtype=np.uint8)
    records = Records.unrelated(images, rng.integers(CLASSES, size=RECORDS))
    models = build(winograd=True), build(winograd=False)
    for size in BATCH_SIZES:
        pairs = [[epoch_seconds(m, records, size) for m in models] for _ in range(REPEATS + 1)]
        fast, plain = map(statistics.median, zip(*pairs[1:], strict=True))  # the first warms up
        print(
            f"Batches of {size}: {fast:.2f} s with, {plain:.2f} s without: {1 - fast / plain:.0%}"
        )
    print(processor())


if __name__ == "__main__":
    with threads(1):
        main()
