"""Reads a deployed site's images: once when it joins, and then each later export."""

import json
import shutil
from pathlib import Path

import numpy as np

from fedunlearn import clock
from fedunlearn.configuration import Overrides, dotted, parse
from fedunlearn.data.dataset import Dataset, Names, client_name, in_classes
from fedunlearn.data.sources import load_dataset, read_dataset
from fedunlearn.data.summary import announce
from fedunlearn.deployment.invitation import INVITATION_FILE, Invitation, read_invitation
from fedunlearn.deployment.site import check_is_own, open_site, site_at, site_statuses
from fedunlearn.errors import BadInput, reading
from fedunlearn.federation.changes import (
    EVERYWHERE,
    Update,
    UpdateResult,
    Withdrawn,
    compare,
    excluded_rows,
    read_export,
    to_readmit,
    withdrawn_keys,
)
from fedunlearn.federation.creation import check_cover, note_marked, partition
from fedunlearn.files import write_atomically
from fedunlearn.formatting import counted
from fedunlearn.progress import Notice, Reporter
from fedunlearn.settings import Settings, Source
from fedunlearn.store import keys
from fedunlearn.store.lock import locked
from fedunlearn.store.mailbox import Mailbox
from fedunlearn.store.signing import PUBLIC_KEY
from fedunlearn.store.site import EVALUATED_SPLITS, Site

READING = "reading.json"
"""The settings that the last export was read with."""


def join(
    directory: Path,
    file: Path,
    given: Overrides,
    share: str | None,
    report: Reporter,
    *,
    skips_unknown_classes: bool = False,
) -> int:
    """Return the number of records. With `share`, take what a simulation would deal that client."""
    invited = read_invitation(file)
    check_is_own(directory)
    if (site := site_at(directory)).exists() or any(directory.glob("requests/*.json")):
        raise BadInput(f"{directory} has joined already; `client update` takes its next export.")
    if "dataset" not in given:
        raise BadInput("Name the site's images with --dataset.")
    given, marked = _as_invited(invited, given), None
    source = Settings.for_new_federation(given) if share else parse(Source, given)
    if share and isinstance(source, Settings):
        dataset, marked = _share_of(source, share, directory, report)
    else:
        dataset = _of_one_client(read_dataset(source, near=directory, report=report), None)
    by_number = source.dataset.lower().endswith(".npz")
    dataset = in_classes(
        dataset, invited.classes, by_number=by_number, skips_unknown=skips_unknown_classes
    )
    _check_trains(dataset, source)
    if invited.ridge:
        check_cover(site.name, dataset, report)
    keys.ensure_key(directory)
    with locked(directory):
        write_atomically(directory / INVITATION_FILE, invited.to_bytes())
        if invited.signing_key:
            write_atomically(directory / PUBLIC_KEY, invited.signing_key.encode())
        for leftover in ("records", "requests"):
            shutil.rmtree(directory / leftover, ignore_errors=True)
        note_marked(site, marked)
        _keep_settings(site, source, dataset)
        site.create(dataset)
    announce(train := dataset.part("train"), report)
    if held_out := int(np.isin(dataset.splits, EVALUATED_SPLITS).sum()):
        text = f"{counted(held_out)} of the validation and test splits are for evaluation alone."
        report(Notice(text=text, is_warning=False))
    return len(train)


def update_site(
    directory: Path, update: Update, share: str | None, report: Reporter
) -> UpdateResult:
    """Make the site's records those of its next export. Its node may be running."""
    site, invited = open_site(directory)
    source = parse(Source, _as_invited(invited, _kept_settings(site) | update.given))
    dataset, held_back = read_export(
        update,
        source,
        [site.store],
        _withdrawn(site, invited, update)[0],
        classes=invited.classes,
        near=directory,
        report=report,
    )
    dataset = _of_one_client(dataset[dataset.splits != "reference"], share)
    _check_trains(dataset, source)
    with site.lock():
        # Once more, since a request may have been filed while the images were decoded.
        withdrawn, readmitted = _withdrawn(site, invited, update)
        retired = _retired(site)
        is_held_back = withdrawn.among(dataset) | dataset.records.having(retired)
        changes = compare(site.store, dataset[~is_held_back], excluded_rows(site, retired))
        if not update.dry_run:
            for request in readmitted:
                site.readmit(request, clock.timestamp())
            changes.apply(site.store)
            _keep_settings(site, source, dataset)
    return UpdateResult(
        changes={site.name: changes.counts},
        held_back=held_back + int(is_held_back.sum()),
        readmitted=readmitted,
        dry_run=update.dry_run,
    )


def _withdrawn(site: Site, invited: Invitation, update: Update) -> tuple[Withdrawn, list[str]]:
    """Return all that is to be kept out, and the requests of the patients that are let back in."""
    requests = Mailbox(site).requests()
    if any(request.kind == "client" for request in requests):
        raise BadInput("This site has asked to withdraw, so it takes no more data.")
    hashes = {request.id: withdrawn_keys(site, request) for request in requests if request.has_list}
    of_patients = {r.id: hashes[r.id] for r in requests if r.kind == "patient"}
    exact = [own.request for own in site_statuses(site, invited) if own.verdict == "exact"]
    readmitted = to_readmit(update.readmit, site.index, of_patients, exact)
    withdrawn = Withdrawn(site.index, {EVERYWHERE: site.keys_of_classes(_retired(site))})
    withdrawn.note_in_use(site.store, excluded_rows(site, []))
    for request in hashes.keys() - readmitted:
        withdrawn.add(EVERYWHERE, hashes[request])
    return withdrawn, readmitted


def _retired(site: Site) -> set[int]:
    return site.retired | {r.label for r in Mailbox(site).requests() if r.label is not None}


def _as_invited(invited: Invitation, given: Overrides) -> Overrides:
    scale = dotted(invited.model_dump(include={"bits", "float_range", "window"}), "images.")
    return scale | given | {"image-size": invited.image_size}


def _keep_settings(site: Site, source: Source, dataset: Dataset) -> None:
    images = dataset.with_its_scale(source.images)
    kept = {"columns": source.columns.model_dump(), "images": images.model_dump()}
    write_atomically(site.directory / READING, json.dumps(kept).encode())


def _kept_settings(site: Site) -> Overrides:
    with reading(file := site.directory / READING):
        return dotted(json.loads(file.read_bytes())) if file.exists() else {}


def _check_trains(dataset: Dataset, source: Source) -> None:
    if "train" not in dataset.splits:
        raise BadInput(f"{source.dataset} has no training images.")


def _of_one_client(dataset: Dataset, share: str | None) -> Dataset:
    owners = sorted(set(dataset.clients.tolist()) - {""})
    if share:
        return dataset[dataset.clients == client_name(share, owners)]
    if len(owners) > 1:
        raise BadInput(
            f"The data is of {len(owners)} clients; name this site's, as in --share {owners[0]}."
        )
    return dataset


def _share_of(
    settings: Settings, share: str, near: Path, report: Reporter
) -> tuple[Dataset, Names | None]:
    shares, marked = partition(load_dataset(settings, near=near, report=report), settings)
    client = client_name(share, list(shares))
    return shares[client], marked.get(client)
