"""Implements `fedunlearn.unlearn` and `fedunlearn.audit`, for a plain `torch.nn.Module`."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import nn

from fedunlearn.configuration import dotted, parse
from fedunlearn.errors import BadInput
from fedunlearn.evidence import audit as against_retraining
from fedunlearn.evidence.guard import NOT_FINITE
from fedunlearn.findings import AuditFindings, Finding, Findings, Verdict, decide
from fedunlearn.methods import DEFAULT, PREFIX, find_method
from fedunlearn.methods.adapter import (
    Data,
    ModuleAdapter,
    Outcome,
    guarded,
    not_retired,
    task_for,
    torch_defaults,
)
from fedunlearn.models.classifier import Classifier
from fedunlearn.models.weights import is_finite
from fedunlearn.randomness import stream
from fedunlearn.settings import Guard


@torch_defaults()
def unlearn(
    model: nn.Module,
    *,
    forget: Data,
    retain: Data | None = None,
    unseen: Data | None = None,
    validation: Data | None = None,
    gone: Collection[int] | None = None,
    method: str = DEFAULT,
    settings: Mapping[str, object] | None = None,
    budget: float = Guard().budget,
    seed: int = 0,
) -> Outcome:
    """Remove the influence of `forget` from a copy of a classifier, and measure the result.

    `unseen` records were never trained on; ordinary records are compared with them. The cost
    in accuracy may be `budget` points, on `validation`, or else on `unseen`, or else on `retain`.
    A class is retired only if `gone` names it.
    """
    chosen, limit = find_method(method, on_records=True), parse(Guard, {"budget": budget})
    own = chosen.settings(dotted(settings or {}, PREFIX))
    adapter, task = task_for(
        model, forget=forget, retain=retain, unseen=unseen, absent_classes=gone, seed=seed
    )
    if not (task.retain or task.reference):
        raise BadInput("Give retain or unseen: the method needs other records to stay accurate.")
    checked = adapter.records("validation", validation) or task.reference or task.retain
    candidate, seconds = task.solved_by(chosen, own)
    findings = task.assessed(candidate)
    outcome = guarded(adapter, candidate, findings, checked, task.absent_classes, limit, seconds)
    return replace(outcome, reasons=outcome.reasons + not_retired(task))


@dataclass(frozen=True)
class Evidence:
    """The result of `audit`. docs/api.md describes its fields."""

    verdict: Verdict
    reasons: list[str]
    parts: list[Finding]
    """The verdict and count of each kind of record in the request."""
    findings: Findings = field(repr=False)
    comparison: AuditFindings | None = field(repr=False)
    """The tests and metrics against the retrained model, if one was given."""


@torch_defaults()
def audit(
    original: nn.Module,
    candidate: nn.Module,
    *,
    forget: Data,
    retain: Data | None = None,
    unseen: Data | None = None,
    retrained: nn.Module | None = None,
    gone: Collection[int] | None = None,
    seed: int = 0,
) -> Evidence:
    """Say whether `candidate` still shows what `forget` taught `original`. No model is changed.

    The verdict is `forgotten` only if a `retrained` model confirms every part of the request.
    """
    adapter, task = task_for(
        original, forget=forget, retain=retain, unseen=unseen, absent_classes=gone, seed=seed
    )
    if not (task.retain or task.reference):
        raise BadInput("Give retain or unseen: the audit needs other records to compare with.")
    models = {"original": adapter.model, "candidate": _alike(adapter, "candidate", candidate)}
    findings, comparison = task.assessed(models["candidate"]), None
    conclusions = findings.conclusions
    if not is_finite(models["candidate"].weights()):
        conclusions = [NOT_FINITE]
    elif retrained is not None:
        models["retrained"] = _alike(adapter, "retrained", retrained)
        comparison = against_retraining.audit(task.triage, models, findings, stream(seed, "audit"))
        conclusions = comparison.conclusions
    ruling = decide(conclusions)
    reasons = ruling.reasons + not_retired(task)
    return Evidence(ruling.verdict, reasons, ruling.parts, findings, comparison)


def _alike(adapter: ModuleAdapter, name: str, module: nn.Module) -> Classifier:
    model = ModuleAdapter.of(module, torch.zeros(1, *adapter.shape)).model
    if model.head.weight.shape != adapter.model.head.weight.shape:
        raise BadInput(f"The {name} model's last layer differs in shape from the original's.")
    return model
