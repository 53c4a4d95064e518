"""The request of an experiment's scenario."""

from dataclasses import replace
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import Field, model_validator

from fedunlearn import intake
from fedunlearn.configuration import Section
from fedunlearn.data.dataset import client_name
from fedunlearn.randomness import stream
from fedunlearn.settings import Location
from fedunlearn.simulation.founding import MARKED
from fedunlearn.store.federation import Federation


class Wish(Section):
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

    def asked_of(self, federation: Federation) -> intake.Ask:
        site = federation.site(client_name(self.client, federation.state.clients))
        ask = intake.Ask(site.name, None, self.patient, self.label, self.all)
        if self.sample:
            rng = stream(federation.state.settings.seed, "sample")
            ids = rng.permutation(np.array(site.index.columns["ids"]))[: self.sample]
            (file := site.directory / "sample.txt").write_text("\n".join(ids), "utf-8")
            return replace(ask, records=file)
        if self.marked:
            return replace(ask, records=site.directory / MARKED)
        return replace(ask, records=Path(self.records)) if self.records else ask
