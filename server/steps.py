"""Carries out a job, step by step."""

from flwr.serverapp import Grid

from fedunlearn.flower.link import MOST_AT_ONCE, Link
from fedunlearn.flower.seating import seat_simulated
from fedunlearn.job import Collect, Forget, Job, Serve, Train
from fedunlearn.progress import Issued, Reporter
from fedunlearn.receipt import Receipt
from fedunlearn.simulation.resources import Actors, this_machine
from fedunlearn.store.federation import Federation
from server.inbox import Inbox
from server.requests import serve_request
from server.rounds import train
from server.run import Run


def simulate(job: Job, federation: Federation, grid: Grid, report: Reporter) -> list[Receipt]:
    """The caller holds the federation's lock."""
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
                issued = [serve_request(run, step)]
                if inbox and not step.dry_run:
                    inbox.deliver(run)
            case Collect() if inbox:
                issued = inbox.attend(run, patient=False)
            case Collect() | Serve():
                raise ValueError(f"the step {step.step} is for a deployment's server")
        for receipt in issued:
            run.report(Issued(receipt=receipt))
        receipts += issued
    return receipts
