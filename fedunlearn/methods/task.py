"""Defines a method's input, wherever it runs: at a requester, on pooled data, or from the API."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fedunlearn.configuration import Section
from fedunlearn.data.records import Records
from fedunlearn.errors import Failure
from fedunlearn.evidence.assessment import assess
from fedunlearn.evidence.triage import Triage, count_reference_anchors, triage_request
from fedunlearn.findings import Findings
from fedunlearn.methods import Method
from fedunlearn.models.augmentation import training_inputs
from fedunlearn.models.classifier import Classifier
from fedunlearn.models.hardware import seeded
from fedunlearn.models.training import batches
from fedunlearn.randomness import stream
from fedunlearn.settings import TrainingHistory


@dataclass(frozen=True)
class Task:
    original: Classifier
    """The model before the request. It must not be changed."""
    forget: Records
    retain: Records
    reference: Records
    """Records that were never trained on. There may be none."""
    absent_classes: list[int]
    """Classes that nobody trains on any more."""
    seed: int
    history: TrainingHistory | None = None
    augment: bool = False
    dtypes: Mapping[str, torch.dtype] = field(default_factory=dict)
    """How the caller keeps the model's tensors. A candidate is measured as it will be kept."""

    @cached_property
    def triage(self) -> Triage:
        """The request's records, sorted into parts with the original model."""
        return triage_request(
            self.original,
            forget=self.forget,
            retain=self.retain,
            reference=self.reference,
            absent_classes=self.absent_classes,
            rng=stream(self.seed, "survey"),
        )

    @cached_property
    def anchors(self) -> Records:
        """The retained records; where those are few, with half of the reference set."""
        reference_anchors = self.reference[: count_reference_anchors(self.retain, self.reference)]
        anchors = self.retain + reference_anchors[~reference_anchors.having(self.absent_classes)]
        if len(anchors) < 2:
            raise ValueError("this method needs retained records, or a reference set")
        return anchors

    @property
    def unseen(self) -> Records:
        """The reference records that are no anchors."""
        return self.reference[count_reference_anchors(self.retain, self.reference) :]

    def inputs(self, records: Records, rng: np.random.Generator) -> Tensor:
        """Make a batch to train on, augmented if the model's training was."""
        return training_inputs(self.original, records.images, rng, augment=self.augment)

    def batches(
        self, records: Records, size: int, rng: np.random.Generator
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield one shuffled epoch of inputs and labels."""
        for rows in batches(len(records), size, rng):
            yield self.inputs(records[rows], rng), self.original.tensor(records.labels[rows])

    def solved_by(self, method: Method, settings: Section) -> tuple[Classifier, float]:
        """Return the candidate that a method makes of the original model, and its seconds."""
        started = time.perf_counter()
        model, rng = self.original.copy(), stream(self.seed, "unlearning")
        if len(self.forget):
            with seeded(stream(self.seed, "dropout")):
                try:
                    method.module.unlearn(model, self, settings, rng)
                except ValueError as error:
                    raise Failure(f"{method.name} cannot serve this request: {error}.") from error
        model.round_to(self.dtypes).network.eval().zero_grad()
        model.hardware.wait()
        return model, time.perf_counter() - started

    def assessed(self, candidate: Classifier) -> Findings:
        return assess(self.triage, candidate, stream(self.seed, "assessment"))
