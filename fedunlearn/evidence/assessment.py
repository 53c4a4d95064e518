"""The requester measures a candidate on its forget set. It works the same for every method."""

from collections.abc import Sequence

import numpy as np

from fedunlearn.evidence import verdicts
from fedunlearn.evidence.findings import Change, Erasure, Finding, Findings, Interval, Ordinary
from fedunlearn.evidence.membership import membership_auc
from fedunlearn.evidence.observation import Observed, observe
from fedunlearn.evidence.refresh import refreshed
from fedunlearn.evidence.survey import Survey
from fedunlearn.models.classifier import Classifier
from fedunlearn.request import FEW

UNJUDGED = Finding(
    verdict="inconclusive",
    reason="Some records have no like among the unseen ones, so they could not be judged.",
)


def assess(survey: Survey, candidate: Classifier, rng: np.random.Generator) -> Findings:
    remaining = survey.retain.records + survey.reference.records
    models = candidate, refreshed(candidate, remaining[~remaining.having(survey.gone)], rng)
    # Each list holds what the original, the candidate and the refreshed candidate make of a set.
    forget = [survey.forget, *(observe(model, survey.forget.records) for model in models)]
    reference = [survey.reference, *(observe(model, survey.reference.records) for model in models)]
    if not all(np.isfinite(seen.logits).all() for seen in forget + reference):
        broken = Finding(verdict="not-forgotten", reason="The model's outputs are not finite.")
        return Findings(conclusions=[broken])

    conclusions, of_class, of_trait, ordinary = [], None, None, None
    if survey.of_class.any():
        more = survey.reference.records.having(survey.leaving)
        of_class = _erasure(
            [f[survey.of_class] + r[more] for f, r in zip(forget, reference, strict=True)], survey
        )
        conclusions.append(verdicts.judge_erasure(of_class, "the class", verdicts.CLASS_CEILING))
    if survey.of_trait.any():
        of_trait = _erasure([seen[survey.of_trait] for seen in forget], survey)
        subject = "the trait that these records share"
        conclusions.append(verdicts.judge_erasure(of_trait, subject, verdicts.TRAIT_CEILING))
    if survey.comparable.any():
        ordinary = _ordinary(
            [seen[survey.comparable] for seen in forget],
            [seen[survey.lent :] for seen in reference],
        )
        conclusions.append(verdicts.judge_ordinary(ordinary))
    if not (survey.erase | survey.comparable).all():
        conclusions.append(UNJUDGED)

    return Findings(
        conclusions=conclusions,
        accuracy=_accuracy(forget) if len(survey.forget) >= FEW else None,
        of_class=of_class if survey.of_class.sum() >= FEW else None,
        of_trait=of_trait if survey.of_trait.sum() >= FEW else None,
        ordinary=ordinary if survey.comparable.sum() >= FEW else None,
    )


def _change(values: Sequence[float]) -> Change[float]:
    return Change[float](before=values[0], after=values[1], refreshed=values[2])


def _accuracy(stages: Sequence[Observed]) -> Change[float]:
    return _change([seen.correct.mean() for seen in stages])


def _erasure(stages: Sequence[Observed], survey: Survey) -> Erasure:
    after = stages[1]
    restored = survey.original_head(after.features).argmax(axis=1)
    return Erasure(
        records=len(after),
        label_rate=_accuracy(stages),
        with_original_head=np.mean(restored == after.labels),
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
