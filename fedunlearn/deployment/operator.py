"""The operator's setup: creates a deployed federation, and enrols and revokes sites' keys."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from fedunlearn.data.dataset import Dataset, canonical, client_name
from fedunlearn.data.holdout import hold_out, with_reference
from fedunlearn.data.sources import check_usable, read_dataset
from fedunlearn.data.summary import announce
from fedunlearn.deployment import invitation
from fedunlearn.deployment.tls import create_authority
from fedunlearn.errors import BadInput
from fedunlearn.federation.creation import check_free, creating
from fedunlearn.files import write_atomically
from fedunlearn.progress import Reporter
from fedunlearn.runtime.address import Address
from fedunlearn.runtime.channel import JobQueue
from fedunlearn.settings import Settings
from fedunlearn.store.events import Enrolled, Revoked
from fedunlearn.store.federation import Federation, exists
from fedunlearn.store.keys import read_public_key
from fedunlearn.store.signing import Signer
from fedunlearn.store.state import DEPLOYMENT

MAX_NAME_LENGTH = 64


def create_deployment(
    directory: Path, address: Address, settings: Settings, report: Reporter
) -> Path:
    """Return the invitation's file."""
    if exists(directory):
        raise BadInput(f"{directory} already holds a federation.")
    check_free(directory)
    dataset = _for_the_server(read_dataset(settings, near=directory, report=report), settings)
    check_usable(dataset, settings, needs_train=False)
    # Here the reference set really leaves the machine, so only a published set gives one unasked.
    dataset = with_reference(replace(dataset, public=settings.is_published), settings.seed)
    with creating(directory, settings, dataset, [], str(address)):
        (folder := JobQueue(directory).folder).mkdir(mode=0o700)
        certificate = create_authority(folder)
        document = invitation.Invitation(
            address=str(address),
            classes=dataset.classes,
            image_size=dataset.image_size,
            bits=dataset.bits or settings.images.bits,
            float_range=dataset.float_range or settings.images.float_range,
            window=settings.images.window,
            certificate=certificate,
            signing_key=Signer((directory / DEPLOYMENT.secret_file).read_bytes()).public_key,
            due_days=settings.due_days,
        )
        write_atomically(directory / invitation.INVITATION_FILE, document.to_bytes())
    with (federation := Federation(directory)).lock():
        federation.reconcile()
    announce(dataset, report)
    return directory / invitation.INVITATION_FILE


def _for_the_server(dataset: Dataset, settings: Settings) -> Dataset:
    """Split the operator's images for checks. Without a validation split, all are used."""
    if "validation" not in dataset.splits:
        splits = np.where(dataset.splits == "train", "validation", dataset.splits)
        dataset = replace(dataset, splits=splits)
    reference = settings.holdout.reference
    return hold_out(dataset, {"reference": reference, "test": (1 - reference) / 2}, of="validation")


def enrol(federation: Federation, name: str, file: Path) -> str:
    """Let a key connect. A revoked site that has not withdrawn may return with a new one."""
    name, key, state = canonical(name), read_public_key(file), federation.state
    if not (0 < len(name) <= MAX_NAME_LENGTH and name.isprintable()):
        raise BadInput(f"A site's name needs 1 to {MAX_NAME_LENGTH} printable characters.")
    if state.keys.get(name) == key:
        return name
    if key in state.revoked_keys:
        raise BadInput(f"{file} was revoked; `fedunlearn client key DIR --new` makes another.")
    if owners := [client for client, own in state.keys.items() if own == key]:
        raise BadInput(f"{file} is enrolled already, as {owners[0]}.")
    for other in (client for client in state.clients if client.casefold() == name.casefold()):
        if other != name or other in state.keys or state.standing(other) == "withdrawn":
            raise BadInput(f'The name "{other}" is taken; choose another.')
    federation.record(Enrolled(client=name, key=key))
    return name


def revoke(federation: Federation, name: str) -> str:
    if (client := client_name(name, federation.state.clients)) in federation.state.keys:
        federation.record(Revoked(client=client))
    return client
