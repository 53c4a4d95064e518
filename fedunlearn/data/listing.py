"""Image files with their labels and names, and the checks that turn them into a data set."""

import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from fedunlearn.data.dataset import Dataset, name_key, one_spelling, patient_numbers
from fedunlearn.data.images import Decoded, decode_all
from fedunlearn.data.records import Images, Records
from fedunlearn.errors import BadInput
from fedunlearn.files import file_hash
from fedunlearn.formatting import counted, natural_order
from fedunlearn.progress import Reporter
from fedunlearn.settings import Source

DIGEST_LENGTH = 24
LAST_SPLITS = ("eval", "evaluation", "holdout", "heldout")
"""Each names the test split, or else the validation split of data that has a `test` beside it."""
SPLIT_NAMES = {
    **dict.fromkeys(["train", "training", "trn", "tr"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "validate", "validating"], "validation"),
    **dict.fromkeys(["dev", "devel", "development", "tune", "tuning"], "validation"),
    **dict.fromkeys(["test", "testing", "tst", "te", "ts", *LAST_SPLITS], "test"),
    **dict.fromkeys(["reference", "ref"], "reference"),
}
_SPLIT_FILLER = re.compile(r"((data)?sets?|data|split|images?|imgs?)$")
_PLAIN_PUNCTUATION = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014\u2212", "''\"\"---")


@dataclass(frozen=True)
class ListedImage:
    """One record. A part that its source does not have is `None`; one left blank is empty."""

    where: str
    """How a message names it: a file, and a row if it has one."""
    path: Path | None
    id: str
    label: str
    patient: str | None = None
    client: str | None = None
    split: str | None = None
    blanks: dict[str, str] = field(default_factory=dict)
    """What stood in the parts that count as empty, such as `NA`."""


KnownImages = Callable[[ListedImage, str], Images | None]
"""Given a record and its file's digest, it returns the pixels if the file need not be decoded."""


@dataclass(frozen=True)
class Listing:
    origin: Path
    entries: list[ListedImage]
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    skips_other_files: bool = False
    """Nobody named these files one by one, so one that holds no image is no mistake."""


class Unusable(BadInput):
    """A data set with problems. `readable` has the records that have an image and a label."""

    def __init__(self, origin: Path, problems: list[str], readable: Dataset) -> None:
        count = "a problem" if len(problems) == 1 else f"{len(problems)} problems"
        super().__init__(f"{origin} has {count}, listed above.", problems)
        self.readable = readable


@lru_cache(maxsize=256)
def split_named(name: str) -> str:
    """Return the split that a name such as `Training set` or `dev` stands for, or nothing."""
    return SPLIT_NAMES.get(_split_word(name), "")


def _split_word(name: str) -> str:
    return _SPLIT_FILLER.sub("", re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).lower()))


def dataset_from(
    listing: Listing,
    source: Source,
    *,
    near: Path,
    report: Reporter | None = None,
    known: KnownImages | None = None,
) -> Dataset:
    """Decode every image, or refuse with all that is wrong. No split is drawn yet."""
    if not listing.entries:
        raise BadInput(f"{listing.origin} has no images.", listing.problems)
    entries = _in_one_spelling(_with_validation(listing.entries))
    files = [_digest(entry.path) for entry in entries]
    given = list(map(known, entries, files)) if known else [None] * len(entries)
    paths = [e.path if image is None else None for e, image in zip(entries, given, strict=True)]
    decoded = decode_all(paths, source, near=near, report=report)
    for row, image in enumerate(given):
        if image is not None:
            decoded.images[row] = image
    skipped = decoded.not_images if listing.skips_other_files else set()
    failures = {row: why for row, why in decoded.failures.items() if row not in skipped}
    problems = [
        *listing.problems,
        *problems_of_names(entries),
        *(f"{entries[row].where}: {why}." for row, why in failures.items()),
    ]
    notes = listing.notes + decoded.notes
    if skipped:
        notes.append(f"Skipped {counted(len(skipped), 'DICOM file')} that held no image.")
    digests = {entry.id: file for entry, file in zip(entries, files, strict=True)}
    dataset = replace(_readable(entries, decoded), notes=notes, files=digests)
    if problems:
        raise Unusable(listing.origin, problems, dataset)
    if not len(dataset):
        raise BadInput(f"{listing.origin} has no images.")
    return dataset


def _digest(path: Path | None) -> str:
    with suppress(BadInput, OSError, ValueError):  # decoding it will name the cause
        return file_hash(path)[:DIGEST_LENGTH] if path and path.is_file() else ""
    return ""


def splits_named(names: set[str]) -> dict[str, str]:
    """Return each name's split. The `eval` of `train`, `eval` and `test` is for validation."""
    doubtful = {name for name in names if _split_word(name) in LAST_SPLITS}
    others = set(map(split_named, names - doubtful))
    last = "validation" if "test" in others and "validation" not in others else "test"
    return {name: last if name in doubtful else split_named(name) for name in names}


def _with_validation(entries: Sequence[ListedImage]) -> Sequence[ListedImage]:
    splits = splits_named({entry.split for entry in entries if entry.split})
    return [replace(e, split=splits.get(e.split or "") or e.split) for e in entries]


def _in_one_spelling(entries: Sequence[ListedImage]) -> list[ListedImage]:
    labels = one_spelling([entry.label for entry in entries])
    patients = one_spelling([entry.patient or "" for entry in entries])
    clients = one_spelling([entry.client or "" for entry in entries])
    return [
        replace(e, label=label, patient=patient or e.patient, client=client or e.client)
        for e, label, patient, client in zip(entries, labels, patients, clients, strict=True)
    ]


def _readable(entries: Sequence[ListedImage], decoded: Decoded) -> Dataset:
    rows = [r for r, e in enumerate(entries) if e.path and e.label and r not in decoded.failures]
    kept = [entries[row] for row in rows]
    classes = sorted({entry.label for entry in kept}, key=natural_order)
    number = {name: place for place, name in enumerate(classes)}
    patients = np.array([entry.patient or "" for entry in kept], str)
    labels = np.array([number[entry.label] for entry in kept], np.int64)
    places = None if len(rows) == len(entries) else np.array(rows, np.int64)
    first_split: dict[str, str] = {}
    overlapping = {
        entry.patient
        for entry in entries
        if entry.patient and (split := _split(entry))
        if first_split.setdefault(entry.patient, split) != split
    }
    return Dataset(
        classes,
        Records(decoded.images, labels, patient_numbers(patients), places),
        splits=np.array([_split(entry) for entry in kept], "U10"),
        ids=np.array([entry.id for entry in kept], str),
        patients=patients,
        clients=np.array([entry.client or "" for entry in kept], str),
        bits=decoded.scale.bits,
        float_range=decoded.scale.float_range,
        overlapping_patients=sorted(overlapping),
    )


def _split(entry: ListedImage) -> str:
    return split_named(entry.split or "train")


def problems_of_names(entries: Sequence[ListedImage]) -> Iterator[str]:
    first: dict[tuple[str, object], ListedImage] = {}
    for entry in entries:
        problems = (*_problems_of_cells(entry), *_conflicts(entry, first))
        yield from (f"{entry.where}: {problem}." for problem in problems)


def _problems_of_cells(entry: ListedImage) -> Iterator[str]:
    needed = ["id", "label", "patient", "split", *(["client"] if _split(entry) == "train" else [])]
    for part in needed:
        name = getattr(entry, part)
        if part in entry.blanks:
            yield f'it has no {part}, as "{entry.blanks[part]}" stands for an empty cell'
        elif name == "":
            yield f"the {part} is empty"
        elif name and re.search(r"[\x00-\x1f]", name):
            yield f"the {part} has a line break, a tab or another control character"
        elif name and part != "label" and re.fullmatch(r"\d(\.\d{1,5})?E\+(1[1-9]|[2-9]\d)", name):
            yield f'the {part} "{name}" has lost digits in a spreadsheet; save that column as text'
    if not _split(entry):
        yield f'the split "{entry.split}" is none of train, val, test and reference'


def _conflicts(entry: ListedImage, first: dict[tuple[str, object], ListedImage]) -> Iterator[str]:
    """Compare an entry with earlier ones. `first` has the first that was seen with each name."""
    same_id = first.setdefault(("id", name_key(entry.id)), entry)
    same_file = first.setdefault(("path", entry.path), entry)
    if entry.path and same_file.label != entry.label:
        yield (
            f"{entry.path.name} is also the image of {same_file.where}, with another label; "
            "multi-label data is not supported"
        )
    elif entry.id and same_id is not entry:
        yield f'the id "{entry.id}" is a duplicate of that in {same_id.where}'
    elif entry.path and same_file is not entry:
        yield f"{entry.path.name} is also the image of {same_file.where}"
    for part in ("label", "client", "patient"):
        if name := getattr(entry, part):
            earlier = first.setdefault((part, _look(part, name)), entry)
            if name != (other := getattr(earlier, part)):
                is_case = name.casefold() == other.casefold()
                how = "letter case" if is_case else "how it is typed"
                yield f'the {part} "{name}" differs from "{other}" ({earlier.where}) only in {how}'
    earlier = first.setdefault(("split of", entry.patient), entry)
    if entry.patient and _split(entry) and _split(earlier) not in ("", _split(entry)):
        yield (
            f'the splits overlap: patient "{entry.patient}" is in {_split(entry)} here, '
            f"and in {_split(earlier)} in {earlier.where}"
        )


def _look(part: str, name: str) -> str:
    """Return what names share that a person would take for one."""
    plain = unicodedata.normalize("NFKC", name).translate(_PLAIN_PUNCTUATION)
    if part == "label" and re.fullmatch(r"-?\d+\.\d+", plain):
        plain = plain.rstrip("0")  # a grade of 0.5 is 0.50, but patient 1.1 is not 1.10
    elif re.fullmatch(r"\d{1,3}([, ]\d{3})+", plain):
        plain = re.sub(r"\D", "", plain)
    return " ".join(plain.removesuffix(".000").casefold().split()).removesuffix(".")
