"""Lists a folder of class folders, with or without split folders above them.

A layout whose classes cannot be what the user meant is refused, and a doubtful one gets a note.
"""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path

from fedunlearn.data.dataset import canonical
from fedunlearn.data.images import SUFFIXES, is_image
from fedunlearn.data.listing import ListedImage, Listing, split_named
from fedunlearn.errors import BadInput
from fedunlearn.formatting import counted, natural_order

LITTER = {
    *("thumbs.db", "desktop.ini", "icon\r", "dicomdir", "__macosx", "__pycache__", "@eadir"),
    *("lost+found", "$recycle.bin", "system volume information"),
}
MASK_FOLDER = re.compile(
    r"(.+[ _-])?(masks?|segmentations?|annotations?|ground[ _-]?truths?)|gt|labels", re.IGNORECASE
)
MASK_FILE = re.compile(r"(.+?)[ _-](mask|seg|segmentation|gt)([ _-]?\d+)?", re.IGNORECASE)
PATIENT_FOLDER = re.compile(
    r"(patient|pat|pt|subject|subj|sub|case|study)[ _-]?(id)?[ _-]?\d+|p[ _-]?\d{3,}", re.IGNORECASE
)
PLAIN_SPLITS = {"val", "valid", "validation", "test", "testing", "reference"}
"""The split folders that may lie among class folders."""
USE_A_MANIFEST = "A CSV manifest can give each image's label, patient and split."

Subfolders = dict[str, set[str]]
"""For each class, the folders in it that hold images. An empty name stands for its own folder."""


def list_folder(root: Path) -> Listing:
    """List the images below `root`. A record's id is its path from there."""
    tops = [path for path in _children(root) if path.is_dir()]
    if not tops:
        raise BadInput(f"{root} has no class folders. For labels in a table, give the CSV file.")
    splits = _split_folders(root, tops)
    entries, problems, skipped = [], [], []
    subfolders: Subfolders = {}
    masks = 0
    for top in tops:
        split = top.name if top in splits and split_named(top.name) else splits.get(top)
        files = {file: is_image(file) for file in files_below(top)}
        skipped += [file.suffix.lower() or "no suffix" for file in files if not files[file]]
        images = [file for file in files if files[file]]
        kept = _without_masks(images, depth=len(top.parts) + bool(split))
        masks += len(images) - len(kept)
        for file in kept:
            parts = [canonical(part) for part in file.parts[len(root.parts) :]]
            label, *below = parts[bool(split) :]
            if below:
                entries.append(ListedImage(str(file), file, "/".join(parts), label, split=split))
                subfolders.setdefault(label, set()).add(below[0] if len(below) > 1 else "")
            else:
                problems.append(f"{file}: it is in no class folder.")

    notes = list(_notes_on_layout(subfolders))
    if skipped:
        kinds = ", ".join(sorted(set(skipped)))
        notes.append(
            f"Skipped {counted(len(skipped), 'file')} in no image format that is read ({kinds})."
        )
    if masks:
        notes.append(f"Skipped {counted(masks, 'mask')}, known by their names.")
    if loose := sum(path.suffix.lower() in SUFFIXES for path in _children(root)):
        notes.append(f"Skipped {counted(loose)} beside the class folders.")
    folders = [f for top in tops for f in (_children(top) if top in splits else [top])]
    if empty := {canonical(f.name) for f in folders if f.is_dir()} - subfolders.keys():
        notes.append(f"A folder without any image is no class: {_listed(empty)}.")
    if cause := _wrong_layout(subfolders):
        problems.insert(0, f"{root}: {cause}")
    return Listing(root, entries, problems, notes, skips_other_files=True)


def split_folders_in(root: Path) -> dict[Path, str]:
    """Return the folders that are named for a split, whatever they hold, each with that name."""
    tops = [top for top in _children(root) if top.is_dir()]
    are_splits = _are_splits([top.name for top in tops])
    mentioned = {top: _split_in(top.name) for top in tops if are_splits}
    return mentioned | {top: top.name for top in tops if split_named(top.name)}


def files_below(folder: Path, outer: Collection[Path] = ()) -> Iterator[Path]:
    """Yield the files at any depth, in order, past litter and past links that lead back up."""
    if (real := folder.resolve()) not in outer:
        for child in _children(folder):
            if child.is_dir():
                yield from files_below(child, {*outer, real})
            else:
                yield child


def _children(folder: Path) -> list[Path]:
    names = (n for n in os.listdir(folder) if not n.startswith(".") and n.lower() not in LITTER)  # noqa: PTH208
    return [folder / name for name in sorted(names, key=canonical)]


def _folders_in(folder: Path) -> set[str]:
    return {child.name for child in _children(folder) if child.is_dir()}


def _split_in(name: str) -> str:
    """Return the one split that a name such as `seg_train` or `Test2018` mentions, or nothing."""
    if len(name) < 3:
        return ""  # "TR" and "TS" are diagnoses too
    words = re.findall(r"[A-Z]?[a-z]{3,}|[A-Z]{3,}(?![a-z])", name)
    mentioned = set(filter(None, map(split_named, words)))
    return split_named(name) or (mentioned.pop() if len(mentioned) == 1 else "")


def _are_splits(names: Collection[str]) -> bool:
    """Tell whether the names mention training and another split, as no two classes would."""
    splits = set(map(_split_in, names))
    return "train" in splits and bool(splits - {"train", ""})


def _split_folders(root: Path, tops: list[Path]) -> dict[Path, str]:
    """Tell split folders from class folders: "valid" or "test tube" may well name a class."""
    named = {top: split for top in tops if (split := _split_in(top.name))}
    splits = {top: split for top, split in named.items() if _folders_in(top)}
    are_all_splits = len(splits) == len(tops) and all(split_named(top.name) for top in tops)
    if any(top.name.lower() in ("train", "training") for top in tops):
        splits |= {top: split for top, split in named.items() if split_named(top.name)}
    elif not (_are_splits([top.name for top in splits]) or are_all_splits):
        return {top: split for top, split in splits.items() if top.name.lower() in PLAIN_SPLITS}
    for stray in (top for top in tops if top not in splits):
        is_copy = _folders_in(stray) & {top.name for top in splits}
        what = "a nested copy of them" if is_copy else "none"
        raise BadInput(f'{root} has split folders, but "{stray.name}" is {what}; move it away.')
    return splits


def _without_masks(images: list[Path], depth: int) -> list[Path]:
    """Drop masks that lie beside their images. `depth` counts a class folder's own parts."""
    stems = {(file.parent, file.stem) for file in images}

    def is_mask(file: Path) -> bool:
        named = MASK_FILE.fullmatch(file.stem)
        has_image = named is not None and (file.parent, named[1]) in stems
        return has_image or any(map(MASK_FOLDER.fullmatch, file.parts[depth:-1]))

    kept = [file for file in images if not is_mask(file)]
    classes = {file.parts[depth - 1] for file in kept}
    # A class of nothing but "masks" has them as its images.
    orphans = {file for file in images if file.parts[depth - 1] not in classes}
    return [file for file in images if file in orphans or not is_mask(file)] if orphans else kept


def _wrong_layout(subfolders: Subfolders) -> str | None:
    """Return why these folders cannot be the classes, if they cannot."""
    classes = sorted(subfolders, key=natural_order)
    if not classes:
        return None
    would_be = f"its classes would be {_listed(classes)}"
    for name, inner in subfolders.items():
        others = subfolders.keys() - {name}
        if len(inner & others) >= 2 and not any(subfolders[o] & others for o in inner & others):
            return (
                f'"{name}" is no class: it holds {_listed(inner & others)} again, '
                "as a nested copy does. Move it away."
            )
    if len(classes) == 1 and len(subfolders[classes[0]] - {""}) > 1:
        return f'its only class would be "{classes[0]}". Give that folder as --dataset.'
    # Many classes may well include "bullet train" and "test tube".
    named = classes if len(classes) <= 4 else list(filter(split_named, classes))
    if _are_splits(named):
        return f"{would_be}, which are split folders. The layout is SPLIT/CLASS/image."
    shared = _shared_subfolders(subfolders)
    if shared and all(map(split_named, shared)):
        return f"its classes hold the split folders {_listed(shared)}. The layout is SPLIT/CLASS."
    if any(map(MASK_FOLDER.fullmatch, classes)) and {"images", "imgs", "image", "img"} & {
        name.lower() for name in classes
    }:
        return f"{would_be}, which are images and their masks. {USE_A_MANIFEST}"
    if len(classes) > 1 and all(map(PATIENT_FOLDER.fullmatch, classes)):
        return f"{would_be}, which are patient folders. {USE_A_MANIFEST}"
    are_numbered = all(re.search(r"\d", name) for name in classes)
    if shared and are_numbered and len(classes) > len(shared):
        return (
            f"{would_be}, which look like patient folders: they hold the same subfolders, "
            f"{_listed(shared)}. {USE_A_MANIFEST}"
        )
    return None


def _shared_subfolders(subfolders: Subfolders) -> list[str]:
    """Return the subfolders' names if there are several, and each recurs among the classes."""
    counts = Counter(name for inner in subfolders.values() for name in inner)
    recur = len(counts) > 1 and "" not in counts and min(counts.values()) > 1
    return list(counts) if recur else []


def _notes_on_layout(subfolders: Subfolders) -> Iterator[str]:
    if _shared_subfolders(subfolders):
        yield (
            "The class folders hold the same subfolders. If those are the classes, and the "
            f"folders above them patients or sites, the labels are wrong. {USE_A_MANIFEST}"
        )
    elif any(len(inner) > 1 for inner in subfolders.values()):
        yield (
            "The subfolders of a class are not taken for patients, so one subfolder's images may "
            f"go to several splits and clients. {USE_A_MANIFEST}"
        )


def _listed(names: Collection[str]) -> str:
    first = ", ".join(f'"{name}"' for name in sorted(names, key=natural_order)[:3])
    return first if len(names) <= 3 else f"{first} and {len(names) - 3} more"
