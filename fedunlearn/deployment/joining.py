"""Sets up a site's directory: its key, the invitation, and a decoded copy of its images."""

import shutil
from pathlib import Path

import numpy as np

from fedunlearn.configuration import Given, dotted, parse
from fedunlearn.data.dataset import Dataset, Names, client_name, in_classes
from fedunlearn.data.sources import load_dataset, read_dataset
from fedunlearn.data.summary import announce
from fedunlearn.deployment import invitation, keys
from fedunlearn.deployment.invitation import Invitation
from fedunlearn.errors import BadInput
from fedunlearn.progress import Notice, Reporter
from fedunlearn.settings import Settings, Source
from fedunlearn.simulation.founding import deal, note_marked
from fedunlearn.store.atomic import write_atomically
from fedunlearn.store.lock import check_own, locked
from fedunlearn.store.signing import PUBLIC_KEY
from fedunlearn.store.site import Site

NAME = "This site"


def site_at(directory: Path) -> Site:
    return Site(NAME, directory)


def is_site(directory: Path) -> bool:
    """A site has its invitation, and a server's directory has no `records`."""
    return (directory / invitation.FILE).is_file() and (directory / "records").is_dir()


def open_site(directory: Path) -> tuple[Site, Invitation]:
    if not is_site(directory):
        raise BadInput(f"{directory} is no site; `fedunlearn client join` makes one.")
    return site_at(directory), invitation.read_invitation(directory / invitation.FILE)


def make_key(directory: Path, *, new: bool) -> Path:
    _check_own(directory)
    if new:
        (directory / keys.PRIVATE).unlink(missing_ok=True)
    return keys.ensure_key(directory)


def join(directory: Path, file: Path, given: Given, share: str | None, report: Reporter) -> int:
    """Return the number of records. With `share`, take what a simulation would deal that client."""
    invited = invitation.read_invitation(file)
    _check_own(directory)
    if (site := site_at(directory)).exists() or any(directory.glob("requests/*.json")):
        raise BadInput(f"{directory} has joined already; its requests belong to the data it has.")
    if "dataset" not in given:
        raise BadInput("Name the site's images with --dataset.")
    given = (
        dotted(invited.model_dump(include={"bits", "float_range", "window"}), "images.")
        | given
        | {"image-size": invited.image_size}
    )
    dataset, marked = (
        _share(given, share, directory, report) if share else _all(given, directory, report)
    )
    by_number = str(given["dataset"]).lower().endswith(".npz")
    dataset, trained = (
        in_classes(dataset, invited.classes, by_number=by_number),
        dataset.splits == "train",
    )
    if not trained.any():
        raise BadInput(f"{given['dataset']} has no training images.")
    keys.ensure_key(directory)
    with locked(directory):
        write_atomically(directory / invitation.FILE, invited.to_bytes())
        if invited.signing_key:
            write_atomically(directory / PUBLIC_KEY, invited.signing_key.encode())
        for leftover in ("records", "requests"):
            shutil.rmtree(directory / leftover, ignore_errors=True)
        note_marked(site, marked)
        site.create(dataset)
    announce(dataset[trained], report)
    if unused := np.sum(~trained):
        report(Notice(text=f"{unused} images are not of the train split, and will not be used."))
    return int(trained.sum())


def _check_own(directory: Path) -> None:
    signs = [keys.PUBLIC, Site(NAME, directory).index.path.name]
    check_own(directory, "no site", signs=signs, harmless=[invitation.FILE])


def _all(given: Given, near: Path, report: Reporter) -> tuple[Dataset, None]:
    dataset = read_dataset(parse(Source, given), near=near, report=report)
    if len(owners := sorted(set(dataset.clients.tolist()) - {""})) > 1:
        raise BadInput(
            f"The data is of {len(owners)} clients; name this site's, as in --share {owners[0]}."
        )
    return dataset, None


def _share(given: Given, share: str, near: Path, report: Reporter) -> tuple[Dataset, Names | None]:
    settings = parse(Settings, given)
    shares, marked = deal(load_dataset(settings, near=near, report=report), settings)
    client = client_name(share, list(shares))
    return shares[client], marked.get(client)
