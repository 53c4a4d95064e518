"""Reads the file behind `--records`: one id a line, or a CSV with an `id` column."""

import csv
import io
from pathlib import Path

from fedunlearn.errors import BadInput

DELIMITERS = ",;\t|"


def read_ids(path: Path) -> list[str]:
    """Return the ids as text, each once, in the file's order."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        ids = _id_column(text, path)
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise BadInput(f"{path} is not UTF-8 text; save it as UTF-8.") from None
    except csv.Error as error:
        raise BadInput(f"Cannot read {path} as a list of ids: {error}.") from None
    if ids is None:
        ids = [cells[0] for cells in _rows(text, delimiter="\0")]
    if not ids:
        raise BadInput(f"{path} names no record.")
    return list(dict.fromkeys(ids))


def _id_column(text: str, path: Path) -> list[str] | None:
    tables = (_from_header(_rows(text, delimiter)) for delimiter in DELIMITERS)
    table = next(filter(None, tables), None)
    if table is None:
        return None
    header, *rows = table
    columns = [index for index, name in enumerate(header) if name.lower() == "id"]
    if len(columns) > 1:
        raise BadInput(f'{path} has more than one "id" column.')
    for number, cells in enumerate(rows, start=1):
        # Skipping such a row would leave out a record that somebody asked to have forgotten.
        if len(cells) <= columns[0] or not cells[columns[0]]:
            raise BadInput(f"{path} has no id in the row for record {number}.")
        if any(cells[len(header) :]):
            raise BadInput(f"{path} has more cells than columns in the row for record {number}.")
    return [cells[columns[0]] for cells in rows]


def _from_header(rows: list[list[str]]) -> list[list[str]]:
    """Drop any title above the header. Above a lone `id` there may be ids, so none is dropped."""
    for place, cells in enumerate(rows):
        if "id" in map(str.lower, cells) and (place == 0 or len(cells) > 1):
            return rows[place:]
    return []


def _rows(text: str, delimiter: str) -> list[list[str]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows = ([cell.strip() for cell in cells] for cells in reader)
    return [cells for cells in rows if any(cells)]
