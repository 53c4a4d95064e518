"""The server's own check of a candidate, on validation data that no client sees."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from fedunlearn.data.records import Integers, Mask
from fedunlearn.evidence.chance import at_least
from fedunlearn.evidence.findings import REFUSED, Finding, Verdict, overall
from fedunlearn.evidence.verdicts import CLASS_CEILING

LEVEL = 0.05
NOT_FINITE = Finding(verdict="not-forgotten", reason="The candidate's weights are not finite.")


@dataclass(frozen=True)
class Ruling:
    verdict: Verdict
    reasons: list[str]
    refusals: list[str]


def rule(
    findings: Sequence[Finding],
    *,
    labels: Integers,
    baseline: Mask,
    correct: Mask,
    classes: Sequence[str],
    gone: Collection[int],
    erased: Collection[int],
    budget: float,
) -> Ruling:
    """Join the requester's findings and the guard's. `erased` classes must be gone by now."""
    survivors = surviving_classes(labels=labels, correct=correct, classes=classes, erased=erased)
    findings = [NOT_FINITE] if NOT_FINITE in findings else [*findings, *survivors]
    refusals = [finding.reason for finding in findings if finding.verdict in REFUSED]
    refusals += objections(
        labels=labels, baseline=baseline, correct=correct, classes=classes, gone=gone, budget=budget
    )
    return Ruling(overall(findings), [finding.reason for finding in findings], refusals)


def objections(
    *,
    labels: Integers,
    baseline: Mask,
    correct: Mask,
    classes: Sequence[str],
    gone: Collection[int],
    budget: float,
) -> list[str]:
    """List the damage that rules a candidate out. `baseline` is from the last training round."""
    if not len(labels):
        return ["Requests have removed all of the validation data, so no cost can be measured."]
    remaining = ~np.isin(labels, list(gone))
    found = []
    if remaining.any():
        before, after = baseline[remaining], correct[remaining]
        loss = 100 * (before.mean() - after.mean())
        if loss > budget and _is_real(before, after):
            found.append(
                f"Accuracy on the remaining classes would be {loss:.1f} points below the last "
                f"training round's, and the budget is {budget:g}."
            )
    for label in np.unique(labels[remaining]):
        before, after = baseline[labels == label], correct[labels == label]
        if after.sum() <= before.sum() / 2 and _is_real(before, after):
            found.append(
                f'Recall of class "{classes[label]}" would fall from {before.mean():.0%} '
                f"to {after.mean():.0%}."
            )
    return found


def surviving_classes(
    *, labels: Integers, correct: Mask, classes: Sequence[str], erased: Collection[int]
) -> list[Finding]:
    """Check on images that the requester never saw that classes which must be gone are gone."""
    return [
        Finding(
            verdict="not-forgotten",
            reason=f'The model recognises class "{classes[label]}" in the server\'s own images.',
        )
        for label in erased
        if correct[labels == label].sum() > CLASS_CEILING * np.sum(labels == label)
    ]


def _is_real(before: Mask, after: Mask) -> bool:
    """A sign test on the records that changed, so that chance is not taken for damage."""
    lost, gained = int(np.sum(before & ~after)), int(np.sum(after & ~before))
    return at_least(lost, lost + gained, 0.5) < LEVEL
