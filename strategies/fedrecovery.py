"""Take the requester's share out of the stored updates. No client has to do anything."""

import time

from fedunlearn.methods import fedrecovery
from fedunlearn.randomness import stream
from strategies.assignment import Assignment, Candidate


def answer(assignment: Assignment) -> Candidate:
    started, client = time.perf_counter(), assignment.request.client
    weights = fedrecovery.recover(
        assignment.weights,
        assignment.archive.updates(),
        client,
        assignment.settings_as(fedrecovery.Settings),
        stream(assignment.roster.seed, "fedrecovery", client),
    )
    return Candidate(weights, time.perf_counter() - started)
