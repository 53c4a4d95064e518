"""Hand the request to a centralized job, which works on every client's records at once."""

import time

from fedunlearn.evidence.triage import find_absent_classes
from fedunlearn.methods.task import Task
from strategies.context import Candidate, UnlearnContext


def answer(context: UnlearnContext) -> Candidate:
    started, manager = time.perf_counter(), context.manager
    forget, retain, unseen = context.archive.pooled(manager, context.request)
    task = Task(
        context.model.load(context.weights),
        forget=forget,
        retain=retain,
        reference=unseen,
        absent_classes=find_absent_classes(
            forget.classes, taught=retain.classes, retired=manager.retired
        ),
        seed=manager.seed,
    )
    model, _ = task.solved_by(context.method, context.method.settings(context.settings))
    note = "A centralized job did this, and read the records of every client."
    return Candidate(model.weights(), time.perf_counter() - started, notes=[note])
