"""Judges one part of a request, from the requester's figures or from an audit's tests.

Without a retrained model, the best that a part can get is `suppressed`. A reason quotes no figure,
so it may always leave the site.
"""

from collections.abc import Mapping, Sequence

from fedunlearn.evidence.statistics import Estimate, binom_sf, is_visible
from fedunlearn.findings import (
    ALPHA,
    ERASED_PARTS,
    REFUSED,
    SUBJECTS,
    Change,
    Finding,
    Interval,
    Ordinary,
    Part,
    Test,
    TestResult,
)
from fedunlearn.request import MIN_REPORTABLE

CEILINGS: dict[Part, float] = {"class": 0.01, "trigger": 0.03}
REFRESHED_CEILING = 0.05
RESTORED_CEILING = 0.10
RESIDUE = 0.5
"""The most of its lead over 0.5 that a membership AUC may keep and still count as gone."""
SHIFT = 0.05
LABEL_PHRASES: dict[Part, str] = {
    "class": "the class to its images",
    "trigger": "the trigger's label to the records that carry it",
}
NEAR, FAR = 0.1, 0.5
"""Shares of the way from the retrained model's figure to the original's."""
MIN_GAP, SMALL_REST = 0.02, 0.03
OVERSHOOT = 0.05
LABEL_RATE, PROBE = "label rate", "linear probe"


def judge_erasure(
    part: Part, rate: Change[float], *, restored: float | None, images: int, confusion: float
) -> Finding:
    """Judge a class or a trigger by the share of its `images` that get their label.

    `restored` is that share with the original last layer. `confusion` is how often the original
    model gave the label to another class's images: no more than that shows nothing learned.
    """
    ceiling, gives = CEILINGS[part], f"gives {LABEL_PHRASES[part]}"
    if rate.after > ceiling:
        return Finding(verdict="not-forgotten", reason=f"The model still {gives}.")
    if rate.refreshed > REFRESHED_CEILING:
        reason = f"After a BatchNorm refresh, the model again {gives}."
        return Finding(verdict="not-forgotten", reason=reason)
    if restored is not None and restored > RESTORED_CEILING:
        reason = f"With its original last layer put back, the model again {gives}."
        return Finding(verdict="not-forgotten", reason=reason)
    if binom_sf(round(rate.before * images), images, max(ceiling, confusion)) < ALPHA:
        reason = f"The model no longer {gives}, but did before. Traces may remain inside it."
        return Finding(verdict="suppressed", reason=reason)
    reason = f"The model did not measurably recognise {SUBJECTS[part]}, before or after."
    return Finding(verdict="inconclusive", reason=reason)


def judge_ordinary(figures: Ordinary, records: int) -> Finding:
    """Judge ordinary records by how well they can be told from unseen ones, in both directions."""
    auc = figures.membership_auc
    if auc and _remains(auc.before, auc.after):
        return Finding(
            verdict="not-forgotten",
            reason="The ordinary records can still be told from unseen ones by their low loss.",
        )
    if auc and is_visible(auc.before) and _remains(auc.before, auc.refreshed):
        return Finding(
            verdict="not-forgotten",
            reason="The ordinary records can be told from unseen ones after a BatchNorm refresh.",
        )
    sank = auc and auc.after.high < 0.5 and auc.after.value < auc.before.value - SHIFT
    if sank or _lost_their_labels(figures, records):
        return Finding(
            verdict="over-forgotten",
            reason="The ordinary records now do worse than unseen ones, so they can be picked out.",
        )
    if auc is None:
        reason = "The ordinary records are from too few patients to measure their influence."
    elif is_visible(auc.before):
        reason = (
            "The ordinary records stood out from unseen ones by their low loss, and no longer do. "
            "Only a retrained model can show whether they are forgotten."
        )
    else:
        reason = "No influence of the ordinary records was measurable, before or after."
    return Finding(verdict="inconclusive", reason=reason)


def judge_unmatched(records: int) -> Finding:
    return Finding(
        verdict="inconclusive",
        reason="Some records could not be judged: the reference set has too few similar images.",
        doubt=records >= MIN_REPORTABLE,
    )


def capped(finding: Finding, part: Part, records: int) -> Finding:
    """Make a part of under ten records inconclusive, unless it refuses the candidate."""
    if records >= MIN_REPORTABLE or finding.verdict in (*REFUSED, "inconclusive"):
        return finding
    reason = f"The request has too few records of {SUBJECTS[part]} to show anything about it."
    return Finding(verdict="inconclusive", reason=reason)


def _remains(before: Interval, after: Interval) -> bool:
    """Whether the influence remains. Slipping just inside the interval does not count as gone."""
    if is_visible(before):
        return is_visible(after) or after.value - 0.5 > RESIDUE * (before.value - 0.5)
    return is_visible(after) and after.value > before.value + SHIFT


def _lost_their_labels(figures: Ordinary, records: int) -> bool:
    """Whether the change alone made more errors than unseen records have. Works for a few, too."""
    lost = round((figures.accuracy.before - figures.accuracy.after) * records)
    error_rate = max(1 - figures.unseen_accuracy.after, SHIFT)
    return binom_sf(lost, records, error_rate) < ALPHA


def read_test(name: str, figures: Mapping[str, Estimate], *, two_sided: bool = False) -> Test:
    """Read the candidate's figure against the original's and the retrained model's.

    `figures` may also have a `second_seed`. An attack that cannot be run on the retrained model
    has the figure that `probability` gives instead.
    """
    retrained = figures["retrained" if "retrained" in figures else "chance"]
    gap, left = figures["original"] - retrained, figures["candidate"] - retrained
    noise = 2 * abs(figures.get("second_seed", retrained).value - retrained.value)
    blind = gap.value <= max(gap.half_width, MIN_GAP, noise)
    allowed = max(NEAR * gap.value, min(FAR * gap.value, SMALL_REST), noise)
    outcome: TestResult
    if two_sided and -left.value > max(left.half_width, OVERSHOOT, noise):
        outcome = "overshot"
    elif blind:
        outcome = "blind"
    elif left.value <= allowed:
        outcome = "passed"
    else:
        outcome = "failed" if left.value > left.half_width else "unclear"
    values = {model: figure.value for model, figure in figures.items()}
    return Test(name=name, outcome=outcome, figures=values)


def conclude(part: Part, tests: Sequence[Test], unaudited: Finding) -> Finding:
    """Judge one part by its tests. Where they leave it open, the `unaudited` finding stands."""
    subject, outcomes = SUBJECTS[part], {test.name: test.outcome for test in tests}
    label_erased = outcomes.get(LABEL_RATE) == "passed"
    traces = label_erased and outcomes.get(PROBE) in ("failed", "unclear")
    if traces:
        del outcomes[PROBE]

    def named(outcome: TestResult) -> str:
        return ", ".join(name for name, found in outcomes.items() if found == outcome)

    if failed := named("failed"):
        reason = f"The model retains more of {subject} than a retrained model ({failed})."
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
    if part in ERASED_PARTS and not label_erased:
        reason = f"The audit cannot judge {subject}: retraining hardly changes its label rate."
        return Finding(verdict="inconclusive", reason=reason)
    if passed := named("passed"):
        reason = f"The model retains no more of {subject} than a retrained model ({passed})."
        return Finding(verdict="forgotten", reason=reason)
    reason = f"For {subject}, no test can tell the original model from a retrained one."
    return Finding(verdict="inconclusive", reason=reason)
