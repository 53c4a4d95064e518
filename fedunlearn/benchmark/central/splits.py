"""Draws, checks and stores the forget, retain, validation and test sets (thesis, Section 4.1)."""

import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import ValidationError

from fedunlearn.benchmark.central.settings import Central
from fedunlearn.data.dataset import Dataset
from fedunlearn.data.id_list import read_ids
from fedunlearn.data.records import Mask, Records
from fedunlearn.errors import BadInput
from fedunlearn.evidence.triage import find_absent_classes
from fedunlearn.files import read_text, write_atomically
from fedunlearn.randomness import stream
from fedunlearn.schema import Document, digest_of

FILE = "splits.json"
PARTS = ("forget", "retain", "validation", "test")


class SplitIds(Document):
    drawn_with: str | None = None
    """A digest of what decided the draw. A file that the user wrote has none."""
    forget: list[str]
    retain: list[str]
    validation: list[str]
    test: list[str]


@dataclass(frozen=True)
class Splits:
    classes: list[str]
    forget: Records
    retain: Records
    validation: Records
    test: Records
    saved: SplitIds

    @classmethod
    def of(cls, dataset: Dataset, settings: Central, file: Path | None = None) -> Self:
        """Read the splits from `file` if it exists, and draw them if not. Nothing is written."""
        saved = _drawn(dataset, settings) if not (file and file.exists()) else _read(file)
        if saved.drawn_with not in (None, _recipe(dataset, settings)):
            raise BadInput(
                f"{file} was drawn for other data, or another seed or forget set; "
                "delete it, or use a new directory."
            )
        named = settings.forget.records
        if named and set(read_ids(Path(named))) != set(saved.forget):
            raise BadInput(f"{file} has another forget set than {named}; give only one of them.")
        parts = _checked(saved, dataset, str(file if file and file.exists() else settings.dataset))
        return cls(dataset.classes, *parts, saved)

    @property
    def absent_classes(self) -> list[int]:
        return find_absent_classes(self.forget.classes, taught=self.retain.classes)

    def save(self, file: Path) -> None:
        if not file.exists():
            write_atomically(file, json.dumps(self.saved.model_dump(), indent=1).encode())


def draw_forget_set(train: Records, share: float, least: int, rng: np.random.Generator) -> Mask:
    """Take whole identities with at least `least` images, until they make up the share."""
    identities, sizes = np.unique(train.patients, return_counts=True)
    order = rng.permutation(np.flatnonzero(sizes >= least))
    before = np.cumsum(sizes[order]) - sizes[order]
    return np.isin(train.patients, identities[order[before < round(share * len(train))]])


def _recipe(dataset: Dataset, settings: Central) -> str:
    forget = settings.forget
    named = sorted(read_ids(Path(forget.records))) if forget.records else None
    draw = named or (settings.seed, forget.share, settings.least_images)
    return digest_of([dataset.ids.tolist(), dataset.splits.tolist(), draw])


def _drawn(dataset: Dataset, settings: Central) -> SplitIds:
    train = dataset.part("train")
    if file := settings.forget.records:
        forget = read_ids(Path(file))
    else:
        rng, least = stream(settings.seed, "forget set"), settings.least_images
        rows = draw_forget_set(train.records, settings.forget.share, least, rng)
        if not rows.any():
            raise BadInput(
                f"The forget set is empty: forget.share={settings.forget.share:g} of {len(train)} "
                f"records, from identities with at least {least} images, is none."
            )
        forget = train.ids[rows].tolist()
    return SplitIds(
        drawn_with=_recipe(dataset, settings),
        forget=forget,
        retain=train.ids[~np.isin(train.ids, forget)].tolist(),
        validation=dataset.ids[np.isin(dataset.splits, ["validation", "reference"])].tolist(),
        test=dataset.part("test").ids.tolist(),
    )


def _read(file: Path) -> SplitIds:
    try:
        return SplitIds.model_validate_json(read_text(file))
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "its JSON"
        raise BadInput(f"Cannot use {file}: {place}: {first['msg']}.") from None


def _checked(
    saved: SplitIds, dataset: Dataset, origin: str
) -> tuple[Records, Records, Records, Records]:
    ids: dict[str, list[str]] = saved.model_dump(include=set(PARTS))
    row_of = {name: row for row, name in enumerate(dataset.ids.tolist())}
    counts = Counter(name for part in ids.values() for name in part)
    for name, count in counts.items():
        if name not in row_of:
            raise BadInput(f'The data set has no record "{name}", which {origin} is to split.')
        if count > 1:
            where = " and ".join(part for part in PARTS for other in ids[part] if other == name)
            raise BadInput(f'The splits of {origin} overlap: record "{name}" is in {where}.')
    parts = {part: dataset[np.array([row_of[name] for name in ids[part]], int)] for part in PARTS}
    for name, part in parts.items():
        if len(part) < (least := 4 if name == "validation" else 2):
            size = "is too small" if len(part) else "is empty"
            raise BadInput(f"The {name} set of {origin} {size}; it needs {least} records.")
    trained = np.r_[parts["forget"].patients, parts["retain"].patients]
    for name in ("validation", "test"):
        if both := sorted(set(parts[name].patients) & set(trained) - {""}):
            raise BadInput(f'The splits of {origin} overlap: patient "{both[0]}" is in {name} too.')
    forget, retain, validation, test = (part.records for part in parts.values())
    return forget, retain, validation, test
