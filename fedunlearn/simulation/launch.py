"""Has a Flower simulation carry out a job, and follows it."""

from fedunlearn.job import Job
from fedunlearn.processes.errand import Errand, Pulse
from fedunlearn.processes.isolation import isolated, workspace
from fedunlearn.processes.starting import START_SECONDS, last_error
from fedunlearn.processes.superlink import SIMULATION, superlink
from fedunlearn.progress import News, Progress, Reporter, Started
from fedunlearn.receipt import Receipt
from fedunlearn.simulation.cluster import cluster
from fedunlearn.simulation.resources import Actors, this_machine
from fedunlearn.store.federation import Federation

STARTING = "Starting Flower"


def simulate(federation: Federation, job: Job, report: Reporter) -> list[Receipt]:
    clients, directory = len(federation.state.clients), federation.directory.resolve()
    busy = clients if job.needs_every_client else 1
    actors = Actors.on(this_machine(), job.runtime, busy=busy)
    pulse = Pulse(2 * START_SECONDS)

    def pass_on(news: News) -> None:
        pulse.note(news)
        report(Progress(task=STARTING, done=1, total=1) if isinstance(news, Started) else news)

    report(Progress(task=STARTING, done=0, total=1))
    with (
        workspace() as folder,
        cluster(job.runtime.ray_address, folder, actors.count * actors.cpus) as ray,
        superlink(folder, SIMULATION, folder / "superlink.log", variables=ray.variables) as link,
    ):
        ray.await_start()
        errand, log = Errand(folder), folder / "flower.log"
        errand.begin_run(directory, job)
        command = ["flwr", *link.run_arguments({"directory": directory, "job": folder})]
        command += ["--stream", "--federation-config", actors.federation_config(clients)]
        with log.open("wb") as output, isolated(command, folder, output) as flower:
            return errand.follow(
                pass_on, lambda: flower.poll() is None and pulse(), lambda: last_error(log)
            )
