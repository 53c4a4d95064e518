"""The records of a simulation that went to the server's splits. A request can name these too."""

from collections.abc import Collection

import numpy as np

from fedunlearn.data.cache import erase_records
from fedunlearn.store.federation import Federation
from fedunlearn.store.index import Index

INDEX = "clients/held-out.json"
"""Among the clients' files, because it holds ids. No client's folder has a dot in its name."""


class HeldOut:
    """Its index lists the splits one after the other, each in the order of its stored rows."""

    def __init__(self, federation: Federation) -> None:
        self.index = Index(federation.directory / INDEX)
        self._data = federation.directory / "data"

    def rows_with(self, column: str, names: Collection[str], *, client: str) -> list[int]:
        """Any client may name a record that the data gives to none."""
        owners = self.index.columns["clients"]
        return [row for row in self.index.rows_with(column, names) if owners[row] in ("", client)]

    def erase(self, rows: list[int]) -> None:
        if not rows:
            return
        splits = np.array(self.index.columns["splits"])
        for split in set(splits[rows]):
            places = np.flatnonzero(splits == split)
            erase_records(self._data / split, np.flatnonzero(np.isin(places, rows)))
