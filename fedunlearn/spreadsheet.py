"""Writes rows as a CSV file in which users' text stays text."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence


def spreadsheet(columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> bytes:
    cells = ([_as_text(row.get(column)) for column in columns] for row in rows)
    csv.writer(text := io.StringIO()).writerows([columns, *cells])
    return text.getvalue().encode("utf-8-sig")


def _as_text(cell: object) -> object:
    """A spreadsheet runs a cell that starts like a formula, unless a quote comes first."""
    is_formula = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{cell}" if is_formula else cell
