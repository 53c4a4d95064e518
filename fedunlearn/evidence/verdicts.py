"""The rules that turn figures into a verdict. A reason quotes no figure, so it can always leave."""

from fedunlearn.evidence.chance import at_least
from fedunlearn.evidence.findings import LEVEL, Erasure, Finding, Interval, Ordinary
from fedunlearn.request import FEW

CLASS_CEILING = 0.01
TRAIT_CEILING = 0.03
REFRESHED_CEILING = 0.05
RESTORED_CEILING = 0.10
RESIDUE = 0.5
"""The most of its lead over 0.5 that a membership AUC may keep and still count as gone."""
SHIFT = 0.05


def judge_erasure(figures: Erasure, subject: str, ceiling: float) -> Finding:
    rate = figures.label_rate
    if rate.after > ceiling:
        return Finding(verdict="not-forgotten", reason=f"The model still recognises {subject}.")
    if rate.refreshed > REFRESHED_CEILING:
        return Finding(
            verdict="not-forgotten",
            reason=f"The model recognises {subject} again after a BatchNorm refresh.",
        )
    if (figures.with_original_head or 0) > RESTORED_CEILING:
        return Finding(
            verdict="not-forgotten",
            reason=f"Only an output was suppressed: with its original last layer, the model "
            f"recognises {subject} again.",
        )
    if at_least(round(rate.before * figures.records), figures.records, ceiling) < LEVEL:
        return Finding(
            verdict="forgotten", reason=f"The model recognised {subject}, and no longer does."
        )
    return Finding(
        verdict="inconclusive",
        reason=f"The model did not measurably recognise {subject}, before or after.",
    )


def judge_ordinary(figures: Ordinary, *, steered: bool = False) -> Finding:
    auc = figures.membership_auc
    if auc and _remains(auc.before, auc.after):
        return Finding(
            verdict="not-forgotten",
            reason="The ordinary records can still be told from unseen ones by their low loss.",
        )
    if auc and _is_visible(auc.before) and _remains(auc.before, auc.refreshed):
        return Finding(
            verdict="not-forgotten",
            reason="The ordinary records can be told from unseen ones after a BatchNorm refresh.",
        )
    sank = auc and auc.after.high < 0.5 and auc.after.value < auc.before.value - SHIFT
    if sank or _lost_their_labels(figures):
        return Finding(
            verdict="over-forgotten",
            reason="The ordinary records now do worse than unseen ones, which gives them away.",
        )
    if auc is None:
        return Finding(
            verdict="inconclusive",
            reason="The ordinary records are from too few patients for a membership test.",
            doubt=figures.records >= FEW,
        )
    if _is_visible(auc.before) and steered:
        return Finding(
            verdict="inconclusive",
            reason="The ordinary records no longer stand out by their loss, but the method aims "
            "at that very test; only an audit can confirm it.",
            doubt=True,
        )
    if _is_visible(auc.before):
        return Finding(
            verdict="forgotten",
            reason="The ordinary records could be told from unseen ones by their loss, "
            "and no longer can.",
        )
    return Finding(
        verdict="inconclusive",
        reason="No influence of the ordinary records was measurable, before or after.",
    )


def _is_visible(auc: Interval) -> bool:
    return auc.low > 0.5


def _remains(before: Interval, after: Interval) -> bool:
    """An AUC that slips just inside its interval has not gone, so most of the lead must go too."""
    if _is_visible(before):
        return _is_visible(after) or after.value - 0.5 > RESIDUE * (before.value - 0.5)
    return _is_visible(after) and after.value > before.value + SHIFT


def _lost_their_labels(figures: Ordinary) -> bool:
    """Whether the change alone made more errors than unseen records have. Works for a few, too."""
    lost = round((figures.accuracy.before - figures.accuracy.after) * figures.records)
    error_rate = max(1 - figures.unseen_accuracy.after, SHIFT)
    return at_least(lost, figures.records, error_rate) < LEVEL
