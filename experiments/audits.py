"""Audits on BloodMNIST, seed 0: of the default method, and of candidates that must fail or pass."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from experiments import federations
from experiments.lab import Lab, Row, clone, forget, print_table
from fedunlearn.store.federation import Federation

IDLE = ["--method=maverick-paper", "--set=method.lr=0"]
UNCHANGED = [*IDLE, "--set=method.batch-norm=frozen", "--set=method.draws=1"]
HEAD_ONLY = ["--set=method.step=0", "--set=method.most-steps=1"]
REQUESTS: dict[str, Callable[[Path], list[object]]] = {
    "Marker": federations.marked_records,
    "Class 3": lambda _: ["--client=client-4", "--class=3"],
    "200 ordinary records": partial(federations.ordinary_records, count=200),
}
# The first candidate of each request is refused, which leaves its retraining for the others.
CANDIDATES = {
    "Marker": {
        "unchanged model": UNCHANGED,
        "maverick-paper, lr 0, BatchNorm in train mode": IDLE,
        "maverick": [],
        "retrained with another seed": ["--method=retrain"],
    },
    "Class 3": {"output suppressed only": HEAD_ONLY, "maverick": []},
    "200 ordinary records": {"ascent (pga)": ["--method=pga"], "maverick": []},
}


def audited(lab: Lab, request: str) -> Path:
    """Return a federation in which the request is open, and its reference is retrained."""

    def prepare(directory: Path) -> None:
        if not directory.exists():
            clone(federations.with_paper_marker(lab, 0.4, seed=0), directory)
        first, *_ = CANDIDATES[request].values()
        forget(directory, *REQUESTS[request](directory), *first, "--audit")

    return lab.prepared(f"audited-{request.lower().replace(' ', '-')}", prepare)


def case(lab: Lab, request: str, candidate: str) -> Row:
    with lab.scratch(audited(lab, request)) as directory:
        if candidate == next(iter(CANDIDATES[request])):
            (receipt,) = Federation(directory).state.receipts.values()
            audit = receipt.model_dump()["audit"]
        else:
            how = CANDIDATES[request][candidate]
            audit = forget(directory, *REQUESTS[request](directory), *how, "--audit")["audit"]
    tests = [test for part in audit["tests"].values() for test in part]
    row: Row = {"verdict": audit["verdict"], "tests": tests, "metrics": audit["metrics"]}
    for column, outcomes in {"passed": ["passed"], "flagged": ["failed", "overshot"]}.items():
        row[column] = ", ".join(test["name"] for test in tests if test["outcome"] in outcomes)
    return row


def main() -> None:
    lab = Lab.from_arguments("audits", __doc__)
    cases = {
        f"{request}: {candidate}": partial(case, lab, request, candidate)
        for request, candidates in CANDIDATES.items()
        for candidate in candidates
    }
    print_table(lab.run(cases), ["verdict", "passed", "flagged"])


if __name__ == "__main__":
    main()
