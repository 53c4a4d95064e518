"""The requester's first look at a request, which the method and the verdict both start from."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedunlearn.data.records import Floats, Mask, Records
from fedunlearn.evidence.membership import is_visible, membership_auc
from fedunlearn.evidence.observation import Observed, frozen_head, observe
from fedunlearn.evidence.traits import find_traits
from fedunlearn.findings import Part
from fedunlearn.models.classifier import Classifier
from fedunlearn.request import MIN_REPORTABLE, reportable

MAX_RETAINED = 1024
ENOUGH_ANCHORS = 256


@dataclass(frozen=True)
class Survey:
    """A request's records, and those around them, as the original model sees them."""

    forget: Observed
    retain: Observed
    reference: Observed
    original_head: Callable[[Floats], Floats]
    lent: int
    """How many reference records make up for a lack of retained ones."""
    gone: list[int]
    """Classes that no client trains on any more. A retrained model would never give them."""
    of_class: Mask
    of_trait: Mask
    comparable: Mask
    """Ordinary forget records that can be held against unseen ones."""

    @property
    def erase(self) -> Mask:
        """The forget records whose label the model must stop giving."""
        return self.of_class | self.of_trait

    @property
    def leaving(self) -> list[int]:
        """The classes that go with this request."""
        return self.forget.records[self.of_class].classes

    @property
    def parts(self) -> dict[Part, Mask]:
        """The kinds of record that the request has. Each record is in exactly one."""
        kinds: dict[Part, Mask] = {
            "class": self.of_class,
            "trigger": self.of_trait,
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

    @property
    def others(self) -> Observed:
        """Images that keep their labels. If there are no others, the request's ordinary ones do."""
        others = self.retain + self.reference[~self.reference.records.having(self.leaving)]
        return (
            others
            if len(others) >= MIN_REPORTABLE
            else others + self.forget[~self.erase][:MAX_RETAINED]
        )

    @property
    def remaining(self) -> Records:
        """Images such as the federation goes on training with."""
        records = self.others.records
        return records[~records.having(self.gone)]

    @property
    def anchors(self) -> Observed:
        """What a method may hold the model steady on while it works on ordinary records."""
        lent = self.reference[: self.lent]
        return self.retain + lent[~lent.records.having(self.leaving)]

    @property
    def unseen(self) -> Observed:
        """The yardstick for ordinary records. An anchor would be no fair one: it is held still."""
        return self.reference[self.lent :]


def lent_for(retain: Records, reference: Records) -> int:
    return 0 if len(retain) >= ENOUGH_ANCHORS else len(reference) // 2


def take_survey(
    model: Classifier,
    *,
    forget: Records,
    retain: Records,
    reference: Records,
    gone: Collection[int],
    rng: np.random.Generator,
) -> Survey:
    asked, kept, shared = (
        observe(model, records) for records in (forget, retain.sample(MAX_RETAINED, rng), reference)
    )
    of_class = forget.having(gone)
    traits = find_traits(model, asked[~of_class], kept + shared, rng)
    of_trait, comparable = np.zeros((2, len(forget)), bool)
    of_trait[~of_class] = traits.learned
    comparable[~of_class] = ~traits.distinct
    lent = lent_for(retain, reference)
    comparable &= forget.having(set(reference.labels[lent:]))
    return Survey(
        asked,
        kept,
        shared,
        frozen_head(model),
        lent,
        sorted(gone),
        of_class,
        of_trait,
        comparable,
    )
