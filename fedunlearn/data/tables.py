"""Reads a table as a spreadsheet saves it. Every cell stays text."""

import csv
import re
import unicodedata
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from fedunlearn.data.dataset import canonical
from fedunlearn.errors import BadInput
from fedunlearn.files import read_text

DELIMITERS = ",;\t|"
PREAMBLE = re.compile(r'\A(#TYPE .*|"?sep=.{1,2}$)', re.MULTILINE)
"""A first line that PowerShell's Export-Csv writes, or that tells Excel the delimiter."""
Rows = dict[int, list[str]]
"""The rows that are not blank, by the number that a spreadsheet shows for them."""


@dataclass(frozen=True)
class Table:
    path: Path
    titles: list[str]
    """The header's cells, as they are written."""
    rows: Rows
    above: Rows
    """What stands above the header: a title, or records that the caller must not lose."""

    @property
    def header(self) -> list[str]:
        return list(map(heading, self.titles))

    def has(self, name: str) -> bool:
        return heading(name) in self.header

    def column(self, name: str) -> list[str]:
        """Return a cell for each row; an empty one if the row is too short."""
        if self.header.count(heading(name)) > 1:
            raise BadInput(f'{self.path} has more than one "{name}" column.')
        place = self.header.index(heading(name))
        return [cells[place] if place < len(cells) else "" for cells in self.rows.values()]

    def overfull_rows(self) -> Iterator[int]:
        """Yield the rows with a delimiter inside a cell, whose cells may be in wrong columns."""
        width = max(place for place, name in enumerate(self.titles) if name) + 1
        return (number for number, cells in self.rows.items() if any(cells[width:]))


def heading(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def read_table(path: Path, wanted: Collection[str]) -> Table | None:
    return parse_table(read_text(path), wanted, path)


def parse_table(text: str, wanted: Collection[str], path: Path) -> Table | None:
    """Find the header by the `wanted` columns, which also settles the delimiter.

    `None` if no row has any of them. A repeat of the header, as joined files have, is dropped.
    """
    names, found = set(map(heading, wanted)), []
    for delimiter in filter(lambda delimiter: delimiter in text or delimiter == ",", DELIMITERS):
        for place, (number, cells, _) in enumerate(_rows(text, delimiter, path)):
            # A lone "id" further down is no header of several columns below a title.
            if (place == 0 or len(cells) > 1) and (shared := names & set(map(heading, cells))):
                found.append((len(shared), delimiter, number))
                break
    if not found:
        return None
    _, delimiter, start = max(found, key=lambda candidate: candidate[0])
    rows = split_rows(text, delimiter, path)
    below = {number: cells for number, cells in rows.items() if number > start}
    return Table(
        path,
        rows[start],
        rows={number: cells for number, cells in below.items() if cells != rows[start]},
        above={number: cells for number, cells in rows.items() if number < start},
    )


def split_rows(text: str, delimiter: str, path: Path) -> Rows:
    """Split text into rows, and refuse a quote that would swallow the rows after it."""
    rows = {}
    for number, cells, lines in _rows(text, delimiter, path):
        if '"' in lines[0] and _has_stray_quote(lines, len(cells), delimiter):
            raise BadInput(f"{path} has a quote in row {number} that is not closed in that row.")
        rows[number] = cells
    return rows


def _rows(text: str, delimiter: str, path: Path) -> Iterator[tuple[int, list[str], list[str]]]:
    """Yield each row that is not blank: its number, its cells, and the lines that it spans."""
    text = PREAMBLE.sub("", text)
    # With one more line, a quote that is left open in the last row spans two lines as well.
    lines = [line.lstrip("\ufeff") + "\n" for line in [*text.split("\n"), ""]]
    reader, start = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 0
    try:
        for number, row in enumerate(reader, start=1):
            if any(cells := [canonical(cell) for cell in row]):
                yield number, cells, lines[start : reader.line_num]
            start = reader.line_num
    except csv.Error as error:
        raise BadInput(
            f"Cannot read {path} from line {start + 1}: {error}. Is a quote not closed?"
        ) from None


def _has_stray_quote(lines: list[str], width: int, delimiter: str) -> bool:
    if len(lines) == 1:
        return False
    trimmed = [f"{line.rstrip()}\n" for line in lines]
    try:
        next(csv.reader(trimmed, delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        return True
    # Two stray quotes are well-formed CSV, but then each line is a whole row by itself.
    return all(line.count(delimiter) == width - 1 for line in lines if line.strip())
