"""Converts a user's own module and data to a `Task`, and the result back to a module."""

import copy
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from fedunlearn.data.records import Records
from fedunlearn.errors import BadInput, Failure, one_line
from fedunlearn.evidence import guard
from fedunlearn.evidence.metrics import classification_metrics
from fedunlearn.evidence.outputs import compute_outputs, frozen_head
from fedunlearn.findings import Finding, Findings, Verdict
from fedunlearn.methods.task import Task
from fedunlearn.models.classifier import Classifier
from fedunlearn.models.hardware import Hardware
from fedunlearn.models.weights import is_finite
from fedunlearn.request import MIN_REPORTABLE
from fedunlearn.settings import Guard

Data = tuple[Any, Any] | Dataset[Any] | Iterable[Any]
"""A pair of inputs and labels, a `Dataset` of such pairs, or batches, as from a `DataLoader`."""
LABEL_KEYS = ("label", "labels")


@contextmanager
def torch_defaults() -> Iterator[None]:
    """Work with gradients and in float32, whatever modes the caller has put torch in."""
    dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        torch.set_default_dtype(dtype)


@dataclass(frozen=True)
class ModuleAdapter:
    """A float32 copy of the user's module, and the shape of one of its inputs."""

    given: nn.Module
    model: Classifier
    shape: torch.Size

    @classmethod
    def of(cls, module: nn.Module, inputs: Tensor) -> Self:
        weights = list(module.parameters())
        if not weights:
            raise BadInput("The model has no parameters.")
        network, shape = copy.deepcopy(module).float().requires_grad_(True), inputs.shape[1:]
        if len(shape) != 3:
            network = _Reshaping(network, shape)
        example = _as_images(inputs[:1])
        model = Classifier(network, Hardware(str(weights[0].device)), example)
        if _gives_probabilities(model, Records.unrelated(example, np.zeros(1, np.int64))):
            raise BadInput("The model gives probabilities; leave its softmax or sigmoid off.")
        return cls(module, model, shape)

    @property
    def dtypes(self) -> dict[str, torch.dtype]:
        """The user's type of each of the model's tensors."""
        pairs = zip(self.model.network.state_dict(), self.given.state_dict().values(), strict=True)
        return {name: tensor.dtype for name, tensor in pairs}

    def records(self, name: str, data: Data | None) -> Records:
        inputs, labels = tensors(name, data)
        if not len(labels):
            inputs = torch.empty(0, *self.shape)
        elif inputs.shape[1:] != self.shape:
            raise BadInput(
                f"The inputs of {name} have shape {list(inputs.shape[1:])}, not {list(self.shape)}."
            )
        elif labels.min() < 0 or labels.max() >= self.model.classes:
            raise BadInput(f"The labels of {name} must be from 0 to {self.model.classes - 1}.")
        return Records.unrelated(_as_images(inputs), labels.numpy())

    def module_of(self, model: Classifier) -> nn.Module:
        """Return a copy of the user's module, in its mode and precision, with these weights.

        A tensor that was not changed keeps all its bits, also those that float32 lacks.
        """
        module = copy.deepcopy(self.given)
        inner = model.network.inner if isinstance(model.network, _Reshaping) else model.network
        given = module.state_dict()
        changed = {
            name: tensor
            for name, tensor in inner.state_dict().items()
            if not torch.equal(tensor, given[name].to(tensor.dtype))
        }
        module.load_state_dict(changed, strict=False)
        return module

    def checked_classes(self, labels: Collection[int]) -> list[int]:
        if not set(labels) < set(range(self.model.classes)):
            raise BadInput(
                f"gone must name some, but not all, of the classes 0 to {self.model.classes - 1}."
            )
        return sorted(map(int, labels))


def task_for(
    module: nn.Module,
    *,
    forget: Data,
    retain: Data | None,
    unseen: Data | None,
    absent_classes: Collection[int] | None,
    seed: int,
) -> tuple[ModuleAdapter, Task]:
    """Check the user's arguments, and make a task of them.

    A class that `retain` lacks does not count as absent, since `retain` may be a sample.
    """
    inputs, labels = tensors("forget", forget)
    if not len(labels):
        raise BadInput("The forget set is empty.")
    adapter = ModuleAdapter.of(module, inputs)
    unwanted, kept = adapter.records("forget", (inputs, labels)), adapter.records("retain", retain)
    absent_classes, others = (
        adapter.checked_classes(() if absent_classes is None else absent_classes),
        adapter.records("unseen", unseen),
    )
    # Parts of a reference set are taken from its front, and the user's may be sorted by class.
    reference = others.sample(len(others), np.random.default_rng(seed))
    kept = kept[~kept.having(absent_classes)]
    return adapter, Task(
        adapter.model, unwanted, kept, reference, absent_classes, seed, dtypes=adapter.dtypes
    )


def not_retired(task: Task) -> list[str]:
    """Point out the classes that the user may have meant to retire, but did not name."""
    many = np.flatnonzero(np.bincount(task.forget.labels) >= MIN_REPORTABLE).tolist()
    lacking = (
        sorted(set(many) - {*task.retain.classes, *task.absent_classes}) if task.retain else []
    )
    return [
        f"Class {label} is in forget and not in retain. To retire it, pass gone=[{label}]."
        for label in lacking
    ]


def tensors(name: str, data: Data | None) -> tuple[Tensor, Tensor]:
    try:
        batches = [_pair(batch) for batch in _batches(data)] or [(torch.empty(0),) * 2]
        inputs, labels = (torch.cat(parts) for parts in zip(*batches, strict=True))
    except (TypeError, ValueError, RuntimeError) as error:
        raise BadInput(f"Cannot read {name} as inputs and labels: {one_line(error)}.") from None
    if labels.numel() != len(inputs) or (labels % 1 != 0).any():
        raise BadInput(f"Each input of {name} needs one class number as its label.")
    if not inputs.isfinite().all():
        raise BadInput(f"The inputs of {name} are not all finite.")
    return inputs, labels.flatten().long()


def _gives_probabilities(model: Classifier, example: Records) -> bool:
    seen = compute_outputs(model, example)
    if model.has_single_logit:
        logit = frozen_head(model)(seen.features)[0, 1]
        return bool(np.isclose(seen.logits[0, 1], expit(logit), atol=1e-6))
    return bool(seen.logits.min() >= 0 and abs(seen.logits.sum() - 1) < 1e-6)


def _batches(data: Data | None) -> Iterator[Any]:
    if isinstance(data, tuple | list) and data and isinstance(data[0], Tensor | np.ndarray):
        yield data
    elif isinstance(data, DataLoader) and data.drop_last:
        yield from DataLoader(data.dataset, 256, sampler=data.sampler, collate_fn=data.collate_fn)
    elif isinstance(data, Dataset) or _is_samples(data):
        yield from DataLoader(data, 256)  # type: ignore[arg-type]
    elif data is not None:
        yield from data


def _is_samples(data: Any) -> bool:
    """A list, or a Hugging Face data set, whose items each have a single label."""
    if not (hasattr(data, "__getitem__") and len(data)):
        return False
    return _pair(data[0])[1].ndim == 0


def _pair(batch: Any) -> tuple[Tensor, Tensor]:
    if isinstance(batch, Mapping):
        labels = [batch[key] for key in LABEL_KEYS if key in batch]
        inputs = [v for v in batch.values() if isinstance(v, Tensor) and v.is_floating_point()]
        if len(labels) != 1 or len(inputs) != 1:
            raise ValueError('a dictionary needs a "label" and one tensor of floats')
        batch = inputs[0], labels[0]
    x, y = batch
    return torch.as_tensor(x).detach().cpu().float(), torch.as_tensor(y).detach().cpu().double()


def _as_images(inputs: Tensor) -> np.ndarray:
    """Convert inputs to channels-last images. Any other input becomes one row of pixels."""
    if inputs.ndim == 4:
        return inputs.permute(0, 2, 3, 1).numpy()
    return inputs.reshape(len(inputs), 1, inputs.shape[1:].numel(), 1).numpy()


class _Reshaping(nn.Module):
    def __init__(self, inner: nn.Module, shape: torch.Size) -> None:
        super().__init__()
        self.inner = inner
        self.shape = shape

    def forward(self, rows: Tensor) -> Any:
        return self.inner(rows.reshape(-1, *self.shape))


@dataclass(frozen=True)
class Outcome:
    """The result of `unlearn`. docs/api.md describes its fields."""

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


def guarded(
    adapter: ModuleAdapter,
    candidate: Classifier,
    findings: Findings,
    validation: Records,
    absent_classes: list[int],
    limit: Guard,
    seconds: float,
) -> Outcome:
    """Run the guard on a candidate, and return the outcome for the user."""
    before, after = (
        compute_outputs(adapter.model, validation),
        compute_outputs(candidate, validation),
    )
    ruling = guard.rule(
        findings.conclusions if is_finite(candidate.weights()) else [guard.NOT_FINITE],
        validation=after,
        baseline=before.correct,
        original_head=frozen_head(adapter.model),
        unchanged=guard.is_unchanged(candidate.weights(), adapter.model.weights()),
        classes=[str(label) for label in range(candidate.classes)],
        absent_classes=absent_classes,
        erased=absent_classes,
        budget=limit.budget,
    )
    accuracy_before, accuracy_after = (
        classification_metrics(seen.labels, seen.probabilities, absent_classes).scalars.get(
            "accuracy", np.nan
        )
        for seen in (before, after)
    )
    return Outcome(
        verdict=ruling.verdict,
        reasons=ruling.reasons,
        parts=ruling.parts,
        refusals=ruling.refusals,
        classes_gone=absent_classes,
        accuracy_before=accuracy_before,
        accuracy_after=accuracy_after,
        seconds=seconds,
        findings=findings,
        candidate=adapter.module_of(candidate),
    )
