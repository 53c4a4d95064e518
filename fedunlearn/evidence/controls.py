"""Reads one test of an audit. It counts only if it tells the original from the retrained model."""

from collections.abc import Mapping, Sequence

from fedunlearn.evidence.estimate import Estimate
from fedunlearn.findings import ERASED_PARTS, SUBJECTS, Finding, Outcome, Part, Test

NEAR, FAR = 0.1, 0.5
"""Shares of the way from the retrained model's figure to the original's."""
SMALLEST_GAP, SMALL_REST = 0.02, 0.03
OVERSHOOT = 0.05
LABEL_RATE, PROBE = "label rate", "linear probe"


def read_test(name: str, figures: Mapping[str, Estimate], *, two_sided: bool = False) -> Test:
    """Read the candidate's figure against the original's and the retrained model's.

    `figures` may also have a `second_seed`. An attack that cannot be run on the retrained model
    has the figure that `chance` gives instead.
    """
    retrained = figures["retrained" if "retrained" in figures else "chance"]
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


def conclude(part: Part, tests: Sequence[Test], unaudited: Finding) -> Finding:
    """Judge one part by its tests. Where they leave it open, the `unaudited` finding stands."""
    subject, outcomes = SUBJECTS[part], {test.name: test.outcome for test in tests}
    label_gone = outcomes.get(LABEL_RATE) == "passed"
    traces = label_gone and outcomes.get(PROBE) in ("failed", "unclear")
    if traces:
        del outcomes[PROBE]

    def named(outcome: Outcome) -> str:
        return ", ".join(name for name, found in outcomes.items() if found == outcome)

    if failed := named("failed"):
        reason = f"The model shows more of {subject} than a retrained model does ({failed})."
        return Finding(verdict="not-forgotten", reason=reason)
    if overshot := named("overshot"):
        reason = f"The model does worse on {subject} than a retrained model does ({overshot})."
        return Finding(verdict="over-forgotten", reason=reason)
    if unclear := named("unclear"):
        reason = f"{unaudited.reason} The audit could not settle this ({unclear})."
        return unaudited.model_copy(update={"reason": reason})
    if traces:
        reason = (
            f"The model gives the label of {subject} about as rarely as a retrained model does, "
            "but a linear probe finds more traces of it in the model's features."
        )
        return Finding(verdict="suppressed", reason=reason)
    if part in ERASED_PARTS and not label_gone:
        reason = f"For {subject}, the original model gives the label about as a retrained one does."
        return Finding(verdict="inconclusive", reason=reason)
    if passed := named("passed"):
        reason = f"The model shows no more of {subject} than a retrained model does ({passed})."
        return Finding(verdict="forgotten", reason=reason)
    reason = f"For {subject}, no test can tell the original model from a retrained one."
    return Finding(verdict="inconclusive", reason=reason)
