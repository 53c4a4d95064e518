"""Go on training without the data, and hope that it fades."""

import time

from fedunlearn.methods import fed_finetune
from strategies.assignment import Assignment, Candidate
from strategies.checked import more_rounds


def answer(assignment: Assignment) -> Candidate:
    started, settings = time.perf_counter(), assignment.settings_as(fed_finetune.Settings)
    weights, notes = more_rounds(assignment, assignment.weights, settings.rounds, "Fine-tuning")
    return Candidate(weights, time.perf_counter() - started, notes=notes)
