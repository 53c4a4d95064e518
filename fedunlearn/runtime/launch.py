"""Runs a job on a federation: in a new simulation on Ray, or on its deployed server."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from subprocess import Popen

from fedunlearn.progress import Progress, ProgressEvent, Reporter, Started
from fedunlearn.receipt import Receipt
from fedunlearn.runtime.address import Address
from fedunlearn.runtime.channel import JobChannel, JobQueue, Liveness
from fedunlearn.runtime.job import Job
from fedunlearn.runtime.processes import (
    START_SECONDS,
    await_start,
    free_port,
    is_listening,
    isolated,
    last_error,
    workspace,
)
from fedunlearn.runtime.resources import Actors, this_machine
from fedunlearn.runtime.superlink import SIMULATION, superlink
from fedunlearn.store.federation import Federation

STARTING = "Starting Flower"
# Not `ray start`, which also opens a port through which anyone could run code.
HEAD = (
    "import ray, signal, sys; "
    "ray.init('local', num_cpus=int(sys.argv[1]), include_dashboard=False, log_to_driver=False); "
    "signal.pause()"
)
VARIABLES = {
    # Flower's actors cannot use the workers that Ray would start ahead.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # An actor imports these while the server does, and not only once its first message has come.
    "RAY_preload_python_modules": "clients.loader",
}


def run_job(federation: Federation, job: Job, report: Reporter) -> list[Receipt]:
    """Run the job to its end, or raise. The caller holds the lock; a server takes that over."""
    if federation.state.address:
        federation.unlock()
        receipts = JobQueue(federation.directory).send(job, report)
    else:
        receipts = simulate(federation, job, report)
    federation.reload()
    return receipts


def simulate(federation: Federation, job: Job, report: Reporter) -> list[Receipt]:
    clients, directory = len(federation.state.clients), federation.directory.resolve()
    busy = clients if job.needs_every_client else 1
    actors = Actors.on(this_machine(), job.runtime, busy=busy)
    liveness = Liveness(2 * START_SECONDS)

    def pass_on(news: ProgressEvent) -> None:
        liveness.note(news)
        report(Progress(task=STARTING, done=1, total=1) if isinstance(news, Started) else news)

    report(Progress(task=STARTING, done=0, total=1))
    with (
        workspace() as folder,
        cluster(job.runtime.ray_address, folder, actors.count * actors.cpus) as ray,
        superlink(folder, SIMULATION, folder / "superlink.log", variables=ray.variables) as link,
    ):
        ray.await_start()
        channel, log = JobChannel(folder), folder / "flower.log"
        channel.begin_run(directory, job)
        command = ["flwr", *link.run_arguments({"directory": directory, "job": folder})]
        command += ["--stream", "--federation-config", actors.federation_config(clients)]
        with log.open("wb") as output, isolated(command, folder, output) as flower:
            return channel.follow(
                pass_on, lambda: flower.poll() is None and liveness(), lambda: last_error(log)
            )


@dataclass(frozen=True)
class Cluster:
    address: Address
    log: Path | None = None
    head: Popen[bytes] | None = None

    def await_start(self) -> None:
        if self.head and self.log:
            await_start(lambda: is_listening(self.address), self.head, "Ray", self.log)

    @property
    def variables(self) -> dict[str, str]:
        """What makes Flower's simulation join it."""
        spread = {} if self.address.is_loopback else {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}
        return {"RAY_ADDRESS": str(self.address), **spread}


@contextmanager
def cluster(given: str | None, folder: Path, cpus: int) -> Iterator[Cluster]:
    """Start a private Ray, unless one is `given`. Started here, it overlaps Flower's start."""
    if given:
        yield Cluster(Address.of(given))
        return
    address, log = Address("127.0.0.1", free_port()), folder / "ray.log"
    command = [sys.executable, "-P", "-c", HEAD, cpus]
    variables = VARIABLES | {"RAY_GCS_SERVER_PORT": str(address.port)}
    with log.open("wb") as output, isolated(command, folder, output, variables=variables) as head:
        yield Cluster(address, log, head)
