"""Go on training without the data, and hope that it fades."""

import time

from fedunlearn.methods import fed_finetune
from strategies.checked import more_rounds
from strategies.context import Candidate, UnlearnContext


def answer(context: UnlearnContext) -> Candidate:
    started, settings = time.perf_counter(), context.settings_as(fed_finetune.Settings)
    weights, notes = more_rounds(context, context.weights, settings.rounds, "Fine-tuning")
    return Candidate(weights, time.perf_counter() - started, notes=notes)
