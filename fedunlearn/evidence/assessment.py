"""The requester measures a candidate on its forget set. It works the same for every method."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedunlearn.data.records import Mask
from fedunlearn.evidence import verdicts
from fedunlearn.evidence.findings import (
    Change,
    Erasure,
    Finding,
    Findings,
    Interval,
    Losses,
    Ordinary,
)
from fedunlearn.evidence.membership import membership_auc
from fedunlearn.evidence.observation import Observed, observe
from fedunlearn.evidence.refresh import refreshed
from fedunlearn.evidence.survey import Survey
from fedunlearn.models.classifier import Classifier
from fedunlearn.request import FEW

HEAD_FITS = 0.8
LOSS_EDGES = np.arange(-5, 2.1, 0.5)
UNJUDGED = Finding(
    verdict="inconclusive",
    reason="Some records have no like in the reference set, so they could not be judged.",
)


def assess(
    survey: Survey, candidate: Classifier, rng: np.random.Generator, *, steered: bool = False
) -> Findings:
    """`steered` says that the method aimed at the membership test, so passing it shows nothing."""
    models = candidate, refreshed(candidate, survey.remaining, rng)
    # Each list holds what the original, the candidate and the refreshed candidate make of a set.
    forget = [survey.forget, *(observe(model, survey.forget.records) for model in models)]
    reference = [survey.reference, *(observe(model, survey.reference.records) for model in models)]
    if not all(np.isfinite(seen.logits).all() for seen in forget + reference):
        broken = Finding(verdict="not-forgotten", reason="The model's outputs are not finite.")
        return Findings(conclusions=[broken])

    conclusions, of_class, of_trait, ordinary = [], None, None, None
    if survey.of_class.any():
        more = survey.reference.records.having(survey.leaving)
        both = [f[survey.of_class] + r[more] for f, r in zip(forget, reference, strict=True)]
        of_class = _erasure(both, survey, reference[1])
        conclusions.append(verdicts.judge_erasure(of_class, "the class", verdicts.CLASS_CEILING))
    if survey.of_trait.any():
        of_trait = _erasure([seen[survey.of_trait] for seen in forget], survey, reference[1])
        subject = "the trait that these records share"
        conclusions.append(verdicts.judge_erasure(of_trait, subject, verdicts.TRAIT_CEILING))
    if survey.comparable.any():
        ordinary = _ordinary(
            [seen[survey.comparable] for seen in forget],
            [seen[survey.lent :] for seen in reference],
        )
        conclusions.append(verdicts.judge_ordinary(ordinary, steered=steered))
    if unjudged := int(np.sum(~survey.erase & ~survey.comparable)):
        conclusions.append(UNJUDGED.model_copy(update={"doubt": unjudged >= FEW}))

    whole = [seen[survey.reportable] for seen in forget]
    return Findings(
        conclusions=conclusions,
        accuracy=_accuracy(whole) if survey.reportable.any() else None,
        losses=_losses(whole, reference, survey) if survey.reportable.any() else None,
        of_class=of_class if survey.of_class.sum() >= FEW else None,
        of_trait=of_trait if survey.of_trait.sum() >= FEW else None,
        ordinary=ordinary if survey.comparable.sum() >= FEW else None,
    )


def _change(values: Sequence[float]) -> Change[float]:
    return Change[float](before=values[0], after=values[1], refreshed=values[2])


def _accuracy(stages: Sequence[Observed]) -> Change[float]:
    return _change([seen.correct.mean() for seen in stages])


def with_original_head(survey: Survey, seen: Observed, reference: Observed) -> Mask | None:
    """Say which records get their label from a candidate's features and the original last layer.

    `None` if that layer no longer reads the features at all, as after training anew.
    """

    def correct(observed: Observed) -> Mask:
        return replace(observed, logits=survey.original_head(observed.features)).correct

    others = reference[~reference.records.having(survey.gone)]
    return correct(seen) if correct(others).sum() >= HEAD_FITS * others.correct.sum() else None


def _erasure(stages: Sequence[Observed], survey: Survey, reference: Observed) -> Erasure:
    restored = with_original_head(survey, stages[1], reference)
    return Erasure(
        records=len(stages[0]),
        label_rate=_accuracy(stages),
        with_original_head=None if restored is None else restored.mean(),
    )


def _losses(forget: Sequence[Observed], reference: Sequence[Observed], survey: Survey) -> Losses:
    def shares(seen: Observed) -> list[float]:
        bins = np.digitize(seen.losses, 10 ** LOSS_EDGES[1:-1])
        counts = np.bincount(bins, minlength=len(LOSS_EDGES) - 1)
        return [round(count / max(1, len(seen)), 4) for count in counts.tolist()]

    unseen = ~survey.reference.records.having(survey.gone)
    return Losses(
        edges=LOSS_EDGES.tolist(),
        forget_before=shares(forget[0]),
        forget_after=shares(forget[1]),
        unseen_before=shares(reference[0][unseen]),
        unseen_after=shares(reference[1][unseen]),
    )


def _ordinary(forget: Sequence[Observed], reference: Sequence[Observed]) -> Ordinary:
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
        records=len(forget[0]),
        accuracy=_accuracy(forget),
        unseen_accuracy=_change(matched),
        membership_auc=auc,
    )
