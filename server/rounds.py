"""Trains up to a total number of rounds. Each round is committed, so a crash costs at most one."""

import time

from fedunlearn.errors import Failure
from fedunlearn.progress import Notice, Progress
from fedunlearn.store.events import Trained
from fedunlearn.units import percent
from server.inbox import Inbox
from server.run import Run
from server.updates import announce_disk_cost, store_updates
from strategies.checked import CheckedStrategy


def train(run: Run, total: int, inbox: Inbox | None = None) -> None:
    """A deployment serves its sites' requests between rounds."""
    federation = run.federation
    federation.plan(total)
    rounds = range(run.state.round + 1, total + 1)
    weights = run.current_weights()
    if run.state.has_every_update and rounds:
        announce_disk_cost(run, weights, len(rounds))
    run.report(Progress(task="Training", done=run.state.round, total=total))
    for server_round in rounds:
        if not run.roster.active:
            raise Failure("Every client has withdrawn or lost its key; there is nobody to train.")
        started, optimizer = time.perf_counter(), federation.load_optimizer(run.state.optimizer)
        result = CheckedStrategy(run.roster, weights, optimizer).run_round(server_round)
        start, weights, results = weights, result.weights, result.updates
        updates = store_updates(federation, server_round, start, results) if results else None
        correct = run.validate(weights)
        accuracy = float(correct.mean()) if len(correct) else None
        checkpoint = federation.checkpoints.save(weights, f"round-{server_round:04}")
        federation.record(
            Trained(
                round=server_round,
                model=checkpoint,
                seconds=time.perf_counter() - started,
                val_accuracy=accuracy,
                val_correct=run.to_digits(correct),
                classes=result.classes,
                dropped=result.dropped,
                updates=updates,
                optimizer=federation.save_optimizer(result.optimizer),
            )
        )
        federation.settle()
        for note in result.notes:
            run.report(Notice(text=note))
        detail = f"validation accuracy {percent(accuracy)}"
        run.report(Progress(task="Training", done=server_round, total=total, detail=detail))
        if inbox:
            inbox.attend(run, skipped=result.without_filings)
            while inbox.retrain_if_due(run):
                inbox.attend(run)
            weights = run.current_weights()
    run.record_test_score()
