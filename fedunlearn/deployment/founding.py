"""Creates a deployed federation: its own data, its CA and its invitation. It has no site yet."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from fedunlearn.data.dataset import Dataset
from fedunlearn.data.holdout import hold_out, with_reference
from fedunlearn.data.sources import check_usable, read_dataset
from fedunlearn.data.summary import announce
from fedunlearn.deployment import invitation
from fedunlearn.deployment.address import Address
from fedunlearn.deployment.authority import create_authority
from fedunlearn.deployment.post import Post
from fedunlearn.errors import BadInput
from fedunlearn.progress import Reporter
from fedunlearn.settings import Settings
from fedunlearn.store.atomic import write_atomically
from fedunlearn.store.creation import check_free, creating
from fedunlearn.store.federation import Federation, exists
from fedunlearn.store.signing import Signer
from fedunlearn.store.state import DEPLOYMENT


def found(directory: Path, address: Address, settings: Settings, report: Reporter) -> Path:
    """Return the invitation's file."""
    if exists(directory):
        raise BadInput(f"{directory} already holds a federation.")
    check_free(directory)
    dataset = _for_the_server(read_dataset(settings, near=directory, report=report), settings)
    check_usable(dataset, settings, needs_train=False)
    # Here the reference set really leaves the machine, so only a published set gives one unasked.
    dataset = with_reference(replace(dataset, public=settings.is_published), settings.seed)
    with creating(directory, settings, dataset, [], str(address)):
        (folder := Post(directory).folder).mkdir(mode=0o700)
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
        write_atomically(directory / invitation.FILE, document.to_bytes())
    with (federation := Federation(directory)).lock():
        federation.settle()
    announce(dataset, report)
    return directory / invitation.FILE


def _for_the_server(dataset: Dataset, settings: Settings) -> Dataset:
    """The server trains nothing. Without a validation split, all of its images are for checks."""
    if "validation" not in dataset.splits:
        splits = np.where(dataset.splits == "train", "validation", dataset.splits)
        dataset = replace(dataset, splits=splits)
    reference = settings.holdout.reference
    return hold_out(dataset, {"reference": reference, "test": (1 - reference) / 2}, of="validation")
