"""Sorts a request's records into its parts: class, trigger, ordinary and unmatched.

The method and the verdict both start from this.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedunlearn.data.records import Mask, Records
from fedunlearn.evidence.outputs import Outputs, compute_outputs
from fedunlearn.evidence.statistics import is_visible, membership_auc
from fedunlearn.evidence.triggers import Trigger, find_triggers
from fedunlearn.evidence.tuning import TUNING
from fedunlearn.findings import Part
from fedunlearn.models.classifier import Classifier
from fedunlearn.request import MIN_REPORTABLE, reportable


@dataclass(frozen=True)
class Triage:
    """The original model's outputs on the requester's sets, and each forget record's part."""

    forget: Outputs
    retain: Outputs
    reference: Outputs
    original: Classifier
    reference_anchors: int
    """How many reference records serve as anchors, because retained ones are few."""
    absent_classes: list[int]
    """Classes that no client trains on any more. A retrained model would never give them."""
    of_class: Mask
    of_trigger: Mask
    triggers: list[Trigger]
    suspected: Mask
    """Forget records that stand apart from their class, and in which no trigger was isolated."""
    comparable: Mask
    """Ordinary forget records that can be compared with unseen ones."""

    @property
    def erase(self) -> Mask:
        """The forget records whose label the model must stop giving."""
        return self.of_class | self.of_trigger

    @property
    def removed_classes(self) -> list[int]:
        """The classes that this request removes."""
        return self.forget.records[self.of_class].classes

    @property
    def parts(self) -> dict[Part, Mask]:
        """The records of each part that the request has. Each record is in exactly one."""
        kinds: dict[Part, Mask] = {
            "class": self.of_class,
            "trigger": self.of_trigger,
            "ordinary": self.comparable,
            "unmatched": ~self.erase & ~self.comparable,
        }
        return {part: rows for part, rows in kinds.items() if rows.any()}

    @property
    def counts(self) -> dict[Part, int | None]:
        """Each part's size, as far as it may leave the site.

        The server knows the total. So if one part is under ten, the largest is withheld too.
        """
        counts = {part: reportable(int(rows.sum())) for part, rows in self.parts.items()}
        if None in counts.values():
            counts[max(counts, key=lambda part: counts[part] or 0)] = None
        return counts

    @cached_property
    def has_visible_lead(self) -> bool:
        """Whether the ordinary records measurably stand out from unseen ones by their low loss."""
        own, unseen = self.forget[self.comparable], self.unseen
        auc = membership_auc(own.records, own.margins, unseen.records, unseen.margins)
        return auc is not None and is_visible(auc)

    @property
    def reportable(self) -> Mask:
        """The records that figures about the whole request may cover.

        The large parts are reported on their own, so subtraction would give away a small rest.
        """
        rest = np.ones(len(self.forget), bool)
        for rows in self.parts.values():
            rest &= ~rows | (rows.sum() < MIN_REPORTABLE)
        return ~rest | bool(rest.sum() >= MIN_REPORTABLE)

    @cached_property
    def others(self) -> Outputs:
        """Images that keep their labels. If there are no others, the request's ordinary ones do."""
        others = self._anchors + self._not_removed(self.unseen)
        return (
            others
            if len(others) >= MIN_REPORTABLE
            else others + self.forget[~self.erase][: TUNING.pool]
        )

    @property
    def held_out(self) -> Mask:
        """Which of the `others` are kept for the judge of a trigger. No step is taken on them."""
        return np.equal(np.arange(len(self.others)) % TUNING.folds, 0 if self.triggers else -1)

    @property
    def remaining(self) -> Records:
        """Images of the classes that the federation still trains on."""
        records = self.others.records
        return records[~records.having(self.absent_classes)]

    @property
    def anchors(self) -> Outputs:
        """Images whose outputs a method may keep fixed while it works on ordinary records."""
        return self._anchors[~self.held_out[: len(self._anchors)]]

    @cached_property
    def _anchors(self) -> Outputs:
        """The first of the `others`: the anchors, and those beside them that are held out."""
        return self.retain + self._not_removed(self.reference[: self.reference_anchors])

    def _not_removed(self, seen: Outputs) -> Outputs:
        return seen[~seen.records.having(self.removed_classes)]

    @property
    def unseen(self) -> Outputs:
        """The reference records to compare ordinary ones with. Anchors would bias that."""
        return self.reference[self.reference_anchors :]


def find_absent_classes(
    removed: Iterable[int], *, taught: Iterable[int], retired: Iterable[int] = ()
) -> list[int]:
    """Return the classes that nobody trains on any more.

    Those are the `retired` ones, and any class of the `removed` records that is not still `taught`.
    """
    return sorted({*retired, *(set(removed) - set(taught))})


def count_reference_anchors(retain: Records, reference: Records) -> int:
    return 0 if len(retain) >= TUNING.sample else len(reference) // 2


def triage_request(
    model: Classifier,
    *,
    forget: Records,
    retain: Records,
    reference: Records,
    absent_classes: Collection[int],
    rng: np.random.Generator,
) -> Triage:
    asked, kept, shared = (
        compute_outputs(model, records)
        for records in (forget, retain.sample(TUNING.pool, rng), reference)
    )
    of_class = forget.having(absent_classes)
    found = find_triggers(model, asked[~of_class], kept, shared, rng)
    of_trigger, suspected = np.zeros((2, len(forget)), bool)
    of_trigger[~of_class], suspected[~of_class] = found.carriers, found.apart
    reference_anchors = count_reference_anchors(retain, reference)
    has_like = forget.having(set(reference.labels[reference_anchors:]))
    return Triage(
        forget=asked,
        retain=kept,
        reference=shared,
        original=model,
        reference_anchors=reference_anchors,
        absent_classes=sorted(absent_classes),
        of_class=of_class,
        of_trigger=of_trigger,
        triggers=found.triggers,
        suspected=suspected,
        comparable=has_like & ~(of_class | of_trigger | suspected),
    )
