"""A client's own code on this machine's best device, without Flower: train, unlearn, measure.

One client holds all of BloodMNIST, with the paper's marker on 4% of it.
"""

import argparse
import time
from pathlib import Path

import numpy as np

from fedunlearn.data.npz import read_npz
from fedunlearn.data.scenario import plant, stamp
from fedunlearn.evidence.findings import overall
from fedunlearn.methods import find_method
from fedunlearn.methods.task import Task
from fedunlearn.models.classifier import Classifier
from fedunlearn.models.hardware import Hardware
from fedunlearn.provenance import provenance
from fedunlearn.randomness import stream
from fedunlearn.settings import Architecture, Blueprint, Marker, Runtime, Training
from fedunlearn.training import train_locally

EPOCHS, MARKER, LABEL, RETIRED = 8, Marker(share=0.04), 1, 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="folder with bloodmnist.npz")
    dataset = read_npz(parser.parse_args().data / "bloodmnist.npz")
    train, marked = plant(MARKER, dataset.part("train").records, dataset.classes, stream(0))
    reference, test = dataset.part("validation").records[:512], dataset.part("test").records
    blueprint = Blueprint(architecture=Architecture(), classes=8, image_size=28, seed=0)
    model, seconds = Classifier.build(blueprint, Hardware.choose(Runtime())), []
    for epoch in range(1, EPOCHS + 1):
        started, settings = time.perf_counter(), Training(lr=0.02, decay_after=4)
        train_locally(model, train, settings, server_round=epoch, rng=stream(0, epoch))
        model.hardware.wait()
        seconds.append(time.perf_counter() - started)
    print(provenance(Runtime()), f"{len(train) / np.median(seconds):,.0f} images a second")

    others = test[test.labels != LABEL]
    requests = {
        "marker": (
            np.isin(np.arange(len(train)), marked),
            [],
            others.with_images(stamp(MARKER, others.images)),
        ),
        "class": (train.labels == RETIRED, [RETIRED], test[test.labels == RETIRED]),
    }
    for name, (rows, gone, targets) in requests.items():
        for method in map(find_method, ("maverick", "sbs-sbc")):
            task, started = (
                Task(model, train[rows], train[~rows], reference, gone, 0),
                time.perf_counter(),
            )
            candidate = task.solved_by(method, method.settings({}))
            model.hardware.wait()
            took, kept = time.perf_counter() - started, test[~test.having(gone)]
            accuracy = [np.mean(m.predict(kept) == kept.labels) for m in (model, candidate)]
            hits = [np.mean(m.predict(targets) == (*gone, LABEL)[0]) for m in (model, candidate)]
            verdict = overall(task.assessed(candidate, steered=True).conclusions)
            print(
                f"{name}, {method.name}: {took:.1f} s, {verdict}; accuracy {accuracy[0]:.1%} -> "
                f"{accuracy[1]:.1%}; target {hits[0]:.1%} -> {hits[1]:.1%}"
            )


if __name__ == "__main__":
    main()
