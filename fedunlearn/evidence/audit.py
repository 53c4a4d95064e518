"""The requester's part of an audit: it holds the candidate against a retrained model."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from fedunlearn.data.records import Mask
from fedunlearn.evidence import attacks
from fedunlearn.evidence.assessment import blurred, labelled, with_original_head
from fedunlearn.evidence.controls import LABEL_RATE, PROBE, conclude, read_test
from fedunlearn.evidence.estimate import Estimate
from fedunlearn.evidence.membership import can_be_judged
from fedunlearn.evidence.metrics import View, loss_aucs, metrics_of, rmia_aucs
from fedunlearn.evidence.refresh import refreshed
from fedunlearn.evidence.survey import Survey
from fedunlearn.findings import ERASED_PARTS, SUBJECTS, AuditFindings, Finding, Findings, Part, Test
from fedunlearn.models.classifier import Classifier
from fedunlearn.request import MIN_REPORTABLE

Views = Mapping[str, View]


def audit(
    survey: Survey,
    models: Mapping[str, Classifier],
    unaudited: Findings,
    rng: np.random.Generator,
    *,
    trained_anew: bool = False,
) -> AuditFindings:
    """Judge each part of the request. One that is too small to test keeps its `unaudited` finding.

    `models` has the original, candidate and retrained, and perhaps a relearned and second_seed.
    A candidate that was `trained_anew` has features that the original head cannot judge.
    """
    found: dict[Part, Finding] = {f.part: f for f in unaudited.conclusions if f.part}
    if not found:
        return AuditFindings(conclusions=unaudited.conclusions, tests={}, metrics={})
    views = {name: View.of(model, survey) for name, model in models.items()}
    relearned = views.pop("relearned", None)
    again = {
        name: View.of(refreshed(models[name], survey.remaining, rng), survey) for name in views
    }
    attacked = {"BatchNorm refresh": again}
    if relearned:
        attacked["relearning"] = views | {"candidate": relearned}

    tests = {}
    for part, rows in survey.parts.items():
        if rows.sum() < MIN_REPORTABLE or (
            part == "ordinary" and not can_be_judged(survey.forget.records[rows])
        ):
            continue
        if part in ERASED_PARTS:
            own = list(_erasure_tests(survey, rows, views, attacked, trained_anew))
        elif part == "ordinary":
            own = list(_ordinary_tests(survey, views, attacked))
        else:
            # Unseen records are no yardstick for these, but a retrained model is.
            own = [read_test("accuracy", _rates(views, rows), two_sided=True)]
        tests[SUBJECTS[part]], found[part] = own, conclude(part, own, found[part])
    metrics = metrics_of(survey, views, rng)
    findings = AuditFindings(conclusions=labelled(survey, found), tests=tests, metrics=metrics)
    return blurred(survey, findings)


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
    yield read_test(LABEL_RATE, plain, two_sided=read_test("", plain).outcome == "blind")
    for attack, changed in attacked.items():
        yield read_test(attack, _rates(changed, rows))
    restored = with_original_head(survey, candidate.forget, candidate.reference)
    if restored is not None and not trained_anew:
        put_back = _rates({"candidate": candidate}, rows, lambda _: restored)
        yield read_test("original head", plain | put_back)
    if len(survey.reference.records.classes) > 1:
        probed = _rates(views, rows, lambda view: attacks.probe(view.reference, view.forget))
        yield read_test(PROBE, probed)


def _ordinary_tests(survey: Survey, views: Views, attacked: Mapping[str, Views]) -> Iterator[Test]:
    yield read_test("loss attack", loss_aucs(survey, views), two_sided=True)
    rmia = rmia_aucs(survey, views)
    if "retrained" not in rmia:
        rmia["chance"] = Estimate(0.5, 0 * rmia["original"].patients, 0 * rmia["original"].unseen)
    yield read_test("RMIA", rmia, two_sided=True)
    yield read_test("accuracy", _rates(views, survey.comparable), two_sided=True)
    for attack, changed in attacked.items():
        yield read_test(attack, loss_aucs(survey, changed))
