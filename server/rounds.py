"""Trains up to a total number of rounds. Each round is committed, so a crash costs at most one."""

import time

from fedunlearn.errors import Failure
from fedunlearn.formatting import percent
from fedunlearn.progress import Notice, Progress
from fedunlearn.store.events import Trained
from server.context import ServerContext
from server.evaluation import evaluate_at_sites
from server.queue import RequestQueue
from server.storage import announce_disk_cost, store_updates
from strategies.checked import CheckedStrategy


def train(server: ServerContext, total: int, queue: RequestQueue | None = None) -> None:
    """Train up to `total` rounds. A deployment serves its sites' requests between them."""
    federation = server.federation
    federation.plan(total)
    rounds = range(server.state.round + 1, total + 1)
    weights = server.current_weights()
    if server.state.has_every_update and rounds:
        announce_disk_cost(server, weights, len(rounds))
    server.report(Progress(task="Training", done=server.state.round, total=total))
    for server_round in rounds:
        if not server.manager.active:
            raise Failure("Every client has withdrawn or lost its key; there is nobody to train.")
        started, optimizer = time.perf_counter(), federation.load_optimizer(server.state.optimizer)
        result = CheckedStrategy(server.manager, weights, optimizer).run_round(server_round)
        start, weights, results = weights, result.weights, result.updates
        updates = store_updates(federation, server_round, start, results) if results else None
        metrics, correct = server.round_metrics(weights, result.loss)
        checkpoint = federation.checkpoints.save(weights, f"round-{server_round:04}")
        federation.record(
            Trained(
                round=server_round,
                model=checkpoint,
                seconds=time.perf_counter() - started,
                val_accuracy=metrics.val_accuracy,
                metrics=metrics,
                evaluators=result.evaluators,
                val_correct=server.to_digits(correct),
                classes=result.classes,
                dropped=result.dropped,
                updates=updates,
                optimizer=federation.save_optimizer(result.optimizer),
            )
        )
        federation.reconcile()
        for note in result.notes:
            server.report(Notice(text=note))
        detail = f"validation accuracy {percent(metrics.val_accuracy)}"
        detail += f", balanced {percent(metrics.val_balanced_accuracy)}"
        server.report(Progress(task="Training", done=server_round, total=total, detail=detail))
        if queue:
            queue.poll(server, skipped=result.without_filings)
            while queue.retrain_if_due(server):
                queue.poll(server)
            weights = server.current_weights()
    server.record_test_score()
    evaluate_at_sites(server)
