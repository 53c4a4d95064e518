"""Streams the images that a trained model is asked about, with the ids that training gives them."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import TypeVar

from fedunlearn.data.dataset import canonical
from fedunlearn.data.folders import files_below, split_folders_in
from fedunlearn.data.images import decode_batch, is_image, notes_on_greys
from fedunlearn.data.listing import ListedImage, problems_of_names, split_named, splits_named
from fedunlearn.data.manifest import MANIFEST_SUFFIXES, NO_LABEL, list_manifest
from fedunlearn.data.npz import image_prefixes, stream_npz
from fedunlearn.data.records import Images
from fedunlearn.errors import BadInput, unknown
from fedunlearn.files import UNFINISHED
from fedunlearn.formatting import counted
from fedunlearn.progress import Notice, Reporter
from fedunlearn.settings import Range, Source

FILES_A_BATCH = 256
Batch = tuple[list[str], Images]
Part = TypeVar("Part")


class ImageStream:
    """Yields batches of ids and pixels. It ends in `BadInput` if any image could not be read."""

    def __init__(
        self, path: Path, size: int, source: Source, split: str | None, report: Reporter
    ) -> None:
        self._path, self._size, self._source = path, size, source
        self._split, self._report = split, report
        self._problems: list[str] = []
        self._skipped: Counter[str] = Counter()
        self.count = 0

    def __iter__(self) -> Iterator[Batch]:
        for ids, images in self._batches():
            # After a problem, the rest is read only to name the others.
            if ids and not self._problems:
                self.count += len(ids)
                yield ids, images
        if skipped := self._skipped:
            kinds = ", ".join(sorted(skipped))
            self._note([f"Skipped {counted(skipped.total(), 'file')} with no image ({kinds})."])
        if problems := self._problems:
            count = counted(len(problems), "problem")
            raise BadInput(f"{self._path} has {count}, listed above.", problems)
        if not self.count:
            raise BadInput(f"{self._path} has no images.")

    def _batches(self) -> Iterator[Batch]:
        path = self._path
        if not path.exists():
            raise BadInput(f"There is no file or folder {path}.")
        if path.is_dir():
            return self._decoded(self._folder())
        if path.suffix.lower() == ".npz":
            return self._arrays()
        if path.suffix.lower() in MANIFEST_SUFFIXES:
            return self._decoded(iter(self._manifest()))
        entry = ListedImage(str(path), path, canonical(path.name), NO_LABEL)
        return self._decoded(iter(self._in_split([(entry, "")])))

    def _arrays(self) -> Iterator[Batch]:
        if not (prefixes := image_prefixes(self._path)):
            raise BadInput(f"{self._path} has no array named images, or as in test_images.")
        for prefix in self._in_split(prefixes.items()):
            for ids, images in stream_npz(self._path, prefix):
                if images.shape[1] != self._size:
                    raise BadInput(
                        f"{self._path} has {images.shape[1]} px images, and the model takes "
                        f"{self._size}; only image files are resized."
                    )
                yield ids.tolist(), images

    def _folder(self) -> Iterator[ListedImage]:
        root = self._path
        for top in self._in_split(split_folders_in(root).items()) if self._split else [root]:
            for file in files_below(top):
                if is_image(file):
                    name = "/".join(map(canonical, file.relative_to(root).parts))
                    yield ListedImage(str(file), file, name, NO_LABEL)
                elif file.suffix != UNFINISHED:  # the output may be written into this folder
                    self._skipped[file.suffix.lower() or "no suffix"] += 1

    def _manifest(self) -> list[ListedImage]:
        parts = ["image", "id", *(["split"] if self._split else [])]
        listing = list_manifest(self._path, self._source, parts)
        self._problems += [*listing.problems, *problems_of_names(listing.entries)]
        self._note(listing.notes)
        return self._in_split((entry, entry.split or "") for entry in listing.entries)

    def _in_split(self, named: Iterable[tuple[Part, str]]) -> list[Part]:
        """Keep the parts whose split, by any of its names, is the one that was asked for."""
        parts = list(named)
        if not self._split:
            return [part for part, _ in parts]
        splits = splits_named({name for _, name in parts if name})
        wanted = splits.get(self._split) or split_named(self._split)
        if not any(splits.values()):
            raise BadInput(f"{self._path} names no splits; leave --split out.")
        if wanted not in (own := sorted(filter(None, set(splits.values())))):
            raise unknown("split", self._split, own)
        return [part for part, name in parts if splits.get(name) == wanted]

    def _decoded(self, entries: Iterator[ListedImage]) -> Iterator[Batch]:
        clipped, ct_windows = 0, set[Range]()
        found = ((entry, entry.path) for entry in entries if entry.path)
        while batch := list(islice(found, FILES_A_BATCH)):
            decoded = decode_batch([path for _, path in batch], self._size, self._source.images)
            for row, why in decoded.failures.items():
                if row in decoded.not_images and self._path.is_dir():
                    self._skipped["DICOM"] += 1
                else:
                    self._problems.append(f"{batch[row][0].where}: {why}.")
            clipped, ct_windows = clipped + decoded.clipped, ct_windows | decoded.ct_windows
            rows = [row for row in range(len(batch)) if row not in decoded.failures]
            yield [batch[row][0].id for row in rows], decoded.images[rows]
        self._note(notes_on_greys(clipped, ct_windows))

    def _note(self, notes: Iterable[str]) -> None:
        for note in notes:
            self._report(Notice(text=note))
