"""`fedunlearn.unlearn`."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from torch import nn

from fedunlearn import guard
from fedunlearn.api.plain import Data, Plain, not_retired, task_for, torch_defaults
from fedunlearn.configuration import dotted, parse
from fedunlearn.data.records import Records
from fedunlearn.errors import BadInput, Failure
from fedunlearn.evidence.findings import Finding, Findings, Verdict
from fedunlearn.evidence.observation import frozen_head, observe
from fedunlearn.methods import DEFAULT, PREFIX, find_method
from fedunlearn.models.classifier import Classifier
from fedunlearn.settings import Guard
from fedunlearn.weights import is_finite


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    reasons: list[str]
    parts: list[Finding]
    """The verdict and count of each kind of record in the request."""
    refusals: list[str]
    """Why the candidate must not be used. Empty if it is accepted."""
    classes_gone: list[int]
    accuracy_before: float
    accuracy_after: float
    seconds: float
    findings: Findings = field(repr=False)
    candidate: nn.Module = field(repr=False)
    """What the method made, accepted or not."""

    @property
    def accepted(self) -> bool:
        return not self.refusals

    @property
    def model(self) -> nn.Module:
        """The unlearned model. Raises `Failure` if it was refused, so none is used by mistake."""
        if self.refusals:
            raise Failure(f"The candidate was refused. {' '.join(self.refusals)}")
        return self.candidate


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

    `unseen` records were never trained on; they are the yardstick for ordinary records. The cost
    in accuracy may be `budget` points, on `validation`, or else on `unseen`, or else on `retain`.
    A class is retired only if `gone` names it.
    """
    chosen, limit = find_method(method, on_records=True), parse(Guard, {"budget": budget})
    own = chosen.settings(dotted(settings or {}, PREFIX))
    plain, task = task_for(model, forget=forget, retain=retain, unseen=unseen, gone=gone, seed=seed)
    if not (task.retain or task.reference):
        raise BadInput("Give retain or unseen: other records have to hold the model steady.")
    checked = plain.records("validation", validation) or task.reference or task.retain
    candidate, seconds = task.solved_by(chosen, own)
    findings = task.assessed(candidate)
    outcome = guarded(plain, candidate, findings, checked, task.gone, limit, seconds)
    return replace(outcome, reasons=outcome.reasons + not_retired(task))


def guarded(
    plain: Plain,
    candidate: Classifier,
    findings: Findings,
    validation: Records,
    gone: list[int],
    limit: Guard,
    seconds: float,
) -> Outcome:
    before, after = observe(plain.model, validation), observe(candidate, validation)
    ruling = guard.rule(
        findings.conclusions if is_finite(candidate.weights()) else [guard.NOT_FINITE],
        validation=after,
        baseline=before.correct,
        original_head=frozen_head(plain.model),
        unchanged=guard.is_unchanged(candidate.weights(), plain.model.weights()),
        classes=[str(label) for label in range(candidate.classes)],
        gone=gone,
        erased=gone,
        budget=limit.budget,
    )
    remaining = ~validation.having(gone)
    accuracy_before, accuracy_after = (
        float(seen.correct[remaining].mean()) if remaining.any() else np.nan
        for seen in (before, after)
    )
    return Outcome(
        verdict=ruling.verdict,
        reasons=ruling.reasons,
        parts=ruling.parts,
        refusals=ruling.refusals,
        classes_gone=gone,
        accuracy_before=accuracy_before,
        accuracy_after=accuracy_after,
        seconds=seconds,
        findings=findings,
        candidate=plain.module_of(candidate),
    )
