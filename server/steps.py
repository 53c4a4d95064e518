"""Carries out a job, step by step."""

from flwr.serverapp import Grid

from fedunlearn.flower.link import MOST_AT_ONCE, Link
from fedunlearn.flower.seating import seat_simulated
from fedunlearn.job import Collect, Forget, Job, Retrain, Serve, Train
from fedunlearn.methods import find_method
from fedunlearn.progress import Issued, Reporter
from fedunlearn.receipt import Receipt
from fedunlearn.simulation.resources import Actors, this_machine
from fedunlearn.store.federation import Federation
from server.inbox import Inbox
from server.requests import serve_requests, try_out
from server.retraining import retrain
from server.rounds import train
from server.run import Run


def simulate(job: Job, federation: Federation, grid: Grid, report: Reporter) -> list[Receipt]:
    """Carry out a job on simulated nodes. The command that asked for it holds the lock."""
    federation.is_locked_by_parent = True
    nodes = seat_simulated(grid, federation.state.clients)
    # Two messages for each actor, so that none waits for the server.
    actors = Actors.on(this_machine(), job.runtime, busy=len(nodes)).count
    window = job.runtime.wave or (MOST_AT_ONCE if job.runtime.ray_address else 2 * actors)
    link = Link(
        grid,
        lambda: nodes,
        timeout=job.runtime.timeout,
        window=window,
        pause=0.02,
        is_withdrawn=federation.has_withdrawn,
    )
    return carry_out(job, Run(federation, link, job.runtime, report))


def carry_out(job: Job, run: Run, inbox: Inbox | None = None) -> list[Receipt]:
    """Only a deployment has an inbox."""
    receipts = []
    for step in job.steps:
        issued = []
        match step:
            case Train():
                train(run, step.rounds, inbox)
            case Forget():
                issued = _forget(run, step, inbox)
            case Retrain():
                issued = retrain(run, step.without, lambda: inbox and inbox.attend(run))
            case Collect() if inbox:
                inbox.retry_now()
                issued = inbox.attend(run)
                if inbox.waits_for_retraining(run):
                    issued = retrain(run, [], lambda: None)
            case Collect() | Serve():
                raise ValueError(f"the step {step.step} is for a deployment's server")
        if inbox and any(not receipt.dry_run for receipt in issued):
            inbox.deliver(run)
        for receipt in issued:
            run.report(Issued(receipt=receipt))
        receipts += issued
    return receipts


def _forget(run: Run, step: Forget, inbox: Inbox | None) -> list[Receipt]:
    """Return a receipt for each request that is not settled, and for no other."""
    if not step.dry_run:
        run.federation.file_requests(*step.requests)
        run.federation.settle()
    if not (step := step.unsettled(run.state)).requests:
        return []
    if step.dry_run:
        return try_out(run, step)
    if find_method(step.method).exact:
        receipts = retrain(run, [], lambda: inbox and inbox.attend(run), step)
        return receipts[: len(step.requests)]
    return serve_requests(run, step)
