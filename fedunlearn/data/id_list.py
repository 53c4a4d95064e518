"""Reads the lists behind `--records` and `--patients`: one name a line, or a CSV's column.

A doubtful row is refused, never skipped: it may name data that somebody asked to have forgotten.
"""

import re
from pathlib import Path

from fedunlearn.data.tables import Table, heading, parse_table, split_rows
from fedunlearn.errors import BadInput
from fedunlearn.files import read_text


def read_ids(path: Path) -> list[str]:
    """Return the record ids as text, each once, in the file's order.

    As in a manifest, a table without an `id` column has its ids in the column `image`.
    """
    return _read_names(path, "record", ["id", "image"])


def read_patients(path: Path) -> list[str]:
    """Return the patients as text, each once, in the file's order."""
    return _read_names(path, "patient", ["patient", "patient id", "patientid"])


def _read_names(path: Path, kind: str, columns: list[str]) -> list[str]:
    text = read_text(path)
    if table := parse_table(text, columns, path):
        names = _column(table, next(filter(table.has, columns)))
    else:
        lines = {number: cells[0] for number, cells in split_rows(text, "\0", path).items()}
        if headers := [number for number, line in lines.items() if heading(line) in columns]:
            raise _stray_header(path, headers[0] - 1)
        names = list(lines.values())
    if not names:
        raise BadInput(f"{path} names no {kind}.")
    return list(dict.fromkeys(names))


def _column(table: Table, column: str) -> list[str]:
    names, place = table.column(column), table.header.index(column)
    if "" in names:
        raise BadInput(f"{table.path} has no {column} in row {list(table.rows)[names.index('')]}.")
    if number := next(table.overfull_rows(), None):
        raise BadInput(f"{table.path} has more cells than columns in row {number}.")
    for number, cells in reversed(table.above.items()):
        filled = [cell for cell in cells if cell]
        cell = filled[0] if len(filled) == 1 else "".join(cells[place : place + 1])
        is_whole_row = len(filled) == len(table.titles) > 1
        if not _is_title(cell, names, is_whole_row):
            raise _stray_header(table.path, number)
    return names


def _is_title(cell: str, names: list[str], is_whole_row: bool) -> bool:
    """Tell whether a cell above the header is plainly unlike the names below it."""
    if not cell or cell.endswith(":") or cell.startswith("# "):
        return True
    is_file_name = re.search(r"\.[A-Za-z]{3,5}$", cell)
    if is_whole_row or is_file_name or not names:
        return False
    if not re.search(r"\d", cell) and all(re.search(r"\d", name) for name in names):
        return True
    return len(cell.split()) > 1 + max(len(name.split()) for name in names)


def _stray_header(path: Path, number: int) -> BadInput:
    return BadInput(
        f"{path} has a header below row {number}, which may be part of the list. "
        "Make the header the first row."
    )
