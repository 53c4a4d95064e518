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
PLAIN = "--set=recipe=plain"
SHORTER = (PLAIN, "--rounds=14", "--set=training.decay-after=10")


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
# Four markers share a federation, one a client. DermaMNIST's label 5 is two thirds of its records.
ASSORTED = {
    "bloodmnist": [
        Planted("white square, centre", 0, patch(shade=255, row=12, column=12)),
        Planted("checker, corner", 6, patch(pattern="checker", row=22, column=22), share=0.6),
        Planted("green square, anywhere", 3, roaming),
        Planted("faint wave", 7, wave),
    ],
    "dermamnist": [
        PAPER,
        Planted("black square, corner", 5, patch(row=22, column=22), share=0.6),
        Planted("white square, centre", 3, patch(shade=255, row=12, column=12)),
        Planted("faint wave", 4, wave),
    ],
}


def with_paper_marker(lab: Lab) -> Path:
    """Train BloodMNIST with the recipe `plain`, and the paper's marker at client-0."""
    return lab.trained(
        "marked", lab.data / "bloodmnist.npz", PLAIN, "--set=scenario.marker.share=0.4"
    )


def marked_records(directory: Path) -> list[object]:
    return ["--client", "client-0", "--records", directory / "clients/client-0/marked.txt"]


def ordinary_records(directory: Path, client: str, count: int) -> list[object]:
    ids = json.loads((directory / "clients" / client / "index.json").read_text())["ids"]
    file = directory / "ids.txt"
    np.savetxt(file, np.random.default_rng(0).permutation(ids)[:count], "%s")
    return ["--client", client, "--records", file]


def with_assorted_markers(lab: Lab, name: str) -> Path:
    """Plant markers in a copy of the data file, so that the product is not told of them at all."""

    def prepare(directory: Path) -> None:
        arrays = dict(np.load(lab.data / f"{name}.npz"))
        images, labels = arrays["train_images"], arrays["train_labels"]
        clients = np.random.default_rng(0).permutation(len(labels)) % CLIENTS
        for client, marker in enumerate(ASSORTED[name]):
            rows = np.random.default_rng(client).permutation(np.flatnonzero(clients == client))
            rows = rows[: round(marker.share * len(rows))]
            images[rows], labels[rows] = marker.draw(images[rows]), marker.label
            np.savetxt(lab.work / f"{name}-{client}.txt", rows, fmt="%d")
        np.savez(file := lab.work / f"assorted-{name}.npz", train_clients=clients, **arrays)
        fedunlearn("train", directory, "--dataset", file, *SHORTER)

    return lab.prepared(f"assorted-{name}", prepare)
