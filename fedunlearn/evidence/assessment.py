"""Measures a candidate on the requester's forget set, in the same way for every method."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from fedunlearn.data.records import Mask
from fedunlearn.evidence import verdicts
from fedunlearn.evidence.metrics import classification_metrics
from fedunlearn.evidence.outputs import Outputs, compute_outputs, correct_with, refreshed
from fedunlearn.evidence.statistics import membership_auc
from fedunlearn.evidence.triage import Triage
from fedunlearn.findings import (
    ERASED_PARTS,
    Change,
    Erasure,
    Finding,
    Findings,
    Interval,
    Losses,
    Ordinary,
    Part,
)
from fedunlearn.models.classifier import Classifier
from fedunlearn.request import MIN_REPORTABLE
from fedunlearn.schema import Document

LOSS_EDGES = np.arange(-5, 2.1, 0.5)
NO_RECORDS = Finding(
    verdict="inconclusive",
    reason="The requester has none of the request's images, so nothing was measured on them.",
)
BROKEN = Finding(verdict="not-forgotten", reason="The model's outputs are not finite.")
D = TypeVar("D", bound=Document)


def assess(triage: Triage, candidate: Classifier, rng: np.random.Generator) -> Findings:
    """Measure a candidate on each part of the request, and judge each."""
    if not len(triage.forget):
        return Findings(conclusions=[NO_RECORDS])
    models = candidate, refreshed(candidate, triage.remaining, rng)
    # Each list holds what the original, the candidate and the refreshed candidate make of a set.
    forget = [triage.forget, *(compute_outputs(model, triage.forget.records) for model in models)]
    reference = [
        triage.reference,
        *(compute_outputs(model, triage.reference.records) for model in models),
    ]
    if not all(np.isfinite(seen.logits).all() for seen in forget + reference):
        return Findings(conclusions=[BROKEN])

    found, erasures, ordinary = dict[Part, Finding](), dict[Part, Erasure](), None
    for part, rows in triage.parts.items():
        stages, records, count = [f[rows] for f in forget], int(rows.sum()), triage.counts[part]
        if part in ERASED_PARTS:
            more = triage.reference.records.having(
                triage.removed_classes if part == "class" else []
            )
            stages = [own + r[more] for own, r in zip(stages, reference, strict=True)]
            rate, images = _accuracy(stages), len(stages[0])
            hits = with_original_head(triage, stages[1], reference[1])
            restored = None if hits is None else float(hits.mean())
            # A trigger is found only if the model reacts to it. A class is merely named.
            learned = part == "trigger" or _beats_guessing(triage)
            confusion = _confusion(stages[0], triage.others) if learned else 1.0
            finding = verdicts.judge_erasure(
                part, rate, restored=restored, images=images, confusion=confusion
            )
            if records >= MIN_REPORTABLE:
                erasures[part] = Erasure(
                    records=count and images, label_rate=rate, with_original_head=restored
                )
        elif part == "ordinary":
            figures = _ordinary(
                stages, [seen[triage.reference_anchors :] for seen in reference], count
            )
            finding = verdicts.judge_ordinary(figures, records)
            ordinary = figures if records >= MIN_REPORTABLE else None
        else:
            finding = verdicts.judge_unmatched(records)
        found[part] = verdicts.capped(finding, part, records)

    whole = [seen[triage.reportable] for seen in forget]
    findings = Findings(
        conclusions=labelled(triage, found),
        accuracy=_accuracy(whole) if triage.reportable.any() else None,
        losses=_losses(whole, reference, triage) if triage.reportable.any() else None,
        of_class=erasures.get("class"),
        of_trait=erasures.get("trigger"),
        ordinary=ordinary,
    )
    return rounded_if_withheld(triage, findings)


def labelled(triage: Triage, found: Mapping[Part, Finding]) -> list[Finding]:
    """Give each finding its part's name and count."""
    return [
        finding.model_copy(update={"part": part, "records": triage.counts[part]})
        for part, finding in found.items()
    ]


def rounded_if_withheld(triage: Triage, figures: D) -> D:
    """Round to two decimals if a count is withheld: an exact share gives its denominator away."""

    def rounded(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: rounded(item) for key, item in value.items()}
        if isinstance(value, list):
            return [rounded(item) for item in value]
        return round(value, 2) if isinstance(value, float) else value

    if None not in triage.counts.values():
        return figures
    return figures.model_validate(rounded(figures.model_dump()))


def with_original_head(triage: Triage, seen: Outputs, reference: Outputs) -> Mask | None:
    """Say which records get their label from a candidate's features and the original last layer."""
    others = reference[~reference.records.having(triage.absent_classes)]
    return correct_with(triage.original_head, seen, others)


def _change(values: Sequence[float]) -> Change[float]:
    return Change[float](before=values[0], after=values[1], refreshed=values[2])


def _accuracy(stages: Sequence[Outputs]) -> Change[float]:
    return _change([seen.correct.mean() for seen in stages])


def _beats_guessing(triage: Triage) -> bool:
    """Whether the original model recognises the median remaining class more often than chance.

    Random weights can favour one class's images with its own label, but not most classes'.
    """
    others = triage.others
    recall = classification_metrics(
        others.labels, others.probabilities, triage.absent_classes
    ).recall
    return bool(recall and np.median(list(recall.values())) > 1 / others.logits.shape[1])


def _confusion(seen: Outputs, others: Outputs) -> float:
    """Return how often these records' labels go to the other class that gets them most.

    A weak model gives one label to nearly every image. With no other images it is 1.
    """

    def most(label: int) -> float:
        other_classes = others[others.labels != label]
        given = np.bincount(other_classes.labels, other_classes.predictions == label)
        shares = given / np.maximum(np.bincount(other_classes.labels), MIN_REPORTABLE)
        return float(shares.max()) if len(other_classes) else 1.0

    labels, counts = np.unique(seen.labels, return_counts=True)
    return float(np.average([most(label) for label in labels], weights=counts))


def _losses(forget: Sequence[Outputs], reference: Sequence[Outputs], triage: Triage) -> Losses:
    def shares(seen: Outputs) -> list[float]:
        bins = np.digitize(seen.losses, 10 ** LOSS_EDGES[1:-1])
        counts = np.bincount(bins, minlength=len(LOSS_EDGES) - 1)
        return [round(count / max(1, len(seen)), 4) for count in counts.tolist()]

    unseen = ~triage.reference.records.having(triage.absent_classes)
    return Losses(
        edges=LOSS_EDGES.tolist(),
        forget_before=shares(forget[0]),
        forget_after=shares(forget[1]),
        unseen_before=shares(reference[0][unseen]),
        unseen_after=shares(reference[1][unseen]),
    )


def _ordinary(
    forget: Sequence[Outputs], reference: Sequence[Outputs], count: int | None
) -> Ordinary:
    labels, counts = np.unique(forget[0].labels, return_counts=True)
    matched = [
        np.average([seen.correct[seen.labels == label].mean() for label in labels], weights=counts)
        for seen in reference
    ]
    before, after, again = (
        membership_auc(own.records, own.margins, unseen.records, unseen.margins)
        for own, unseen in zip(forget, reference, strict=True)
    )
    auc = None
    if before and after and again:
        auc = Change[Interval](before=before, after=after, refreshed=again)
    return Ordinary(
        records=count,
        accuracy=_accuracy(forget),
        unseen_accuracy=_change(matched),
        membership_auc=auc,
    )
