"""What `forget` does with default settings, on the test split.

Figures are before the request, after it, and, for the three seeds, after two more rounds.
"""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from experiments import federations
from experiments.federations import ASSORTED, PAPER, Planted
from experiments.lab import Lab, Predictor, Row, exported, fedunlearn, forget, points, print_table
from fedunlearn.data.id_list import read_ids
from fedunlearn.data.records import Records
from fedunlearn.store.federation import Federation

Target = Callable[[Predictor], float]


def serve(
    directory: Path, request: Sequence[object], test: Records, target: Target, rounds: int
) -> Row:
    """`target` measures what is to be forgotten."""
    models = [exported(directory)]
    receipt = forget(directory, *request)
    models.append(exported(directory))
    if rounds:
        fedunlearn("train", directory, "--rounds", receipt["round"] + rounds)
        models.append(exported(directory))
    return {
        "accuracy": [points(predict(test.images) == test.labels) for predict in models],
        "target": [target(predict) for predict in models],
        "verdict": receipt["verdict"] + ("" if receipt["status"] == "applied" else ", refused"),
    }


def paper_marker(lab: Lab, share: float, seed: int) -> Row:
    test = lab.test_split("bloodmnist")
    with lab.scratch(federations.with_paper_marker(lab, share, seed)) as directory:
        request = (
            federations.marked_records(directory) if share < 0.5 else ["--client=client-0", "--all"]
        )
        return serve(directory, request, test, partial(PAPER.success, test=test), rounds=2)


def other_marker(lab: Lab, name: str, client: int, marker: Planted) -> Row:
    test = lab.test_split(name.partition("-")[0])
    what = ["--records", lab.work / f"{name}-{client}.txt"] if marker.share < 0.5 else ["--all"]
    with lab.scratch(federations.with_assorted_markers(lab, name)) as directory:
        request = [f"--client=client-{client}", *what]
        return serve(directory, request, test, partial(marker.success, test=test), rounds=0)


def one_class(lab: Lab, dataset: str, seed: int, label: int, rounds: int) -> Row:
    test = lab.test_split(dataset)
    if dataset == "bloodmnist":
        federation = federations.with_paper_marker(lab, 0.4, seed)
    else:
        federation = federations.with_assorted_markers(lab, dataset)

    def recall(predict: Predictor) -> float:
        return points(predict(test.images[test.labels == label]) == label)

    with lab.scratch(federation) as directory:
        request: list[object] = ["--client=client-4", f"--class={label}"]
        return serve(directory, request, test[test.labels != label], recall, rounds)


def ordinary(lab: Lab, count: int, seed: int) -> Row:
    with lab.scratch(federations.with_paper_marker(lab, 0.4, seed)) as directory:
        request = federations.ordinary_records(directory, count)
        site = Federation(directory).site("client-4")
        records = site.records[
            np.array(site.index.rows_with("ids", read_ids(Path(str(request[-1])))))
        ]
        images = np.array(records.images)  # the request erases them at the site

        def accuracy(predict: Predictor) -> float:
            return points(predict(images) == records.labels)

        return serve(directory, request, lab.test_split("bloodmnist"), accuracy, rounds=2)


def main() -> None:
    lab = Lab.from_arguments("forgetting", __doc__)
    seeds = range(3)
    cases: dict[str, Callable[[], Row]] = {}
    cases |= {f"Marked records, seed {s}": partial(paper_marker, lab, 0.4, s) for s in seeds}
    cases |= {f"Withdrawal, seed {s}": partial(paper_marker, lab, 0.6, s) for s in seeds}
    for label in range(8):
        seed, rounds = label % 3, 2 if label < 3 else 0
        cases[f"Class {label}, seed {seed}"] = partial(
            one_class, lab, "bloodmnist", seed, label, rounds
        )
    for count in (5, 200):
        cases |= {
            f"{count} ordinary records, seed {s}": partial(ordinary, lab, count, s) for s in seeds
        }
    for name, markers in ASSORTED.items():
        for client, marker in enumerate(markers):
            kind = "records" if marker.share < 0.5 else "withdrawal"
            title = f"{name}: {marker.name}, label {marker.label}, {kind}"
            cases[title] = partial(other_marker, lab, name, client, marker)
    for label in range(7):
        cases[f"dermamnist: class {label}"] = partial(one_class, lab, "dermamnist", 0, label, 0)
    print_table(lab.run(cases), ["accuracy", "target", "verdict"])


if __name__ == "__main__":
    main()
