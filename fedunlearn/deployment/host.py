"""What `deploy start` runs: the SuperLink, the proxy, and the ServerApp's one long run."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from fedunlearn.deployment import tls
from fedunlearn.deployment.pickup import serving_pickups
from fedunlearn.errors import BadInput
from fedunlearn.progress import Notice, ProgressEvent, Reporter, Started
from fedunlearn.runtime.address import Address
from fedunlearn.runtime.channel import JobChannel, JobQueue, Liveness
from fedunlearn.runtime.job import Job
from fedunlearn.runtime.processes import START_SECONDS, last_error, workspace
from fedunlearn.runtime.superlink import SuperLink, superlink
from fedunlearn.schema import digest_of
from fedunlearn.store.federation import StoredFederation
from fedunlearn.store.lock import Busy, locked

VARIABLES = {"FLWR_LOG_LEVEL": "WARNING"}  # Flower would log each site's every poll


def host(federation: StoredFederation, listen: Address | None, job: Job, report: Reporter) -> None:
    """Run until interrupted. If any part dies, all are ended, and this raises."""
    if not tls.can_limit_connections():
        report(Notice(text=tls.NO_LIMITS))
    if federation.rollbacks:
        raise BadInput(federation.rollback_notice)
    address, jobs = Address.of(str(federation.state.address)), JobQueue(federation.directory)
    with ExitStack() as stack:
        stack.enter_context(_only_server(jobs, federation.directory))
        folder = stack.enter_context(workspace())
        credentials = tls.superlink_credentials(jobs.folder, folder)
        flags = ["--enable-supernode-auth", "--disable-runtime-dependency-installation"]
        flags += [f"--ssl-ca-certfile={credentials.authority}", f"--ssl-keyfile={credentials.key}"]
        flags += [f"--ssl-certfile={credentials.certificate}"]
        link = stack.enter_context(
            superlink(folder, flags, jobs.log, authority=credentials.authority, variables=VARIABLES)
        )
        channel, liveness, keyring = JobChannel(folder), Liveness(START_SECONDS), _Keyring(link)
        channel.begin_run(federation.directory, job)
        link.ask(*link.run_arguments({"job": folder}))
        keyring.match(federation)
        listen, file = listen or address.listening, jobs.folder / "nginx.conf"
        pickups = stack.enter_context(serving_pickups(federation.directory))
        certificate = tls.ServerCertificate(jobs.folder, address.host, folder)
        nginx = stack.enter_context(
            tls.proxy(
                listen, link.port, pickups, certificate, file=file, folder=folder, log=jobs.log
            )
        )

        def pass_on(event: ProgressEvent) -> None:
            liveness.note(event)
            serving = f"Serving {federation.directory} at {address}. Ctrl-C stops the server."
            report(Notice(text=serving) if isinstance(event, Started) else event)

        def is_alive() -> bool:
            if alive := link.process.poll() is None and nginx.process.poll() is None and liveness():
                keyring.match(federation)
                nginx.renew_if_due()
            return alive

        channel.follow(pass_on, is_alive, lambda: f"see {jobs.log}. {last_error(jobs.log)}")


@contextmanager
def _only_server(jobs: JobQueue, directory: Path) -> Iterator[None]:
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(jobs.folder))
        except Busy:
            raise BadInput(f"The server of {directory} is running already.") from None
        jobs.clear()
        if jobs.log.exists():
            jobs.log.replace(jobs.log.with_suffix(".old.log"))
        yield


class _Keyring:
    """The SuperLink forgets its keys when it ends, so none outlives its revocation."""

    def __init__(self, link: SuperLink) -> None:
        self._link = link
        self._nodes: dict[str, int] = {}

    def match(self, federation: StoredFederation) -> None:
        federation.refresh()
        wanted = set(federation.state.keys.values())
        for key in self._nodes.keys() - wanted:
            self._link.ask("supernode", "unregister", self._nodes.pop(key))
        if new := sorted(wanted - self._nodes.keys()):
            with ThreadPoolExecutor(4) as pool:
                self._nodes |= zip(new, pool.map(self._register, new), strict=True)

    def _register(self, key: str) -> int:
        (file := self._link.folder / f"{digest_of(key)}.pub").write_text(key)
        return int(self._link.ask("supernode", "register", file)["node-id"])
