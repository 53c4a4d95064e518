"""Reads the file behind `--records`: one id a line, or a CSV with an `id` column."""

from pathlib import Path

from fedunlearn.data.tables import Table, read_table, read_text, split_rows
from fedunlearn.errors import BadInput


def read_ids(path: Path) -> list[str]:
    """Return the ids as text, each once, in the file's order."""
    if table := read_table(path, ["id"]):
        ids = _id_column(table)
    else:
        ids = [cells[0] for cells in split_rows(read_text(path), "\0", path).values()]
    if not ids:
        raise BadInput(f"{path} names no record.")
    return list(dict.fromkeys(ids))


def _id_column(table: Table) -> list[str]:
    ids = table.column("id")
    # Skipping a doubtful row would leave out a record that somebody asked to have forgotten.
    if "" in ids:
        raise BadInput(f"{table.path} has no id in row {list(table.rows)[ids.index('')]}.")
    if number := next(table.overfull_rows(), None):
        raise BadInput(f"{table.path} has more cells than columns in row {number}.")
    return ids


def read_patients(path: Path) -> list[str]:
    return read_ids(path)
