"""The request of an experiment's scenario."""

from dataclasses import replace
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import Field, model_validator

from fedunlearn.configuration import Section
from fedunlearn.data.dataset import Dataset, canonical, class_index, client_name
from fedunlearn.data.id_list import read_ids
from fedunlearn.data.partition import assign_clients
from fedunlearn.errors import BadInput
from fedunlearn.federation.creation import MARKED
from fedunlearn.randomness import stream
from fedunlearn.request import RequestSpec
from fedunlearn.settings import Location, Settings
from fedunlearn.store.federation import Federation
from fedunlearn.store.site import unknown_ids


class RequestSettings(Section):
    """The flags of `forget`, and two more that need no file."""

    client: str = "client-0"
    records: Location | None = None
    patient: str | None = None
    label: str | None = Field(None, alias="class")
    all: bool = False
    marked: bool = False
    sample: int | None = Field(None, ge=1)

    @model_validator(mode="after")
    def _names_one_thing(self) -> Self:
        if sum(value not in (None, False) for key, value in self if key != "client") != 1:
            raise ValueError("give one of records, patient, class, all, marked and sample")
        return self

    def check(self, dataset: Dataset, settings: Settings) -> None:
        """Refuse what can be known to be wrong before the data is dealt."""
        client_name(self.client, assign_clients(dataset.part("train"), settings)[0])
        if self.label is not None:
            class_index(self.label, dataset.classes)
        if self.marked and not settings.scenario.marker:
            raise BadInput("request.marked needs a marker; set scenario.marker.share.")
        if self.patient is not None and canonical(self.patient) not in dataset.patients:
            raise BadInput(f'{settings.dataset} has no patient "{self.patient}".')
        ids, known = read_ids(Path(self.records)) if self.records else [], set(dataset.ids.tolist())
        if missing := [name for name in ids if name not in known]:
            raise BadInput(unknown_ids(settings.dataset, missing, ids))

    def asked_of(self, federation: Federation) -> RequestSpec:
        site = federation.site(client_name(self.client, federation.state.clients))
        patients = [] if self.patient is None else [self.patient]
        ask = RequestSpec(site.name, None, patients, self.label, self.all)
        if self.sample:
            rng = stream(federation.state.settings.seed, "sample")
            ids = rng.permutation(np.array(site.index.columns["ids"])[site.in_split("train")])[
                : self.sample
            ]
            (file := site.directory / "sample.txt").write_text("\n".join(ids), "utf-8")
            return replace(ask, records=file)
        if self.marked:
            return replace(ask, records=site.directory / MARKED)
        return replace(ask, records=Path(self.records)) if self.records else ask
