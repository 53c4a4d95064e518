"""Compares a candidate with a retrained model on the requester's records."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from fedunlearn.data.records import Floats, Mask
from fedunlearn.evidence import attacks
from fedunlearn.evidence.assessment import labelled, rounded_if_withheld, with_original_head
from fedunlearn.evidence.outputs import Outputs, compute_outputs, refreshed
from fedunlearn.evidence.statistics import Estimate, auc_estimate, can_be_judged
from fedunlearn.evidence.triage import Triage
from fedunlearn.evidence.verdicts import LABEL_RATE, PROBE, conclude, read_test
from fedunlearn.findings import ERASED_PARTS, SUBJECTS, AuditFindings, Finding, Findings, Part, Test
from fedunlearn.models.classifier import Classifier
from fedunlearn.request import MIN_REPORTABLE


@dataclass(frozen=True)
class SetOutputs:
    """One model's outputs on the requester's forget, retain and reference sets."""

    forget: Outputs
    retain: Outputs
    reference: Outputs

    @classmethod
    def of(cls, model: Classifier, triage: Triage) -> Self:
        sets = triage.forget, triage.retain, triage.reference
        return cls(*(compute_outputs(model, seen.records) for seen in sets))


ByModel = Mapping[str, SetOutputs]


def audit(
    triage: Triage,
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
    by_model = {name: SetOutputs.of(model, triage) for name, model in models.items()}
    relearned = by_model.pop("relearned", None)
    again = {
        name: SetOutputs.of(refreshed(models[name], triage.remaining, rng), triage)
        for name in by_model
    }
    attacked = {"BatchNorm refresh": again}
    if relearned:
        attacked["relearning"] = by_model | {"candidate": relearned}

    tests = {}
    for part, rows in triage.parts.items():
        if rows.sum() < MIN_REPORTABLE or (
            part == "ordinary" and not can_be_judged(triage.forget.records[rows])
        ):
            continue
        if part in ERASED_PARTS:
            own = list(_erasure_tests(triage, rows, by_model, attacked, trained_anew))
        elif part == "ordinary":
            own = list(_ordinary_tests(triage, by_model, attacked))
        else:
            # These have no unseen records to be compared with, only the retrained model.
            own = [read_test("accuracy", _rates(by_model, rows), two_sided=True)]
        tests[SUBJECTS[part]], found[part] = own, conclude(part, own, found[part])
    metrics = audit_metrics(triage, by_model, rng)
    findings = AuditFindings(conclusions=labelled(triage, found), tests=tests, metrics=metrics)
    return rounded_if_withheld(triage, findings)


def _rates(
    by_model: ByModel,
    rows: Mask,
    hits: Callable[[SetOutputs], Mask] = lambda outputs: outputs.forget.correct,
) -> dict[str, Estimate]:
    return {
        name: Estimate.mean_of(
            hits(outputs)[rows].astype(float), outputs.forget.records.patients[rows]
        )
        for name, outputs in by_model.items()
    }


def _erasure_tests(
    triage: Triage,
    rows: Mask,
    by_model: ByModel,
    attacked: Mapping[str, ByModel],
    trained_anew: bool,
) -> Iterator[Test]:
    plain, candidate = _rates(by_model, rows), by_model["candidate"]
    # An erased label may fall below retraining's, unless retraining would have left it alone.
    yield read_test(LABEL_RATE, plain, two_sided=read_test("", plain).outcome == "blind")
    for attack, changed in attacked.items():
        yield read_test(attack, _rates(changed, rows))
    restored = with_original_head(triage, candidate.forget, candidate.reference)
    if restored is not None and not trained_anew:
        put_back = _rates({"candidate": candidate}, rows, lambda _: restored)
        yield read_test("original head", plain | put_back)
    if len(triage.reference.records.classes) > 1:
        probed = _rates(
            by_model, rows, lambda outputs: attacks.probe(outputs.reference, outputs.forget)
        )
        yield read_test(PROBE, probed)


def _ordinary_tests(
    triage: Triage, by_model: ByModel, attacked: Mapping[str, ByModel]
) -> Iterator[Test]:
    yield read_test("loss attack", loss_aucs(triage, by_model), two_sided=True)
    rmia = rmia_aucs(triage, by_model)
    if "retrained" not in rmia:
        rmia["chance"] = Estimate(0.5, 0 * rmia["original"].patients, 0 * rmia["original"].unseen)
    yield read_test("RMIA", rmia, two_sided=True)
    yield read_test("accuracy", _rates(by_model, triage.comparable), two_sided=True)
    for attack, changed in attacked.items():
        yield read_test(attack, loss_aucs(triage, changed))


def loss_aucs(triage: Triage, by_model: ByModel) -> dict[str, Estimate]:
    return {
        name: _auc(triage, triage.comparable, outputs, outputs, lambda seen, _: seen.margins)
        for name, outputs in by_model.items()
    }


def rmia_aucs(triage: Triage, by_model: ByModel) -> dict[str, Estimate]:
    """Return each model's RMIA AUC, with the retrained one as the shadow model.

    The retrained model is attacked only if a second one can be its shadow model.
    """
    shadows = dict.fromkeys(by_model, "retrained") | {"retrained": "second_seed"}
    return {
        name: _auc(triage, triage.comparable, outputs, by_model[shadows[name]], attacks.rmia_scores)
        for name, outputs in by_model.items()
        if shadows[name] in by_model
    }


def _auc(
    triage: Triage,
    rows: Mask,
    outputs: SetOutputs,
    known: SetOutputs,
    score: Callable[[Outputs, Outputs], Floats],
) -> Estimate:
    """Attack one model, with a `score` that may also use another, `known` to the attacker."""
    own, unseen = outputs.forget[rows], outputs.reference[triage.reference_anchors :]
    own_scores = score(own, known.forget[rows])
    unseen_scores = score(unseen, known.reference[triage.reference_anchors :])
    return auc_estimate(own.records, own_scores, unseen.records, unseen_scores)


def audit_metrics(
    triage: Triage, by_model: ByModel, rng: np.random.Generator
) -> dict[str, dict[str, float]]:
    """Give each metric that there are enough records for."""
    rows, unseen = triage.reportable, ~triage.reference.records.having(triage.absent_classes)
    if not rows.any():
        return {}
    measures: dict[str, Callable[[SetOutputs], float]] = {}
    measures["forget_accuracy"] = lambda v: v.forget[rows].correct.mean()
    if unseen.sum() >= MIN_REPORTABLE:
        measures["forgetting_score"] = lambda v: attacks.forgetting_score(
            v.forget[rows], v.reference[unseen], rng
        )
    if len(triage.retain) >= MIN_REPORTABLE and unseen.any():
        measures["retain_accuracy"] = lambda v: v.retain.correct.mean()
        measures["fidelity"] = lambda v: np.mean(v.retain.predictions == triage.retain.predictions)
        measures["mia_success_rate"] = lambda v: attacks.mia_success_rate(
            v.forget[rows], v.retain, v.reference[unseen]
        )

    aucs = {}
    if can_be_judged(triage.forget.records[triage.comparable]):
        aucs = {
            "membership_auc": loss_aucs(triage, by_model),
            "rmia_auc": rmia_aucs(triage, by_model),
        }
    matched = rows & triage.forget.records.having(triage.unseen.records.classes)
    if matched.sum() >= MIN_REPORTABLE:
        aucs["difference_attack_auc"] = {
            name: _auc(triage, matched, outputs, by_model["original"], attacks.difference_scores)
            for name, outputs in by_model.items()
        }
    metrics = {
        key: {n: float(measure(v)) for n, v in by_model.items()}
        for key, measure in measures.items()
    }
    return metrics | {key: {n: auc.value for n, auc in row.items()} for key, row in aucs.items()}
