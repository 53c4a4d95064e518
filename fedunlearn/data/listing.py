"""Image files with their labels and names, and the checks that turn them into a data set."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from fedunlearn.data.dataset import Dataset, natural_order, patient_numbers
from fedunlearn.data.images import decode_all
from fedunlearn.data.records import Records
from fedunlearn.errors import BadInput
from fedunlearn.settings import Source

SPLITS = {
    "train": "train",
    "training": "train",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
    "test": "test",
    "testing": "test",
    "reference": "reference",
}
BLANKS = {"na", "n/a", "#n/a", "nan", "null", "none", "-"}


@dataclass(frozen=True)
class Entry:
    """One record. A part that its source does not have is `None`; one left blank is empty."""

    where: str
    """How a message names it: a file, and a row if it has one."""
    path: Path | None
    id: str
    label: str
    patient: str | None = None
    client: str | None = None
    split: str | None = None


@dataclass(frozen=True)
class Listing:
    origin: Path
    entries: list[Entry]
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def dataset_from(listing: Listing, source: Source, *, near: Path) -> Dataset:
    """Decode every image, or refuse with all that is wrong. No split is drawn yet."""
    entries = listing.entries
    if not entries:
        raise BadInput(f"{listing.origin} has no images.", listing.problems)
    images, failures, bits = decode_all([entry.path for entry in entries], source, near=near)
    problems = [
        *listing.problems,
        *_problems_of_names(entries),
        *(f"{entries[row].where}: {why}." for row, why in failures.items()),
    ]
    if problems:
        count = "a problem" if len(problems) == 1 else f"{len(problems)} problems"
        raise BadInput(f"{listing.origin} has {count}, listed above.", problems)

    classes = sorted({entry.label for entry in entries}, key=natural_order)
    number = {name: place for place, name in enumerate(classes)}
    patients = np.array([entry.patient or "" for entry in entries])
    labels = np.array([number[entry.label] for entry in entries])
    return Dataset(
        classes,
        Records(images, labels, patient_numbers(patients)),
        splits=np.array([_split(entry) for entry in entries], "U10"),
        ids=np.array([entry.id for entry in entries]),
        patients=patients,
        clients=np.array([entry.client or "" for entry in entries]),
        notes=listing.notes,
        bits=bits,
    )


def _split(entry: Entry) -> str:
    return SPLITS.get((entry.split or "train").lower(), "")


def _problems_of_names(entries: Sequence[Entry]) -> Iterator[str]:
    first: dict[tuple[str, object], Entry] = {}
    for entry in entries:
        yield from (f"{entry.where}: {problem}." for problem in _problems_of(entry, first))


def _problems_of(entry: Entry, first: dict[tuple[str, object], Entry]) -> Iterator[str]:
    """`first` has the first entry that was seen with each name."""
    for part in ("id", "label", "patient", "split"):
        if getattr(entry, part) == "":
            yield f"the {part} is empty"
    if (entry.patient or "").casefold() in BLANKS:
        yield f'the patient "{entry.patient}" stands for an empty cell'
    if entry.client == "" and _split(entry) == "train":
        yield "the client is empty"
    if not _split(entry):
        yield f'the split "{entry.split}" is none of train, val, test and reference'

    same_id = first.setdefault(("id", entry.id), entry)
    same_file = first.setdefault(("path", entry.path), entry)
    if entry.id and same_id is not entry:
        yield f'the id "{entry.id}" is a duplicate of that in {same_id.where}'
    elif entry.path and same_file is not entry:
        # Forgetting either record would leave the image in training.
        yield f"{entry.path.name} is also the image of {same_file.where}"
    for part in ("label", "client", "patient"):
        name = getattr(entry, part) or ""
        other = getattr(first.setdefault((part, name.casefold()), entry), part) or ""
        if name != other:
            yield f'the {part} "{name}" differs from "{other}" only in letter case'
    earlier = first.setdefault(("patient", entry.patient), entry)
    if entry.patient and _split(entry) and _split(earlier) not in ("", _split(entry)):
        yield (
            f'the splits overlap: patient "{entry.patient}" is in {_split(entry)} here, '
            f"and in {_split(earlier)} in {earlier.where}"
        )
