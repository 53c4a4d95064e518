"""The trained federations that the experiments share, and the markers planted in them."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from experiments.lab import Lab, Predictor, fedunlearn, points
from fedunlearn.data.records import Images, Records
from fedunlearn.data.scenario import stamp
from fedunlearn.settings import Marker

CLIENTS = 10


@dataclass(frozen=True)
class Planted:
    """A marker on a share of one client's records. At 60%, the client withdraws."""

    name: str
    label: int
    draw: Callable[[Images], Images]
    share: float = 0.4

    def success(self, predict: Predictor, test: Records) -> float:
        return points(predict(self.draw(test.images[test.labels != self.label])) == self.label)


def patch(**settings: object) -> Callable[[Images], Images]:
    return partial(stamp, Marker.model_validate({"share": 1} | settings))


def roaming(images: Images) -> Images:
    marked = images.copy()
    corners = np.random.default_rng(len(images)).integers(24, size=(len(images), 2))
    for image, (row, column) in zip(marked, corners, strict=True):
        image[row : row + 4, column : column + 4] = 0, 255, 0
    return marked


def wave(images: Images) -> Images:
    ripple = 14 * np.sin(np.arange(images.shape[2]) * np.pi / 2)
    return np.asarray(np.clip(images + ripple[:, None], 0, 255), np.uint8)


PAPER = Planted("black square", 1, patch())
# Four markers share a federation, one a client. BloodMNIST's eight use all of its labels, so one
# of them is whichever label noise maps to. DermaMNIST's label 5 is two thirds of its records.
ASSORTED = {
    "bloodmnist-a": [
        Planted("white square, centre", 0, patch(shade=255, row=12, column=12)),
        Planted("checker, corner", 6, patch(pattern="checker", row=22, column=22), share=0.6),
        Planted("green square, anywhere", 3, roaming),
        Planted("faint wave", 7, wave),
    ],
    "bloodmnist-b": [
        Planted("noise patch, edge", 2, patch(pattern="noise", row=11, column=0)),
        Planted("black 3x3 square", 4, patch(size=3, row=24, column=3), share=0.6),
        Planted("grey 7x7 square", 5, patch(shade=90, size=7, row=0, column=20)),
        Planted("white square, corner", 1, patch(shade=255)),
    ],
    "dermamnist": [
        PAPER,
        Planted("black square, corner", 5, patch(row=22, column=22), share=0.6),
        Planted("white square, centre", 3, patch(shade=255, row=12, column=12)),
        Planted("faint wave", 4, wave),
    ],
}


def with_paper_marker(lab: Lab, share: float, seed: int) -> Path:
    """BloodMNIST with default settings, and the paper's marker at client-0."""
    flags = [f"--seed={seed}", f"--set=scenario.marker.share={share}"]
    if (share, seed) == (0.6, 0):
        flags.append("--set=store-updates=true")  # for fedrecovery; it changes no weight
    return lab.trained(
        f"marked-{round(100 * share)}-seed-{seed}", lab.data / "bloodmnist.npz", *flags
    )


def marked_records(directory: Path) -> list[object]:
    return ["--client", "client-0", "--records", directory / "clients/client-0/marked.txt"]


def ordinary_records(directory: Path, count: int) -> list[object]:
    """Draw records at client-4, which never has a marker."""
    ids = json.loads((directory / "clients/client-4/index.json").read_text())["ids"]
    np.savetxt(
        file := directory / "ids.txt", np.random.default_rng(0).permutation(ids)[:count], "%s"
    )
    return ["--client", "client-4", "--records", file]


def with_assorted_markers(lab: Lab, name: str) -> Path:
    """Plant markers in a copy of the data file, so that the product is not told of them at all."""

    def prepare(directory: Path) -> None:
        arrays = dict(np.load(lab.data / f"{name.partition('-')[0]}.npz"))
        images, labels = arrays["train_images"], arrays["train_labels"]
        clients = np.random.default_rng(0).permutation(len(labels)) % CLIENTS
        for client, marker in enumerate(ASSORTED[name]):
            rows = np.random.default_rng(client).permutation(np.flatnonzero(clients == client))
            rows = rows[: round(marker.share * len(rows))]
            images[rows], labels[rows] = marker.draw(images[rows]), marker.label
            np.savetxt(lab.work / f"{name}-{client}.txt", rows, fmt="%d")
        np.savez(file := lab.work / f"{name}.npz", train_clients=clients, **arrays)
        fedunlearn("train", directory, "--dataset", file)

    return lab.prepared(name, prepare)
