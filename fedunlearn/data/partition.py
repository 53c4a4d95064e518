"""Deals training records to clients. A patient's records always stay together."""

import numpy as np

from fedunlearn.data.dataset import Dataset
from fedunlearn.data.records import Integers, Records
from fedunlearn.errors import BadInput
from fedunlearn.formatting import natural_order
from fedunlearn.randomness import stream
from fedunlearn.settings import Settings


def assign_clients(train: Dataset, settings: Settings) -> tuple[list[str], Integers]:
    """Return the clients' names and, for each training record, its client's place among them."""
    if (train.clients != "").all():
        names = sorted(set(train.clients.tolist()), key=natural_order)
        if "clients" in settings.model_fields_set and settings.clients != len(names):
            raise BadInput(f"The data names {len(names)} clients, not {settings.clients}.")
        place = {name: index for index, name in enumerate(names)}
        return names, np.array([place[name] for name in train.clients])
    client_of = _assign(train.records, settings)
    return [f"client-{index}" for index in range(settings.clients)], client_of


def _assign(train: Records, settings: Settings) -> Integers:
    rng = stream(settings.seed, "partition")
    _, first, patient_of, sizes = np.unique(
        train.patients, return_index=True, return_inverse=True, return_counts=True
    )
    if settings.clients > len(sizes):
        raise BadInput(f"{len(sizes)} patients or records cannot fill {settings.clients} clients.")

    iid = settings.partition.kind == "iid"
    pile_of = np.zeros_like(first) if iid else train.labels[first]
    client_of = np.empty_like(first)
    for pile in np.unique(pile_of):
        patients = rng.permutation(np.flatnonzero(pile_of == pile))
        ones = np.ones(settings.clients)
        shares = ones / len(ones) if iid else rng.dirichlet(settings.partition.alpha * ones)
        middles = (np.cumsum(sizes[patients]) - sizes[patients] / 2) / sizes[patients].sum()
        client_of[patients] = np.searchsorted(np.cumsum(shares)[:-1], middles)
    return client_of[patient_of]
