"""Take the requester's share out of the stored updates. No client has to do anything."""

import time

from fedunlearn.methods import fedrecovery
from fedunlearn.randomness import stream
from strategies.context import Candidate, UnlearnContext


def answer(context: UnlearnContext) -> Candidate:
    started, client = time.perf_counter(), context.request.client
    weights = fedrecovery.recover(
        context.weights,
        context.archive.updates(),
        client,
        context.settings_as(fedrecovery.Settings),
        stream(context.manager.seed, "fedrecovery", client),
    )
    return Candidate(weights, time.perf_counter() - started)
