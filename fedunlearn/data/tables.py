"""Reads a table as a spreadsheet saves it. Every cell stays text."""

import csv
import io
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from fedunlearn.data.dataset import canonical
from fedunlearn.errors import BadInput

DELIMITERS = ",;\t|"
Rows = dict[int, list[str]]
"""The rows that are not blank, by the number that a spreadsheet shows for them."""


@dataclass(frozen=True)
class Table:
    path: Path
    header: list[str]
    rows: Rows

    def has(self, name: str) -> bool:
        return heading(name) in self.header

    def column(self, name: str) -> list[str]:
        """Return a cell for each row; an empty one if the row is too short."""
        if self.header.count(heading(name)) > 1:
            raise BadInput(f'{self.path} has more than one "{name}" column.')
        place = self.header.index(heading(name))
        return [cells[place] if place < len(cells) else "" for cells in self.rows.values()]

    def overfull_rows(self) -> Iterator[int]:
        """Such a row has a delimiter inside a cell, so its cells may be in the wrong columns."""
        width = max(place for place, name in enumerate(self.header) if name) + 1
        return (number for number, cells in self.rows.items() if any(cells[width:]))


def heading(name: str) -> str:
    return " ".join(name.casefold().replace("_", " ").split())


def read_table(path: Path, wanted: Collection[str]) -> Table | None:
    """Find the header by the `wanted` columns. That also settles the delimiter, and drops a title.

    `None` if no row has any of them.
    """
    text, names = read_text(path), set(map(heading, wanted))
    tables = []
    for delimiter in filter(lambda delimiter: delimiter in text or delimiter == ",", DELIMITERS):
        rows = split_rows(text, delimiter, path)
        for place, (number, cells) in enumerate(rows.items()):
            header = list(map(heading, cells))
            # Above a lone "id" there may be ids, which must not be taken for a title.
            if names & set(header) and (place == 0 or len(cells) > 1):
                tables.append(Table(path, header, {n: r for n, r in rows.items() if n > number}))
                break
    return max(tables, key=lambda table: len(names & set(table.header)), default=None)


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise BadInput(f'{path} is not UTF-8 text; save it as "CSV UTF-8".') from None


def split_rows(text: str, delimiter: str, path: Path) -> Rows:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [[canonical(cell) for cell in cells] for cells in reader]
    except csv.Error as error:
        raise BadInput(f"Cannot read {path}, line {reader.line_num}: {error}.") from None
    return {number: cells for number, cells in enumerate(rows, start=1) if any(cells)}
