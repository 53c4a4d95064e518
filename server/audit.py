"""The costly evidence: retrain, let the candidate relearn, and compare the two."""

import time
from collections.abc import Mapping

import numpy as np

from fedunlearn.evidence.findings import AuditFindings, Finding, overall
from fedunlearn.flower.messages import AuditOrder
from fedunlearn.flower.routing import route_audit
from fedunlearn.receipt import Audit
from fedunlearn.scoring import recall, score
from fedunlearn.settings import Auditing
from fedunlearn.store.checkpoints import fingerprint
from fedunlearn.weights import Weights
from server.run import Run
from strategies.assignment import Assignment, Candidate
from strategies.checked import more_rounds
from strategies.retrain import retrained

ABSENT = Finding(
    verdict="inconclusive", reason="The requester did not take part in the audit of its records."
)


def run_audit(
    run: Run, assignment: Assignment, candidate: Candidate, settings: Auditing
) -> tuple[Audit, Weights]:
    """Return the audit, and the weights of its retrained reference."""
    started = time.perf_counter()
    # Retraining would match a reference with its own seed bit for bit, which shows nothing.
    reseed = int(assignment.method.exact)
    reference = retrained(assignment, reseed=reseed)
    models = {
        "original": assignment.weights,
        "candidate": candidate.weights,
        "retrained": reference.weights,
    }
    if settings.second_seed:
        models["second_seed"] = retrained(assignment, reseed=reseed + 1).weights
    relearned, _ = more_rounds(
        assignment, candidate.weights, settings.relearning_rounds, "Relearning"
    )
    findings = _ask_requester(run, assignment, models | {"relearned": relearned})

    metrics = findings.metrics | _server_metrics(run, models, assignment.roster.retired)
    for row in metrics.values():
        if "retrained" in row:
            row["gap"] = row["candidate"] - row["retrained"]
    audit = Audit(
        verdict=overall(findings.conclusions),
        conclusions=findings.conclusions,
        tests=findings.tests,
        metrics=metrics,
        reference=fingerprint(reference.weights),
        reference_recall=recall(
            run.validation.labels, run.validate(reference.weights), run.state.classes
        ),
        relearning_rounds=settings.relearning_rounds,
        retraining_seconds=reference.seconds,
        seconds=time.perf_counter() - started,
        traffic=run.link.take_traffic(),
        notes=reference.notes,
    )
    return audit, reference.weights


def _ask_requester(
    run: Run, assignment: Assignment, models: Mapping[str, Weights]
) -> AuditFindings:
    order = assignment.instruction(AuditOrder)
    with assignment.excusing_the_requester("audited"):
        return route_audit(run.link, order, models, assignment.reference)
    return AuditFindings(conclusions=[ABSENT], tests={}, metrics={})


def _server_metrics(
    run: Run, models: Mapping[str, Weights], retired: list[int]
) -> dict[str, dict[str, float]]:
    """Figures to read. No verdict uses them, so they may come from the test split."""
    metrics: dict[str, dict[str, float]] = {}
    reference = run.model.load(models["retrained"]).predict(run.validation)
    for name, weights in models.items():
        model = run.model.load(weights)
        agreement = np.mean(model.predict(run.validation) == reference)
        test = score(model, run.federation, retired).model_dump(
            exclude={"recall"}, exclude_none=True
        )
        figures = {f"test_{key}": value for key, value in test.items()}
        for key, value in (figures | {"prediction_agreement": float(agreement)}).items():
            metrics.setdefault(key, {})[name] = value
    return metrics
