"""Lists the records of a CSV manifest, and finds their images."""

import filecmp
import os
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path, PurePosixPath, PureWindowsPath

from fedunlearn.data.dataset import BLANKS, canonical, name_key
from fedunlearn.data.folders import MASK_FOLDER, files_below
from fedunlearn.data.images import SUFFIXES
from fedunlearn.data.listing import ListedImage, Listing
from fedunlearn.data.tables import DELIMITERS, Table, heading, parse_table, split_rows
from fedunlearn.errors import BadInput
from fedunlearn.files import read_text
from fedunlearn.formatting import counted
from fedunlearn.settings import Columns, Source

PATIENT_BLANKS = BLANKS | {"none", "-"}
"""Either may name a class, but no patient."""
FLAGS = {"1": 1, "true": 1, "0": 0, "false": 0, "-1": -1, "": 0}
ONE_CLASS_EACH = "each image needs exactly one class"
MANIFEST_SUFFIXES = (".csv", ".tsv", ".txt")
PARTS = tuple(Columns.model_fields)
NO_LABEL = "unlabelled"


def list_manifest(path: Path, source: Source, parts: Collection[str] = PARTS) -> Listing:
    """List these parts of a manifest's rows. Without an id column, an id is the image cell."""
    columns = {part: name for part, name in source.columns if part in parts}
    table = _table(path, columns)
    names = {part: _name_in(table, part, name) for part, name in columns.items()}
    cells = {part: table.column(name) for part, name in names.items() if table.has(name)}
    used = set(map(heading, names.values()))
    unused = [title for title in table.titles if title and heading(title) not in used]
    notes = []
    if "label" not in parts:
        cells["label"], unused = [NO_LABEL] * len(table.rows), []
    elif "label" not in cells:
        cells["label"], hot = _labels_from_one_hot(table, unused)
        unused = [title for title in unused if title not in hot]
        notes.append(f"The labels are read from the one-hot columns {', '.join(hot)}.")
    if unused:
        notes.append(
            f"Columns not used: {', '.join(unused)}. The settings columns.* can name them."
        )
    cells["label"] = list(map(_without_vector, cells["label"]))

    finder = ImageFinder(Path(source.images.folder or path.parent), source.images.suffix)
    problems = [
        *_problems_of_layout(table, cells["label"]),
        *_multi_label_cells(table, cells["label"]),
    ]
    entries = []
    for place, number in enumerate(table.rows):
        row = {part: column[place] for part, column in cells.items()}
        blanks = {part: cell for part, cell in row.items() if cell and _is_blank(part, cell)}
        row |= dict.fromkeys(blanks, "")
        where, image, file = f"{path}, row {number}", row.pop("image"), None
        if not image:
            problems.append(f"{where}: the image is empty.")
        elif len(files := finder.find(image)) > 1:
            problems.append(f"{where}: the image may be {files[0]} or {files[1]}; name its folder.")
        else:
            file = files[0]
        entries.append(ListedImage(where, file, **{"id": image or where} | row, blanks=blanks))
    _check_any_exists(table, entries, cells["image"])
    if finder.searched:
        notes.append(f"Found {counted(finder.searched)} by name below {finder.folder}.")
    return Listing(path, entries, problems, notes)


class ImageFinder:
    """Finds the file that a cell names, though the table was made on another machine."""

    def __init__(self, folder: Path, suffix: str = "") -> None:
        self.folder, self.suffix = folder, suffix
        self.searched = 0
        """How many images were found, but not at the path in their cell."""
        self._contents: dict[Path, dict[str, list[Path]]] = {}

    def find(self, cell: str) -> list[Path]:
        """Return the cell's file, or where it should be; two different ones if it is ambiguous."""
        suffix = "" if cell.lower().endswith(self.suffix.lower()) else self.suffix
        named = PurePosixPath((cell + suffix).replace("\\", "/"))
        if os.path.exists(self.folder / named):  # noqa: PTH110 (a name may be too long for Path)
            return [self.folder / named]
        if os.path.exists(expected := self._in_any_case(named)):  # noqa: PTH110
            return [expected]
        if not (files := self._by_name(named, _is_absolute(cell))):
            return [expected]
        self.searched += 1
        others = (f for f in islice(files, 1, None) if not filecmp.cmp(files[0], f, shallow=False))
        return [files[0], *islice(others, 1)]

    def _in_any_case(self, named: PurePosixPath) -> Path:
        path = self.folder
        for part in named.parts:
            if path not in self._contents:
                self._contents[path] = {}
                with suppress(OSError):
                    for child in path.iterdir():
                        self._contents[path].setdefault(_folded(child.name), []).append(child)
            matches = self._contents[path].get(part.casefold(), [])
            path = matches[0] if len(matches) == 1 else path / part
        return path

    def _by_name(self, named: PurePosixPath, is_absolute: bool) -> list[Path]:
        """Return the files whose paths end most like the cell's."""
        has_suffix = named.suffix.lower() in SUFFIXES
        name = _stem_key(named) + named.suffix.lower() if has_suffix else _folded(named.name)
        ending = (*map(_folded, named.parent.parts), name_key(name))
        for start in range(len(ending)):
            files = self._endings.get(ending[start:], [])
            if start and not is_absolute:  # `a/1.png` is never `b/1.png`
                depth = len(self.folder.parts) + len(ending) - start
                files = [file for file in files[:2] if len(file.parts) == depth]
            if files:
                return files
        return []

    @cached_property
    def _endings(self) -> dict[tuple[str, ...], list[Path]]:
        """The files below the folder, outermost first, under each ending of their paths."""
        endings: dict[tuple[str, ...], list[Path]] = {}
        files: list[Path] = []
        with suppress(OSError):
            files += files_below(self.folder)
        for file in sorted(files, key=lambda file: len(file.parts)):
            stem, suffix = _stem_key(file), file.suffix.lower()
            names = (stem, stem + suffix) if suffix in SUFFIXES else [_folded(file.name)]
            folders = [_folded(part) for part in file.parts[len(self.folder.parts) : -1]]
            for start in range(len(folders) + 1):
                for name in names:
                    endings.setdefault((*folders[start:], name), []).append(file)
                # A mask is not the image of the same name, unless the cell names its folder.
                if start < len(folders) and MASK_FOLDER.fullmatch(folders[start]):
                    break
        return endings


def _folded(name: str) -> str:
    return canonical(name).casefold()


def _stem_key(path: Path | PurePosixPath) -> str:
    return name_key(path.stem).casefold()


def _is_absolute(cell: str) -> bool:
    return cell.startswith(("/", "~/", "\\\\")) or PureWindowsPath(cell).is_absolute()


def _is_blank(part: str, cell: str) -> bool:
    return cell.casefold() in (PATIENT_BLANKS if part == "patient" else BLANKS)


def _is_file_name(cell: str) -> bool:
    return PurePosixPath(cell).suffix.lower() in SUFFIXES


def _check_any_exists(table: Table, entries: list[ListedImage], images: list[str]) -> None:
    named = [(entry.where, entry.path) for entry in entries if entry.path]
    if len(named) < max(2, sum(map(bool, images))) or any(os.path.isfile(p) for _, p in named):  # noqa: PTH113
        return
    way_out = (
        "Its absolute paths may be another machine's; set images.folder to where the files are."
        if any(map(_is_absolute, images))
        else "Set images.folder and images.suffix."
    )
    raise BadInput(
        f"None of the images of {table.path} exists. {way_out}",
        [f"{named[0][0]} would be {named[0][1]}."],
    )


def _name_in(table: Table, part: str, name: str) -> str:
    """Return a column's name. Overlooking `patient_id` would split patients without a word."""
    spellings = [name, f"{name} id", f"{name}id"] if part in ("patient", "client") else [name]
    return next(filter(table.has, spellings), name)


def _table(path: Path, names: dict[str, str]) -> Table:
    usual = dict(Columns())
    needed = {p: n for p, n in names.items() if p in ("image", "label") or n != usual[p]}
    table = parse_table(text := read_text(path), needed.values(), path)
    if not text.strip():
        raise BadInput(f"{path} is empty.")
    if table is None and _starts_with_a_record(text, path):
        titles = " and ".join(f'"{name}"' for name in needed.values())
        raise BadInput(f"{path} has no header row; add one that names {titles}.")
    missing = {part: name for part, name in needed.items() if not (table and table.has(name))}
    if table is None or missing not in ({}, {"label": usual["label"]}):
        raise _no_columns(path, missing)
    return table


def _no_columns(path: Path, missing: dict[str, str]) -> BadInput:
    lacks = " and no ".join(f'column "{name}"' for name in missing.values())
    keys = " and ".join(f"columns.{part}=NAME" for part in missing)
    return BadInput(f"{path} has no {lacks} in its header row; name yours with --set {keys}.")


def _starts_with_a_record(text: str, path: Path) -> bool:
    """Tell a record from a header: it names a file, or one of its cells recurs below it."""
    line = text.strip().partition("\n")[0]
    delimiter = max(DELIMITERS + " " * (not set(DELIMITERS) & set(line)), key=line.count)
    first, *others = [*split_rows(text, delimiter, path).values()] or [[]]
    recurs = any(a == b != "" for row in others for a, b in zip(first, row, strict=False))
    return recurs or any(map(_is_file_name, first))


def _problems_of_layout(table: Table, labels: list[str]) -> Iterator[str]:
    for number in table.overfull_rows():
        yield f"{table.path}, row {number}: it has more cells than columns."
    classes = set(labels) - {""}
    for number, cells in table.above.items():
        is_whole = len(cells) == len(table.titles) and sum(map(bool, cells)) > 1
        if is_whole and (any(map(_is_file_name, cells)) or classes.intersection(cells)):
            yield f"{table.path}, row {number}: this record is above the header row."


def _labels_from_one_hot(table: Table, titles: list[str]) -> tuple[list[str], list[str]]:
    """Return each row's label, and the columns of 0 and 1 that give it."""
    columns = {}
    for title in titles:
        cells = table.column(title)
        keys = {c: "" if c.casefold() in BLANKS else name_key(c).casefold() for c in set(cells)}
        if set(keys.values()) <= FLAGS.keys() and any(keys.values()):
            columns[title] = [FLAGS[keys[cell]] for cell in cells]
    if len(columns) < 2:
        raise _no_columns(table.path, {"label": "label"})
    labels = []
    for number, flags in zip(table.rows, zip(*columns.values(), strict=True), strict=True):
        marked = [title for title, flag in zip(columns, flags, strict=True) if flag]
        if len(marked) > 1 or -1 in flags:
            raise BadInput(
                f'{table.path} has no column "label", and its columns of 0 and 1 are multi-label, '
                f"not one-hot: row {number} marks {' and '.join(marked)}. "
                "Choose one with --set columns.label=NAME."
            )
        labels.append("".join(marked))
    return labels, list(columns)


def _without_vector(label: str) -> str:
    """Turn a one-hot vector in a cell, such as `[0, 1, 0]`, into its class's number."""
    if re.fullmatch(r"\[([\s,]*[01](\.0*)?(?![\d.])){2,}\s*\]", label):
        flags = re.findall(r"([01])(?:\.0*)?", label)
        if flags.count("1") <= 1:
            return str(flags.index("1")) if "1" in flags else ""
    return label


def _multi_label_cells(table: Table, labels: list[str]) -> Iterator[str]:
    counts = Counter(labels)
    if several := {label for label in counts if _is_several(label, counts)}:
        place = next(place for place, label in enumerate(labels) if label in several)
        yield (
            f'{table.path}, row {list(table.rows)[place]}: "{labels[place]}" is multi-label, as '
            f"are {sum(counts[label] for label in several)} cells in all; {ONE_CLASS_EACH}. "
            "If it is one class, give it one name."
        )


def _is_several(label: str, labels: Counter[str]) -> bool:
    """Tell a list of classes from a name such as "normal, benign", whose parts are no classes."""
    if "|" in label.strip("|") or re.fullmatch(r"\[.+[,\s].+\]|\d+(([ ;]|, )\d{1,2})+", label):
        return True
    if ";" in label and any(part.strip() in labels for part in label.split(";") if part.strip()):
        return True
    for separator in (r"\s*[,+&/]\s*", r"\s+"):
        parts = set(re.split(separator, label)) - {""}
        if len(parts) > 1 and parts <= labels.keys() and name_key(label) == label:
            return True
    return False
