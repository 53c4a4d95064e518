"""The ServerApp. It carries out a job, which comes from the CLI or from Flower's run config."""

from logging import INFO, WARNING
from pathlib import Path

from flwr.app import Context
from flwr.common import log
from flwr.serverapp import Grid, ServerApp

from fedunlearn.errors import Failure
from fedunlearn.flower.memory import importing
from fedunlearn.progress import Issued, Notice, Progress, ProgressEvent, Reporter
from fedunlearn.receipt import Receipt
from fedunlearn.runtime.channel import JobChannel
from fedunlearn.runtime.job import Job, Serve
from fedunlearn.store.federation import Federation
from server.run_config import job_from

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    if folder := context.run_config["job"]:
        channel = JobChannel(Path(str(folder)))
        directory = channel.federation.resolve()
        channel.carry_out(lambda job, report: _carry_out(job, Federation(directory), grid, report))
        return
    with job_from(context.run_config, _log) as (federation, job):
        for receipt in _carry_out(job, federation, grid, _log):
            if receipt.status == "open":
                raise Failure(f"Request {receipt.request} is still open. {receipt.next_steps[0]}")


def _carry_out(job: Job, federation: Federation, grid: Grid, report: Reporter) -> list[Receipt]:
    # Flower holds Ray back while this module loads. Imported here, torch loads as Ray starts.
    with importing():
        from server.service import Service
        from server.steps import simulate

    if isinstance(step := job.steps[0], Serve):
        Service(federation, grid, step, job.runtime, report).run_forever()
    if federation.state.address:
        raise Failure("This federation is deployed; `fedunlearn deploy start` runs its server.")
    return simulate(job, federation, grid, report)


def _log(news: ProgressEvent) -> None:
    match news:
        case Progress():
            log(INFO, "%s %d/%d %s", news.task, news.done, news.total, news.detail)
        case Notice():
            log(WARNING, "%s", news.text)
        case Issued(receipt=receipt):
            log(INFO, "Request %s is %s: %s", receipt.request, receipt.status, receipt.verdict)
