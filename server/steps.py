"""Carries out a job, step by step."""

from flwr.serverapp import Grid

from fedunlearn.flower.link import seat_simulated
from fedunlearn.job import Job, Train
from fedunlearn.progress import Issued, Reporter
from fedunlearn.receipt import Receipt
from fedunlearn.store.federation import Federation
from server.requests import serve_request
from server.rounds import train
from server.run import Run


def carry_out(job: Job, federation: Federation, grid: Grid, report: Reporter) -> list[Receipt]:
    """The caller holds the federation's lock."""
    run = Run(federation, grid, seat_simulated(grid, federation.state.clients), job.runtime, report)
    receipts = []
    for step in job.steps:
        if isinstance(step, Train):
            train(run, step.rounds)
        else:
            receipts.append(serve_request(run, step))
            report(Issued(receipt=receipts[-1]))
    return receipts
