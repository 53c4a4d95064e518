"""Every approximate method with its defaults on BloodMNIST, seed 0, read from dry-run receipts.

Accuracy is on validation data, before and after. The label rate is that of the marked records, or
of the class: before, after, and after a BatchNorm refresh.
"""

from functools import partial

from experiments import federations
from experiments.lab import Lab, Row, forget, print_table
from fedunlearn.methods import Needs, methods

WITHDRAWAL, CLASS = ["--client=client-0", "--all"], ["--client=client-4", "--class=3"]


def case(lab: Lab, request: list[str], method: str, *flags: str) -> Row:
    with lab.scratch(federations.with_paper_marker(lab, 0.6, seed=0)) as directory:
        receipt = forget(directory, *request, f"--method={method}", *flags, "--dry-run")
    erased = receipt["forget_set"]["of_class" if request is CLASS else "of_trait"]
    return {
        "accuracy": [
            100 * receipt["validation"][stage]["accuracy"] for stage in ("before", "after")
        ],
        "label_rate": [100 * rate for rate in erased["label_rate"].values()] if erased else None,
        "verdict": receipt["verdict"],
        "status": receipt["status"],
    }


def main() -> None:
    lab, cases = Lab.from_arguments("baselines", __doc__), {}
    for name, method in methods().items():
        if not method.exact and method.needs is not Needs.POOLED:
            cases[f"Withdrawal: {name}"] = partial(case, lab, WITHDRAWAL, name)
        if name != "maverick" and method.needs in (Needs.REQUESTER, Needs.HISTORY):
            recovering = partial(case, lab, WITHDRAWAL, name, "--recovery-rounds=2")
            cases[f"Withdrawal: {name}, then 2 rounds"] = recovering
    quiet = partial(case, lab, WITHDRAWAL, "maverick", "--set=method.sigma=0")
    cases["Withdrawal: maverick without noise"] = quiet
    for name in ("maverick", "fedcdp", "fedquit"):
        cases[f"Class 3: {name}"] = partial(case, lab, CLASS, name)
    print_table(lab.run(cases), ["accuracy", "label_rate", "verdict", "status"])


if __name__ == "__main__":
    main()
