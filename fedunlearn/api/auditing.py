"""`fedunlearn.audit`."""

from collections.abc import Collection
from dataclasses import dataclass, field

import torch
from torch import nn

from fedunlearn.api.plain import Data, Plain, not_retired, task_for, torch_defaults
from fedunlearn.errors import BadInput
from fedunlearn.evidence import audit as against_retraining
from fedunlearn.evidence.findings import AuditFindings, Finding, Findings, Verdict, by_part, overall
from fedunlearn.guard import NOT_FINITE
from fedunlearn.models.classifier import Classifier
from fedunlearn.randomness import stream
from fedunlearn.weights import is_finite


@dataclass(frozen=True)
class Evidence:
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
    plain, task = task_for(
        original, forget=forget, retain=retain, unseen=unseen, gone=gone, seed=seed
    )
    if not (task.retain or task.reference):
        raise BadInput("Give retain or unseen: the records have to be held against others.")
    models = {"original": plain.model, "candidate": _alike(plain, "candidate", candidate)}
    findings, comparison = task.assessed(models["candidate"]), None
    conclusions = findings.conclusions
    if not is_finite(models["candidate"].weights()):
        conclusions = [NOT_FINITE]
    elif retrained is not None:
        models["retrained"] = _alike(plain, "retrained", retrained)
        comparison = against_retraining.audit(task.survey, models, findings, stream(seed, "audit"))
        conclusions = comparison.conclusions
    reasons = [conclusion.reason for conclusion in conclusions] + not_retired(task)
    return Evidence(overall(conclusions), reasons, by_part(conclusions), findings, comparison)


def _alike(plain: Plain, name: str, module: nn.Module) -> Classifier:
    model = Plain.of(module, torch.zeros(1, *plain.shape)).model
    if model.head.weight.shape != plain.model.head.weight.shape:
        raise BadInput(f"The {name} model's last layer differs in shape from the original's.")
    return model
