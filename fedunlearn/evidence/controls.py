"""Reads one test of an audit. It counts only if it tells the original from the retrained model."""

from collections.abc import Mapping, Sequence

from fedunlearn.evidence.estimate import Estimate
from fedunlearn.evidence.findings import Finding, Outcome, Test

NEAR, FAR = 0.1, 0.5
"""Shares of the way from the retrained model's figure to the original's."""
SMALLEST_GAP, SMALL_REST = 0.02, 0.03
OVERSHOOT = 0.05


def read_test(name: str, figures: Mapping[str, Estimate], *, two_sided: bool = False) -> Test:
    """`figures` has the original, the candidate, the retrained model, and perhaps a second seed."""
    retrained = figures["retrained"]
    gap, left = figures["original"] - retrained, figures["candidate"] - retrained
    noise = 2 * abs(figures.get("second_seed", retrained).value - retrained.value)
    blind = gap.value <= max(gap.reach, SMALLEST_GAP, noise)
    allowed = max(NEAR * gap.value, min(FAR * gap.value, SMALL_REST), noise)
    outcome: Outcome
    if two_sided and -left.value > max(left.reach, OVERSHOOT, noise):
        outcome = "overshot"
    elif blind:
        outcome = "blind"
    elif left.value <= allowed:
        outcome = "passed"
    else:
        outcome = "failed" if left.value > left.reach else "unclear"
    values = {model: figure.value for model, figure in figures.items()}
    return Test(name=name, outcome=outcome, figures=values)


def conclude(subject: str, tests: Sequence[Test]) -> Finding:
    def named(outcome: Outcome) -> str:
        return ", ".join(test.name for test in tests if test.outcome == outcome)

    if failed := named("failed"):
        reason = f"The model shows more of {subject} than a retrained model does ({failed})."
        return Finding(verdict="not-forgotten", reason=reason)
    if overshot := named("overshot"):
        reason = f"The model does worse on {subject} than a retrained model does ({overshot})."
        return Finding(verdict="over-forgotten", reason=reason)
    if unclear := named("unclear"):
        reason = (
            f"For {subject}, the model lies between the original and a retrained one ({unclear})."
        )
        return Finding(verdict="inconclusive", reason=reason, doubt=True)
    if passed := named("passed"):
        reason = f"The model shows no more of {subject} than a retrained model does ({passed})."
        return Finding(verdict="forgotten", reason=reason)
    reason = f"For {subject}, no test can tell the original model from a retrained one."
    return Finding(verdict="inconclusive", reason=reason)
