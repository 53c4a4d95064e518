"""Has a Flower simulation carry out a job, and follows it."""

from fedunlearn.job import Job
from fedunlearn.processes.errand import Errand, Pulse
from fedunlearn.processes.isolation import isolated, workspace
from fedunlearn.processes.superlink import SIMULATION, START_SECONDS, last_error, superlink
from fedunlearn.progress import News, Progress, Reporter, Started
from fedunlearn.receipt import Receipt
from fedunlearn.simulation.resources import federation_config, this_machine
from fedunlearn.store.federation import Federation

STARTING = "Starting Flower"


def simulate(federation: Federation, job: Job, report: Reporter) -> list[Receipt]:
    clients, directory = len(federation.state.clients), federation.directory.resolve()
    busy = clients if job.needs_every_client else 1
    resources = federation_config(job.runtime, this_machine(), clients=clients, busy=busy)
    pulse = Pulse(2 * START_SECONDS)

    def pass_on(news: News) -> None:
        pulse.note(news)
        report(Progress(task=STARTING, done=1, total=1) if isinstance(news, Started) else news)

    report(Progress(task=STARTING, done=0, total=1))
    with workspace() as folder, superlink(folder, SIMULATION, folder / "superlink.log") as link:
        errand, log = Errand(folder), folder / "flower.log"
        errand.federation.symlink_to(directory)
        errand.post(job)
        command = ["flwr", *link.run_arguments({"directory": directory, "job": folder})]
        command += ["--stream", "--federation-config", resources]
        with log.open("wb") as output, isolated(command, folder, output) as flower:
            return errand.follow(
                pass_on, lambda: flower.poll() is None and pulse(), lambda: last_error(log)
            )
