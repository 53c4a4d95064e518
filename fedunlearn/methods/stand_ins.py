"""For each record whose label must go: an image that the model should see in its place."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from fedunlearn.data.records import Integers, Records
from fedunlearn.evidence.grafts import Graft
from fedunlearn.evidence.observation import Observed
from fedunlearn.models.classifier import Classifier

LOOK_ALIKES = 8
MAX_TRIED = 128
ENOUGH = 0.5


@dataclass(frozen=True)
class StandIns:
    images: Records
    grafts: dict[int, Graft]
    """The traits that could be lifted from their records, by their labels."""

    def paired(
        self, batch: Records, rows: Integers, hosts: Records, rng: np.random.Generator
    ) -> tuple[Records, Records]:
        """Return these rows and their stand-ins, and after them hosts with and without a trait."""
        targets = self.images[rows]
        for label, graft in self.grafts.items():
            plain = hosts.sample(len(batch) // len(self.grafts) or 1, rng)
            batch += replace(graft.onto(plain), labels=np.full(len(plain), label))
            targets += plain
        return batch, targets


def stand_ins(
    model: Classifier, records: Observed, hosts: Observed, gone: list[int], rng: np.random.Generator
) -> StandIns:
    """That is the record without its trait, or else a look-alike among the `hosts`."""
    images, grafts = np.array(hosts.records[_look_alikes(records, hosts, gone, rng)].images), {}
    for label in sorted(set(records.records.classes) - set(gone)):
        group = records.records[records.labels == label]
        graft = Graft.between(group, hosts.records)
        grafted = model.predict(graft.onto(hosts.records.sample(MAX_TRIED, rng)))
        if np.mean(grafted == label) > ENOUGH:
            images[records.labels == label] = graft.lifted_from(group).images
            grafts[label] = graft
    return StandIns(records.records.with_images(images), grafts)


def _look_alikes(
    records: Observed, hosts: Observed, gone: list[int], rng: np.random.Generator
) -> Integers:
    """Draw among the nearest hosts that get the record's second answer, if any do."""
    logits = records.logits.copy()
    logits[np.arange(len(records)), records.labels] = logits[:, gone] = -np.inf
    distances = torch.cdist(torch.tensor(records.features), torch.tensor(hosts.features)).numpy()
    distances += distances.max() * (logits.argmax(axis=1)[:, None] != hosts.predictions)
    ranks = rng.integers(min(LOOK_ALIKES, len(hosts)), size=len(records))
    rows: Integers = distances.argsort(axis=1)[np.arange(len(records)), ranks]
    return rows
