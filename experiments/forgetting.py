"""What `forget` does with default settings, measured on the test split with plain torchvision."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from experiments import federations
from experiments.federations import ASSORTED, PAPER, Planted
from experiments.lab import Lab, Row, exported, fedunlearn, forget, points, print_table

RETIRED = (3, 6)
ROUNDS_AFTER = 2


def outcome(receipt: Row) -> str:
    return str(receipt["verdict"]) + ("" if receipt["status"] == "applied" else ", refused")


def other_marker(lab: Lab, name: str, client: int, marker: Planted) -> Row:
    test = lab.test_split(name)
    what = ["--records", lab.work / f"{name}-{client}.txt"] if marker.share < 0.5 else ["--all"]
    with lab.scratch(federations.with_assorted_markers(lab, name)) as directory:
        before = exported(directory)
        receipt = forget(directory, f"--client=client-{client}", *what)
        models = before, exported(directory)
    return {
        "accuracy": [points(predict(test.images) == test.labels) for predict in models],
        "marker": [marker.success(predict, test) for predict in models],
        "verdict": outcome(receipt),
    }


def in_a_row(lab: Lab) -> Row:
    """Ten requests with no round between them, and then two rounds."""
    test, steps = lab.test_split("bloodmnist"), {}
    retired = test.having(RETIRED)

    def note(name: str, directory: Path, verdict: str = "") -> None:
        predict = exported(directory)
        correct = predict(test.images) == test.labels
        steps[name] = {
            "accuracy": points(correct[~retired]),
            "marker": PAPER.success(predict, test),
            "recall": [points(correct[test.labels == label]) for label in RETIRED],
            "verdict": verdict,
        }

    with lab.scratch(federations.with_paper_marker(lab)) as directory:
        ordinary = partial(federations.ordinary_records, directory)
        requests: dict[str, Callable[[], list[object]]] = {
            "Marked records": partial(federations.marked_records, directory),
            "5 records": partial(ordinary, "client-1", 5),
            "200 records": partial(ordinary, "client-2", 200),
            "A client": lambda: ["--client=client-3", "--all"],
            f"Class {RETIRED[0]}": lambda: ["--client=client-4", f"--class={RETIRED[0]}"],
            "50 records": partial(ordinary, "client-5", 50),
            "A second client": lambda: ["--client=client-6", "--all"],
            f"Class {RETIRED[1]}": lambda: ["--client=client-7", f"--class={RETIRED[1]}"],
            "1 record": partial(ordinary, "client-8", 1),
            "The marker's client": lambda: ["--client=client-0", "--all"],
        }
        note("Before", directory)
        for number, (name, flags) in enumerate(requests.items(), start=1):
            receipt = forget(directory, *flags())
            note(f"{number}. {name}", directory, outcome(receipt))
        fedunlearn("train", directory, "--rounds", receipt["round"] + ROUNDS_AFTER)
        note(f"{ROUNDS_AFTER} rounds later", directory)
    return {"steps": steps}


def main() -> None:
    lab = Lab.from_arguments("forgetting", __doc__)
    cases = {"Ten requests": partial(in_a_row, lab)}
    for name, markers in ASSORTED.items():
        for client, marker in enumerate(markers):
            kind = "records" if marker.share < 0.5 else "withdrawal"
            title = f"{name}: {marker.name}, label {marker.label}, {kind}"
            cases[title] = partial(other_marker, lab, name, client, marker)
    rows = lab.run(cases)
    if series := rows.pop("Ten requests", None):
        print_table(series["steps"], ["accuracy", "marker", "recall", "verdict"])
    print_table(rows, ["accuracy", "marker", "verdict"])


if __name__ == "__main__":
    main()
