"""The requester's part of an audit: it holds the candidate against a retrained model."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from fedunlearn.data.records import Floats, Mask
from fedunlearn.evidence import attacks
from fedunlearn.evidence.assessment import UNJUDGED, with_original_head
from fedunlearn.evidence.controls import conclude, read_test
from fedunlearn.evidence.estimate import Estimate
from fedunlearn.evidence.findings import REFUSED, AuditFindings, Finding, Findings, Test
from fedunlearn.evidence.membership import auc_estimate, can_be_judged
from fedunlearn.evidence.observation import Observed, observe
from fedunlearn.evidence.refresh import refreshed
from fedunlearn.evidence.survey import Survey
from fedunlearn.models.classifier import Classifier
from fedunlearn.request import FEW

TOO_FEW = Finding(
    verdict="inconclusive", reason="Some records are too few to compare with a retrained model."
)


@dataclass(frozen=True)
class View:
    """What one model makes of the requester's sets."""

    forget: Observed
    retain: Observed
    reference: Observed
    refreshed: Observed

    @classmethod
    def of(cls, model: Classifier, survey: Survey, rng: np.random.Generator) -> Self:
        return cls(
            forget=observe(model, survey.forget.records),
            retain=observe(model, survey.retain.records),
            reference=observe(model, survey.reference.records),
            refreshed=observe(refreshed(model, survey.remaining, rng), survey.forget.records),
        )


Views = Mapping[str, View]


def audit(
    survey: Survey,
    models: Mapping[str, Classifier],
    cheap: Findings,
    rng: np.random.Generator,
    *,
    trained_anew: bool = False,
) -> AuditFindings:
    """`models` has the original, candidate, relearned and retrained, and perhaps a second seed."""
    views = {name: View.of(m, survey, rng) for name, m in models.items() if name != "relearned"}
    relearned = observe(models["relearned"], survey.forget.records)
    conclusions, tests = [], {}
    for subject, rows in {
        "the class": survey.of_class,
        "the shared trait": survey.of_trait,
    }.items():
        if rows.sum() >= FEW:
            tests[subject] = list(_erasure_tests(survey, views, relearned, rows, trained_anew))
    ordinary = survey.comparable
    if can_be_judged(survey.forget.records[ordinary]):
        tests["the ordinary records"] = list(_ordinary_tests(survey, views))
    conclusions += [conclude(subject, own) for subject, own in tests.items()]
    if len(tests) < sum(part.any() for part in (survey.of_class, survey.of_trait, ordinary)):
        # Where the audit cannot judge, it cannot overrule a refusal either.
        conclusions += [TOO_FEW, *(c for c in cheap.conclusions if c.verdict in REFUSED)]
    if (others := ~survey.erase & ~ordinary).sum() >= FEW:
        # Unseen records are no yardstick for these, but a retrained model is.
        subject = "the records unlike any unseen ones"
        tests[subject] = [read_test("accuracy", _rates(views, others, _given), two_sided=True)]
        conclusions.append(conclude(subject, tests[subject]))
    elif others.any():
        conclusions.append(UNJUDGED)
    return AuditFindings(conclusions=conclusions, tests=tests, metrics=_metrics(survey, views, rng))


def _given(view: View) -> Mask:
    return view.forget.correct


def _rates(views: Views, rows: Mask, hits: Callable[[View], Mask]) -> dict[str, Estimate]:
    return {name: _rate(view.forget, rows, hits(view)) for name, view in views.items()}


def _rate(forget: Observed, rows: Mask, hits: Mask) -> Estimate:
    return Estimate.mean_of(hits[rows].astype(float), forget.records.patients[rows])


def _erasure_tests(
    survey: Survey, views: Views, relearned: Observed, rows: Mask, trained_anew: bool
) -> Iterator[Test]:
    plain, candidate = _rates(views, rows, _given), views["candidate"]
    yield read_test("label rate", plain)
    yield read_test("BatchNorm refresh", _rates(views, rows, lambda view: view.refreshed.correct))
    yield read_test("relearning", plain | {"candidate": _rate(relearned, rows, relearned.correct)})
    restored = with_original_head(survey, candidate.forget, candidate.reference)
    if restored is not None and not trained_anew:
        yield read_test(
            "original head", plain | {"candidate": _rate(survey.forget, rows, restored)}
        )
    if len(np.unique(survey.reference.labels)) > 1:
        probed = _rates(views, rows, lambda view: attacks.probe(view.reference, view.forget))
        yield read_test("linear probe", probed)


def _ordinary_tests(survey: Survey, views: Views) -> Iterator[Test]:
    aucs = _aucs(survey, views)
    yield read_test("loss attack", aucs["membership_auc"], two_sided=True)
    yield read_test("RMIA", aucs["rmia_auc"], two_sided=True)
    yield read_test("accuracy", _rates(views, survey.comparable, _given), two_sided=True)


def _aucs(survey: Survey, views: Views) -> dict[str, dict[str, Estimate]]:
    """Run each attack that scores records one by one, on the ordinary ones, for each model."""
    own, unseen = survey.forget.records[survey.comparable], survey.unseen.records
    both = {n: v.forget[survey.comparable] + v.reference[survey.lent :] for n, v in views.items()}
    scorers: dict[str, Callable[[Observed], Floats]] = {
        "membership_auc": lambda seen: seen.margins,
        "rmia_auc": lambda seen: attacks.rmia_scores(seen, both["retrained"]),
    }

    def auc(scores: Floats) -> Estimate:
        return auc_estimate(own, scores[: len(own)], unseen, scores[len(own) :])

    return {k: {n: auc(score(seen)) for n, seen in both.items()} for k, score in scorers.items()}


def _metrics(survey: Survey, views: Views, rng: np.random.Generator) -> dict[str, dict[str, float]]:
    if len(survey.forget) < FEW:
        return {}
    original, remaining = views["original"], ~survey.reference.records.having(survey.gone)
    measures: dict[str, Callable[[View], float]] = {
        "forget_accuracy": lambda view: view.forget.correct.mean()
    }
    if remaining.sum() >= FEW:
        measures["forgetting_score"] = lambda view: attacks.forgetting_score(
            view.forget, view.reference[remaining], rng
        )
    if len(survey.retain) >= FEW and remaining.any():
        measures |= {
            "retain_accuracy": lambda view: view.retain.correct.mean(),
            "fidelity": lambda view: np.mean(
                view.retain.predictions == original.retain.predictions
            ),
            "mia_success_rate": lambda view: attacks.mia_success_rate(
                view.forget, view.retain, view.reference[remaining]
            ),
        }
    metrics = {
        k: {n: float(measure(v)) for n, v in views.items()} for k, measure in measures.items()
    }
    if can_be_judged(survey.forget.records[survey.comparable]):
        metrics |= {
            k: {n: e.value for n, e in row.items()} for k, row in _aucs(survey, views).items()
        }
    # The difference attack is about the whole request: an erased record moves most of all.
    matched = survey.forget.records.having(set(survey.reference.labels))
    if matched.sum() >= FEW:
        metrics["difference_attack_auc"] = {
            name: auc_estimate(
                survey.forget.records[matched],
                (original.forget.margins - view.forget.margins)[matched],
                survey.reference.records,
                original.reference.margins - view.reference.margins,
            ).value
            for name, view in views.items()
        }
    return metrics
