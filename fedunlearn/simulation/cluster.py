"""The Ray cluster on which a simulation's clients run: a private one, or the user's."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from subprocess import Popen

from fedunlearn.deployment.address import Address
from fedunlearn.processes.isolation import free_port, isolated
from fedunlearn.processes.starting import await_start, is_listening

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
    """Flower would start Ray only after its own start. Started here, the two overlap."""
    if given:
        yield Cluster(Address.of(given))
        return
    address, log = Address("127.0.0.1", free_port()), folder / "ray.log"
    command = [sys.executable, "-P", "-c", HEAD, cpus]
    variables = VARIABLES | {"RAY_GCS_SERVER_PORT": str(address.port)}
    with log.open("wb") as output, isolated(command, folder, output, variables=variables) as head:
        yield Cluster(address, log, head)
