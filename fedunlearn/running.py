"""Runs a job on a federation: in a new simulation, or on its deployed server."""

from fedunlearn.deployment.post import Post
from fedunlearn.job import Job
from fedunlearn.progress import Reporter
from fedunlearn.receipt import Receipt
from fedunlearn.simulation import launch
from fedunlearn.store.federation import Federation


def run_job(federation: Federation, job: Job, report: Reporter) -> list[Receipt]:
    """Run the job to its end, or raise. The caller holds the lock; a server takes that over."""
    if federation.state.address:
        federation.unlock()
        receipts = Post(federation.directory).send(job, report)
    else:
        receipts = launch.simulate(federation, job, report)
    federation.reload()
    return receipts
