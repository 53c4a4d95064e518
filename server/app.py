"""The ServerApp. It carries out a job, which comes from the CLI or from Flower's run config."""

import os
from logging import INFO, WARNING
from pathlib import Path

from flwr.app import Context
from flwr.common import log
from flwr.serverapp import Grid, ServerApp

from fedunlearn.errors import Failure, one_line
from fedunlearn.job import JOB_FILE, NEWS_FILE, Job
from fedunlearn.progress import Ended, Issued, News, Notice, Progress, Reporter, Started
from fedunlearn.receipt import Receipt
from fedunlearn.store.federation import Federation
from server.run_config import job_from

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    if folder := context.run_config["job"]:
        _work_for_cli(grid, Path(str(context.run_config["directory"])), Path(str(folder)))
        return
    with job_from(context.run_config, _log) as (federation, job):
        for receipt in _carry_out(job, federation, grid, _log):
            if receipt.status == "open":
                raise Failure(f"Request {receipt.request} is still open. {receipt.next_steps[0]}")


def _carry_out(job: Job, federation: Federation, grid: Grid, report: Reporter) -> list[Receipt]:
    # Flower holds Ray back while this module loads. Imported here, torch loads as Ray starts.
    from server.steps import carry_out

    return carry_out(job, federation, grid, report)


def _work_for_cli(grid: Grid, directory: Path, folder: Path) -> None:
    def report(news: News) -> None:
        with (folder / NEWS_FILE).open("a", encoding="utf-8") as file:
            file.write(news.model_dump_json() + "\n")

    report(Started(pid=os.getpid()))
    try:
        job = Job.model_validate_json((folder / JOB_FILE).read_bytes())
        _carry_out(job, Federation(directory), grid, report)
    except Exception as error:
        report(Ended(error=one_line(error)))
        raise
    report(Ended())


def _log(news: News) -> None:
    match news:
        case Progress():
            log(INFO, "%s %d/%d %s", news.task, news.done, news.total, news.detail)
        case Notice():
            log(WARNING, "%s", news.text)
        case Issued(receipt=receipt):
            log(INFO, "Request %s is %s: %s", receipt.request, receipt.status, receipt.verdict)
