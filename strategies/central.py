"""Hand the request to a centralized job, which works on every client's records at once."""

import time

from fedunlearn.methods.task import Task
from strategies.assignment import Assignment, Candidate


def answer(assignment: Assignment) -> Candidate:
    started, roster = time.perf_counter(), assignment.roster
    forget, retain, unseen = assignment.archive.pooled(roster, assignment.request)
    task = Task(
        assignment.model.load(assignment.weights),
        forget=forget,
        retain=retain,
        reference=unseen,
        gone=sorted({*roster.retired, *forget.classes_not_in(retain.classes)}),
        seed=roster.seed,
    )
    model, _ = task.solved_by(assignment.method, assignment.method.settings(assignment.settings))
    note = "A centralized job did this, and read the records of every client."
    return Candidate(model.weights(), time.perf_counter() - started, notes=[note])
