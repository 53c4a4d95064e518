"""The names of stored records. Nothing but an index holds a record id or a patient id."""

import json
from collections.abc import Collection
from functools import cached_property
from pathlib import Path

from fedunlearn.data.dataset import Dataset, find_names
from fedunlearn.errors import BadInput, reading
from fedunlearn.store.atomic import write_atomically

COLUMNS = ("ids", "patients", "clients", "splits")


class UnknownRecords(BadInput):
    """Its message quotes an id, so it must not reach anything that the server stores."""


def unknown_ids(holder: str, missing: list[str], ids: list[str]) -> str:
    return f'{holder} has no record "{missing[0]}"; {len(missing)} of {len(ids)} ids are unknown.'


class Index:
    def __init__(self, path: Path) -> None:
        self.path = path

    def create(self, dataset: Dataset) -> None:
        columns = {name: getattr(dataset, name).tolist() for name in COLUMNS}
        write_atomically(self.path, json.dumps(columns).encode())

    @cached_property
    def columns(self) -> dict[str, list[str]]:
        with reading(self.path):
            columns: dict[str, list[str]] = json.loads(self.path.read_bytes())
        return columns

    def find(self, column: str, names: Collection[str]) -> dict[str, list[int]]:
        """Return the rows of each name. An unknown one has none.

        Format 1 kept `1` and `1.0` apart, so a patient may be stored under both.
        """
        return find_names(names, self.columns[column], every_spelling=column == "patients")
