"""Lists the records of a CSV manifest."""

from collections.abc import Callable
from functools import cache
from pathlib import Path

from fedunlearn.data.dataset import canonical
from fedunlearn.data.listing import Entry, Listing
from fedunlearn.data.tables import Table, heading, read_table
from fedunlearn.errors import BadInput
from fedunlearn.settings import Columns, Source


def list_manifest(path: Path, source: Source) -> Listing:
    """Without an id column, a record's id is its image cell."""
    table = _table(path, source.columns)
    names = {part: _name_in(table, part, name) for part, name in dict(source.columns).items()}
    cells = {part: table.column(name) if table.has(name) else None for part, name in names.items()}
    unused = [name for name in table.header if name and name not in map(heading, names.values())]
    notes = [f"Columns not used: {', '.join(unused)}. The settings columns.* can name them."]
    folder, find = Path(source.images.folder or path.parent), file_finder()
    entries = []
    problems = [f"{path}, row {n}: it has more cells than columns." for n in table.overfull_rows()]
    for place, number in enumerate(table.rows):
        row = {part: column[place] for part, column in cells.items() if column}
        where, image = f"{path}, row {number}", row.pop("image")
        if not image:
            problems.append(f"{where}: the image is empty.")
        suffix = (
            "" if image.lower().endswith(source.images.suffix.lower()) else source.images.suffix
        )
        file = find(folder, image + suffix) if image else None
        entries.append(Entry(where, file, **{"id": image or where} | row))
    if len(entries) > 1 and not any(entry.path and entry.path.is_file() for entry in entries):
        raise BadInput(
            f"None of the images of {path} exists. Set images.folder and images.suffix.",
            [f"Row {next(iter(table.rows))} would be {entries[0].path}."],
        )
    return Listing(path, entries, problems, notes if unused else [])


def file_finder() -> Callable[[Path, str], Path]:
    """Return a function that finds a file as Windows or macOS would, where the table was made."""

    @cache
    def contents(folder: Path) -> dict[str, list[Path]]:
        found: dict[str, list[Path]] = {}
        for child in folder.iterdir() if folder.is_dir() else []:
            found.setdefault(canonical(child.name).casefold(), []).append(child)
        return found

    def find(folder: Path, name: str) -> Path:
        relative = Path(name.replace("\\", "/"))
        if (folder / relative).exists():
            return folder / relative
        for part in relative.parts:
            matches = contents(folder).get(part.casefold(), [])
            folder = matches[0] if len(matches) == 1 else folder / part
        return folder

    return find


def _name_in(table: Table, part: str, name: str) -> str:
    """Overlooking a `patient_id` column would split patients without a word."""
    spellings = [name, f"{name} id", f"{name}id"] if part in ("patient", "client") else [name]
    return next(filter(table.has, spellings), name)


def _table(path: Path, columns: Columns) -> Table:
    names, usual = dict(columns), dict(Columns())
    needed = {p: n for p, n in names.items() if p in ("image", "label") or n != usual[p]}
    table = read_table(path, needed.values())
    if missing := [part for part, name in needed.items() if not (table and table.has(name))]:
        lacks = " and no ".join(f'column "{needed[part]}"' for part in missing)
        keys = " and ".join(f"columns.{part}=NAME" for part in missing)
        raise BadInput(f"{path} has no {lacks} in its header row; name yours with --set {keys}.")
    assert table is not None
    return table
