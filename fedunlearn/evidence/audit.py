"""The requester's part of an audit: it holds the candidate against a retrained model."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from fedunlearn.data.records import Mask
from fedunlearn.evidence import attacks
from fedunlearn.evidence.assessment import UNJUDGED, with_original_head
from fedunlearn.evidence.controls import conclude, read_test
from fedunlearn.evidence.estimate import Estimate
from fedunlearn.evidence.findings import REFUSED, AuditFindings, Finding, Findings, Test
from fedunlearn.evidence.membership import can_be_judged
from fedunlearn.evidence.metrics import View, loss_aucs, metrics_of, rmia_aucs
from fedunlearn.evidence.refresh import refreshed
from fedunlearn.evidence.survey import Survey
from fedunlearn.models.classifier import Classifier
from fedunlearn.request import FEW

Views = Mapping[str, View]
TOO_FEW = Finding(
    verdict="inconclusive", reason="Some records are too few to compare with a retrained model."
)


def audit(
    survey: Survey,
    models: Mapping[str, Classifier],
    cheap: Findings,
    rng: np.random.Generator,
    *,
    trained_anew: bool = False,
) -> AuditFindings:
    """`models` has the original, candidate and retrained, and perhaps a relearned and second_seed.

    A candidate that was `trained_anew` has features that the original head cannot judge.
    """
    views = {name: View.of(model, survey) for name, model in models.items()}
    relearned = views.pop("relearned", None)
    again = {
        name: View.of(refreshed(models[name], survey.remaining, rng), survey) for name in views
    }
    attacked = {"BatchNorm refresh": again}
    if relearned:
        attacked["relearning"] = views | {"candidate": relearned}

    tests = {}
    for subject, rows in {
        "the class": survey.of_class,
        "the shared trait": survey.of_trait,
    }.items():
        if rows.sum() >= FEW:
            tests[subject] = list(_erasure_tests(survey, rows, views, attacked, trained_anew))
    if can_be_judged(survey.forget.records[survey.comparable]):
        tests["the ordinary records"] = list(_ordinary_tests(survey, views, attacked))
    parts = survey.of_class, survey.of_trait, survey.comparable
    # Many records of a few patients may hide much, so they leave the whole request in doubt.
    many = bool(survey.comparable.sum() >= FEW and "the ordinary records" not in tests)
    untested = len(tests) < sum(part.any() for part in parts)
    left_out = [TOO_FEW.model_copy(update={"doubt": many})] if untested else []

    others = ~survey.erase & ~survey.comparable
    if others.sum() >= FEW:
        # Unseen records are no yardstick for these, but a retrained model is.
        accuracy = read_test("accuracy", _rates(views, others), two_sided=True)
        tests["the records unlike any unseen ones"] = [accuracy]
    conclusions = [conclude(subject, own) for subject, own in tests.items()] + left_out
    if 0 < others.sum() < FEW:
        conclusions.append(UNJUDGED)
    if left_out or any(conclusion.doubt for conclusion in conclusions):
        # Where the audit cannot tell, it cannot overrule a refusal either.
        conclusions += [finding for finding in cheap.conclusions if finding.verdict in REFUSED]
    return AuditFindings(
        conclusions=conclusions, tests=tests, metrics=metrics_of(survey, views, rng)
    )


def _rates(
    views: Views, rows: Mask, hits: Callable[[View], Mask] = lambda view: view.forget.correct
) -> dict[str, Estimate]:
    return {
        name: Estimate.mean_of(hits(view)[rows].astype(float), view.forget.records.patients[rows])
        for name, view in views.items()
    }


def _erasure_tests(
    survey: Survey, rows: Mask, views: Views, attacked: Mapping[str, Views], trained_anew: bool
) -> Iterator[Test]:
    plain, candidate = _rates(views, rows), views["candidate"]
    # An erased label may fall below retraining's, unless retraining would have left it alone.
    yield read_test("label rate", plain, two_sided=read_test("", plain).outcome == "blind")
    for attack, changed in attacked.items():
        yield read_test(attack, _rates(changed, rows))
    restored = with_original_head(survey, candidate.forget, candidate.reference)
    if restored is not None and not trained_anew:
        put_back = _rates({"candidate": candidate}, rows, lambda _: restored)
        yield read_test("original head", plain | put_back)
    if len(survey.reference.records.classes) > 1:
        probed = _rates(views, rows, lambda view: attacks.probe(view.reference, view.forget))
        yield read_test("linear probe", probed)


def _ordinary_tests(survey: Survey, views: Views, attacked: Mapping[str, Views]) -> Iterator[Test]:
    yield read_test("loss attack", loss_aucs(survey, views), two_sided=True)
    yield read_test("RMIA", rmia_aucs(survey, views), two_sided=True)
    yield read_test("accuracy", _rates(views, survey.comparable), two_sided=True)
    for attack, changed in attacked.items():
        yield read_test(attack, loss_aucs(survey, changed))
