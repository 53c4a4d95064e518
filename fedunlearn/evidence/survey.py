"""The requester's first look at a request, which the method and the verdict both start from."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np

from fedunlearn.data.records import Floats, Mask, Records
from fedunlearn.evidence.observation import Observed, frozen_head, observe
from fedunlearn.evidence.traits import find_traits
from fedunlearn.models.classifier import Classifier
from fedunlearn.request import FEW

MOST_RETAINED = 1024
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
    def reportable(self) -> Mask:
        """The records that figures about the whole request may cover.

        The large parts are reported on their own, so subtraction would give away a small rest.
        """
        rest = np.ones(len(self.forget), bool)
        for part in (self.of_class, self.of_trait, self.comparable):
            rest &= ~part | (part.sum() < FEW)
        return ~rest | bool(rest.sum() >= FEW)

    @property
    def others(self) -> Observed:
        """Images that keep their labels. If there are no others, the request's ordinary ones do."""
        others = self.retain + self.reference[~self.reference.records.having(self.leaving)]
        return others if len(others) >= FEW else others + self.forget[~self.erase][:MOST_RETAINED]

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
        observe(model, records)
        for records in (forget, retain.sample(MOST_RETAINED, rng), reference)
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
