"""The figures that an audit gives for each model on the requester's records."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from fedunlearn.data.records import Floats, Mask
from fedunlearn.evidence import attacks
from fedunlearn.evidence.estimate import Estimate
from fedunlearn.evidence.membership import auc_estimate, can_be_judged
from fedunlearn.evidence.observation import Observed, observe
from fedunlearn.evidence.survey import Survey
from fedunlearn.models.classifier import Classifier
from fedunlearn.request import MIN_REPORTABLE


@dataclass(frozen=True)
class View:
    """What one model makes of the requester's sets."""

    forget: Observed
    retain: Observed
    reference: Observed

    @classmethod
    def of(cls, model: Classifier, survey: Survey) -> Self:
        sets = survey.forget, survey.retain, survey.reference
        return cls(*(observe(model, seen.records) for seen in sets))


def loss_aucs(survey: Survey, views: Mapping[str, View]) -> dict[str, Estimate]:
    return {
        name: _auc(survey, survey.comparable, view, view, lambda seen, _: seen.margins)
        for name, view in views.items()
    }


def rmia_aucs(survey: Survey, views: Mapping[str, View]) -> dict[str, Estimate]:
    """Attack each model with the retrained one as RMIA's reference model.

    No model can be its own reference, so the retrained one is attacked only if there is a second.
    """
    references = dict.fromkeys(views, "retrained") | {"retrained": "second_seed"}
    return {
        name: _auc(survey, survey.comparable, view, views[references[name]], attacks.rmia_scores)
        for name, view in views.items()
        if references[name] in views
    }


def _auc(
    survey: Survey,
    rows: Mask,
    view: View,
    known: View,
    score: Callable[[Observed, Observed], Floats],
) -> Estimate:
    """Attack one model, with a `score` that may also use another, `known` to the attacker."""
    own, unseen = view.forget[rows], view.reference[survey.lent :]
    own_scores = score(own, known.forget[rows])
    unseen_scores = score(unseen, known.reference[survey.lent :])
    return auc_estimate(own.records, own_scores, unseen.records, unseen_scores)


def metrics_of(
    survey: Survey, views: Mapping[str, View], rng: np.random.Generator
) -> dict[str, dict[str, float]]:
    """Give each metric that there are enough records for."""
    rows, unseen = survey.reportable, ~survey.reference.records.having(survey.gone)
    if not rows.any():
        return {}
    measures: dict[str, Callable[[View], float]] = {}
    measures["forget_accuracy"] = lambda v: v.forget[rows].correct.mean()
    if unseen.sum() >= MIN_REPORTABLE:
        measures["forgetting_score"] = lambda v: attacks.forgetting_score(
            v.forget[rows], v.reference[unseen], rng
        )
    if len(survey.retain) >= MIN_REPORTABLE and unseen.any():
        measures["retain_accuracy"] = lambda v: v.retain.correct.mean()
        measures["fidelity"] = lambda v: np.mean(v.retain.predictions == survey.retain.predictions)
        measures["mia_success_rate"] = lambda v: attacks.mia_success_rate(
            v.forget[rows], v.retain, v.reference[unseen]
        )

    aucs = {}
    if can_be_judged(survey.forget.records[survey.comparable]):
        aucs = {"membership_auc": loss_aucs(survey, views), "rmia_auc": rmia_aucs(survey, views)}
    matched = rows & survey.forget.records.having(survey.unseen.records.classes)
    if matched.sum() >= MIN_REPORTABLE:
        aucs["difference_attack_auc"] = {
            name: _auc(survey, matched, view, views["original"], attacks.difference_scores)
            for name, view in views.items()
        }
    metrics = {
        key: {n: float(measure(v)) for n, v in views.items()} for key, measure in measures.items()
    }
    return metrics | {key: {n: auc.value for n, auc in row.items()} for key, row in aucs.items()}
