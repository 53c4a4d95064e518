"""What each client changed in each round, for a federation that has `store-updates`."""

import shutil
from collections.abc import Iterator, Mapping

import torch

from fedunlearn.data.records import Floats
from fedunlearn.errors import Failure
from fedunlearn.methods.fedrecovery import Round
from fedunlearn.progress import Notice
from fedunlearn.store.events import Updates
from fedunlearn.store.federation import Federation
from fedunlearn.weights import Weights, parameter_vector
from server.run import Run

LARGEST = torch.finfo(torch.float16).max


def announce_disk_cost(run: Run, weights: Weights, rounds: int) -> None:
    clients = max(1, round(run.state.settings.training.fraction * len(run.state.active)))
    size = 2 * len(parameter_vector(weights)) * clients * rounds
    free = shutil.disk_usage(run.federation.directory).free
    cost = f"store-updates will write {size / 1e6:,.0f} MB; {free / 1e6:,.0f} MB is free."
    if size > free:
        raise Failure(cost)
    run.report(Notice(text=cost))


def store_updates(
    federation: Federation,
    server_round: int,
    start: Weights,
    results: Mapping[str, tuple[Weights, int]],
) -> Updates:
    """Save what each client changed in a round, in half precision."""
    origin = parameter_vector(start)
    changes = {
        str(place): _halved(parameter_vector(weights) - origin)
        for place, (weights, _) in enumerate(results.values())
    }
    return Updates(
        file=federation.updates.save(changes, f"round-{server_round:04}"),
        records={client: count for client, (_, count) in results.items()},
    )


def stored_updates(federation: Federation) -> Iterator[Round]:
    for stored in federation.state.updates:
        changes, clients = federation.updates.load(stored.file), stored.records.items()
        yield {name: (changes[str(place)], n) for place, (name, n) in enumerate(clients)}


def _halved(change: Floats) -> Floats:
    """By torch, which is many times as fast as NumPy at it."""
    return torch.from_numpy(change).clamp_(-LARGEST, LARGEST).half().numpy()
