"""Checks a candidate at the server, on validation data that no client sees."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from fedunlearn.data.records import Floats, Integers, Mask
from fedunlearn.evidence.outputs import HeadFunction, Outputs, correct_with
from fedunlearn.evidence.statistics import binom_sf
from fedunlearn.evidence.verdicts import CLASS_CEILINGS
from fedunlearn.findings import REFUSED, Finding, Ruling, decide
from fedunlearn.models.weights import Weights
from fedunlearn.randomness import stream

DAMAGE_ALPHA, SIGN_DRAWS = 0.05, 2000
NOT_FINITE = Finding(verdict="not-forgotten", reason="The candidate's weights are not finite.")
UNCHANGED = "The weights are unchanged, so comparing models reveals nothing about the records."


def rule(
    findings: Sequence[Finding],
    *,
    validation: Outputs,
    baseline: Mask,
    original_head: HeadFunction,
    unchanged: bool,
    classes: Sequence[str],
    absent_classes: Collection[int],
    erased: Collection[int],
    budget: float,
) -> Ruling:
    """Decide on a candidate from the requester's findings and the guard's own checks.

    `validation` holds the candidate's outputs on the server's images. The `absent_classes` do not
    count toward the cost, and the model must no longer predict the `erased` ones.
    """
    if NOT_FINITE in findings:
        return decide([NOT_FINITE])
    survivors = surviving_classes(
        validation, original_head, classes, absent_classes=absent_classes, erased=erased
    )
    of_class = next((finding for finding in findings if finding.part == "class"), None)
    if survivors and of_class:
        # What the class earned on the requester's images did not hold, so it is not repeated.
        findings = [f for f in findings if f is not of_class or f.verdict in REFUSED]
        label = of_class.model_dump(include={"part", "records"})
        survivors = [survivor.model_copy(update=label) for survivor in survivors]
    damage = objections(
        labels=validation.labels,
        baseline=baseline,
        correct=validation.correct,
        classes=classes,
        absent_classes=absent_classes,
        budget=budget,
    )
    ruling, notes = decide([*findings, *survivors], objections=damage), []
    if of_class:
        notes += [
            f'The validation data has no image of class "{classes[label]}" to test the model on.'
            for label in erased
            if label not in validation.labels
        ]
    if unchanged and not ruling.refusals:
        notes.append(UNCHANGED)
    return replace(ruling, reasons=ruling.reasons + notes)


def is_unchanged(candidate: Weights, original: Weights) -> bool:
    return all(candidate[name].tobytes() == array.tobytes() for name, array in original.items())


def objections(
    *,
    labels: Integers,
    baseline: Mask,
    correct: Mask,
    classes: Sequence[str],
    absent_classes: Collection[int],
    budget: float,
) -> list[str]:
    """List the damage that rules a candidate out. `baseline` is from the last training round."""
    if not len(labels):
        return ["Requests have removed all of the validation data, so no cost can be measured."]
    remaining = ~np.isin(labels, list(absent_classes))
    found: list[str] = []
    if remaining.any():
        before, after = baseline[remaining], correct[remaining]
        sizes = np.bincount(labels[remaining])
        shares = {
            "Accuracy": np.full(len(before), 1 / len(before)),
            "Balanced accuracy": 1 / (sizes[labels[remaining]] * np.count_nonzero(sizes)),
        }
        for name, share in shares.items():
            loss = 100 * float(share[before].sum() - share[after].sum())
            if not found and round(loss, 9) > budget and _is_real(before, after, share):
                found.append(
                    f"{name} on the remaining classes would be {loss:.1f} points below the last "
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
    validation: Outputs,
    original_head: HeadFunction,
    classes: Sequence[str],
    *,
    absent_classes: Collection[int],
    erased: Collection[int],
) -> list[Finding]:
    """Find erased classes that the model still recognises in the server's own images."""
    reasons, others = [], validation[~validation.records.having(absent_classes)]
    for label in erased:
        own = validation[validation.labels == label]
        recognises = f'recognises class "{classes[label]}" in the validation images'
        restored = correct_with(original_head, own, others)
        if own.correct.sum() > CLASS_CEILINGS["after"] * len(own):
            reasons.append(f"The candidate still {recognises}.")
        elif restored is not None and restored.sum() > CLASS_CEILINGS["restored"] * len(own):
            reasons.append(f"With the original last layer put back, the candidate {recognises}.")
    return [Finding(verdict="not-forgotten", reason=reason) for reason in reasons]


def _is_real(before: Mask, after: Mask, weights: Floats | None = None) -> bool:
    """Test the records that changed with a sign test, so that chance is not taken for damage.

    Where they weigh unequally, their signs are drawn at random.
    """
    changed = before != after
    if weights is None or len(np.unique(weights[changed])) <= 1:
        return binom_sf(int(np.sum(before & changed)), int(changed.sum()), 0.5) < DAMAGE_ALPHA
    lost_by_chance = stream(0, "signs").integers(2, size=(SIGN_DRAWS, changed.sum()))
    lost = weights[before & changed].sum()
    return bool(np.mean(lost_by_chance @ weights[changed] >= lost - 1e-12) < DAMAGE_ALPHA)
