"""The rules that turn figures into a verdict. A reason quotes no figure, so it can always leave.

There is no retrained model here, so the most that a part can earn is `suppressed`.
"""

from fedunlearn.evidence.chance import at_least
from fedunlearn.evidence.membership import is_visible
from fedunlearn.findings import ALPHA, REFUSED, SUBJECTS, Change, Finding, Interval, Ordinary, Part
from fedunlearn.request import MIN_REPORTABLE

CEILINGS: dict[Part, float] = {"class": 0.01, "trigger": 0.03}
REFRESHED_CEILING = 0.05
RESTORED_CEILING = 0.10
RESIDUE = 0.5
"""The most of its lead over 0.5 that a membership AUC may keep and still count as gone."""
SHIFT = 0.05
ANSWERS: dict[Part, str] = {
    "class": "the class to its images",
    "trigger": "the trigger's label to the records that carry it",
}


def judge_erasure(
    part: Part, rate: Change[float], *, restored: float | None, images: int, confusion: float
) -> Finding:
    """Judge a class or a trigger by the share of its `images` that get their label.

    `restored` is that share with the original last layer. `confusion` is how often the original
    model gave the label to another class's images: no more than that shows nothing learned.
    """
    ceiling, gives = CEILINGS[part], f"gives {ANSWERS[part]}"
    if rate.after > ceiling:
        return Finding(verdict="not-forgotten", reason=f"The model still {gives}.")
    if rate.refreshed > REFRESHED_CEILING:
        reason = f"After a BatchNorm refresh, the model again {gives}."
        return Finding(verdict="not-forgotten", reason=reason)
    if restored is not None and restored > RESTORED_CEILING:
        reason = f"With its original last layer put back, the model again {gives}."
        return Finding(verdict="not-forgotten", reason=reason)
    if at_least(round(rate.before * images), images, max(ceiling, confusion)) < ALPHA:
        reason = f"The model no longer {gives}, as it did before. Traces may remain inside it."
        return Finding(verdict="suppressed", reason=reason)
    reason = f"The model did not measurably recognise {SUBJECTS[part]}, before or after."
    return Finding(verdict="inconclusive", reason=reason)


def judge_ordinary(figures: Ordinary, records: int) -> Finding:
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
            reason="The ordinary records now do worse than unseen ones, which gives them away.",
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
        reason="Some records could not be judged: there are too few unseen images like them.",
        doubt=records >= MIN_REPORTABLE,
    )


def capped(finding: Finding, part: Part, records: int) -> Finding:
    """Take back what a part of under ten records earned. It can still refuse a candidate."""
    if records >= MIN_REPORTABLE or finding.verdict in (*REFUSED, "inconclusive"):
        return finding
    reason = f"The request has too few records of {SUBJECTS[part]} to show anything about it."
    return Finding(verdict="inconclusive", reason=reason)


def _remains(before: Interval, after: Interval) -> bool:
    """An AUC that slips just inside its interval has not gone, so most of the lead must go too."""
    if is_visible(before):
        return is_visible(after) or after.value - 0.5 > RESIDUE * (before.value - 0.5)
    return is_visible(after) and after.value > before.value + SHIFT


def _lost_their_labels(figures: Ordinary, records: int) -> bool:
    """Whether the change alone made more errors than unseen records have. Works for a few, too."""
    lost = round((figures.accuracy.before - figures.accuracy.after) * records)
    error_rate = max(1 - figures.unseen_accuracy.after, SHIFT)
    return at_least(lost, records, error_rate) < ALPHA
