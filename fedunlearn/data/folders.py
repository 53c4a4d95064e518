"""Lists a folder of class folders, with or without `train/`, `val/` and `test/` above them."""

import os
from collections.abc import Iterator
from pathlib import Path

from fedunlearn.data.dataset import canonical
from fedunlearn.data.images import SUFFIXES
from fedunlearn.data.listing import SPLITS, Entry, Listing
from fedunlearn.errors import BadInput

LITTER = {"thumbs.db", "desktop.ini", "__macosx", "@eadir", "dicomdir", "icon\r"}


def list_folder(root: Path) -> Listing:
    """A record's id is its path below `root`."""
    tops = [path for path in _children(root) if path.is_dir()]
    splits = [path for path in tops if path.name.lower() in SPLITS]
    if not any(SPLITS[path.name.lower()] == "train" for path in splits):
        # Among class folders only `reference` is special: "valid" or "test" may name a class.
        splits = [path for path in splits if any(c.is_dir() for c in _children(path))]
    elif strays := [path.name for path in tops if path not in splits]:
        raise BadInput(f'{root} has split folders, but "{strays[0]}" is none; move it away.')
    if not tops:
        raise BadInput(f"{root} has no class folders. For labels in a table, give the CSV file.")

    entries, problems, skipped = [], [], []
    for top in tops:
        split = top.name if top in splits else None
        for file in _files(top):
            parts = [canonical(part) for part in file.parts[len(root.parts) :]]
            label, *below = parts[bool(split) :]
            if file.suffix.lower() not in SUFFIXES and file.suffix[1:].isalpha():
                skipped.append(file.suffix.lower())
            elif not below:
                problems.append(f"{file}: it is in no class folder.")
            else:
                entries.append(Entry(str(file), file, "/".join(parts), label, split=split))
    kinds = ", ".join(sorted(set(skipped)))
    notes = [f"Skipped {len(skipped)} files that are no images ({kinds})."] if skipped else []
    return Listing(root, entries, problems, notes)


def _children(folder: Path) -> list[Path]:
    names = (n for n in os.listdir(folder) if not n.startswith(".") and n.lower() not in LITTER)  # noqa: PTH208
    return [folder / name for name in sorted(names, key=canonical)]


def _files(folder: Path) -> Iterator[Path]:
    for child in _children(folder):
        if child.is_dir():
            yield from _files(child)
        else:
            yield child
