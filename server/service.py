"""A deployment's one long run. It does the operator's jobs, and between them the sites'."""

import time
from contextlib import suppress

from flwr.serverapp import Grid

from fedunlearn.federation.held_out import erase_held_out
from fedunlearn.flower.transport import MAX_IN_FLIGHT, Transport, resolve_enrolled_nodes
from fedunlearn.progress import Notice, Reporter
from fedunlearn.runtime.channel import JobQueue
from fedunlearn.runtime.job import Collect, Forget, Job, Serve
from fedunlearn.settings import Runtime
from fedunlearn.store.federation import StoredFederation
from fedunlearn.store.lock import Busy
from server.context import ServerContext
from server.queue import RequestQueue
from server.requests import close_covered
from server.steps import carry_out

CONNECT_SECONDS, IDLE_SECONDS = 30.0, 0.25


class Service:
    def __init__(
        self,
        federation: StoredFederation,
        grid: Grid,
        step: Serve,
        runtime: Runtime,
        report: Reporter,
    ) -> None:
        self._federation = federation
        self._jobs = JobQueue(federation.directory)
        self._interval = step.interval
        self._queue = RequestQueue(step.plan)
        self._transport = Transport(
            grid,
            self._connected,
            timeout=runtime.timeout,
            window=runtime.wave or MAX_IN_FLIGHT,
            is_withdrawn=federation.has_withdrawn,
        )
        self._server = ServerContext(federation, self._transport, runtime, report)
        self._known: list[str] = []
        self._polled: list[str] = []
        self._next_poll = 0.0

    def recover(self) -> None:
        """Finish any deletion that a killed server left undone."""
        with suppress(Busy), self._federation.lock():
            erase_held_out(self._federation)
            close_covered(self._server)
            self._federation.reconcile()

    def run_forever(self) -> None:
        self.recover()
        self._jobs.note_connected([])
        while True:
            if not self.step():
                time.sleep(IDLE_SECONDS)

    def step(self) -> bool:
        """Do the next thing that is due, and say whether there was one."""
        self._federation.refresh()
        if channel := self._jobs.next_job():
            with suppress(Exception):  # the log has it, and so has the command unless it is gone
                channel.carry_out(self.do)
        elif set(self._polled) != set(self._connected()) or time.monotonic() >= self._next_poll:
            if self._connected().keys() - self._polled:
                self._queue.retry_now()
            self._polled = list(self._known)
            self.poll()
            self._next_poll = time.monotonic() + self._interval
            # However short the interval is, a retraining gets its turn.
            self._queue.retrain_if_due(self._server)
        else:
            return self._queue.retrain_if_due(self._server)
        return True

    def poll(self) -> None:
        with suppress(Busy):  # the sites will say it again
            self._queue.poll(self._server)

    def do(self, job: Job, report: Reporter) -> None:
        with self._federation.lock():
            server = ServerContext(self._federation, self._transport, job.runtime, report)
            self._transport.timeout = job.runtime.timeout
            try:
                wanted = {step.request.client for step in job.steps if isinstance(step, Forget)}
                self._await(
                    wanted | set(server.state.active if job.needs_every_client else []), server
                )
                if not isinstance(job.steps[0], Collect):
                    self._queue.poll_new_sites(server)
                carry_out(job, server, self._queue)
            finally:
                self._transport.timeout = self._server.runtime.timeout

    def _await(self, clients: set[str], server: ServerContext) -> None:
        """Give sites that were just started a moment. The work goes on without the others."""
        deadline, expected = time.monotonic() + CONNECT_SECONDS, server.state.keys.keys() & clients
        if missing := sorted(expected - self._connected().keys()):
            server.report(Notice(text=f"Waiting for {', '.join(missing)} to connect."))
        while expected - self._connected().keys() and time.monotonic() < deadline:
            time.sleep(IDLE_SECONDS)

    def _connected(self) -> dict[str, int]:
        nodes = resolve_enrolled_nodes(self._transport.grid, self._federation.state.keys)
        if list(nodes) != self._known:
            self._known = list(nodes)
            self._jobs.note_connected(self._known)
            self._server.report(Notice(text=f"Connected: {', '.join(nodes) or 'no site'}."))
        return nodes
