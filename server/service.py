"""A deployment's one long run. It does the operator's jobs, and between them the sites'."""

import time
from contextlib import suppress
from logging import ERROR

from flwr.common import log
from flwr.serverapp import Grid

from fedunlearn.deployment.post import Post
from fedunlearn.flower.link import MOST_AT_ONCE, Link
from fedunlearn.flower.seating import seat_enrolled
from fedunlearn.job import Forget, Job, Serve
from fedunlearn.progress import Notice, Reporter
from fedunlearn.settings import Runtime
from fedunlearn.store.federation import Federation
from fedunlearn.store.lock import Busy
from server.inbox import Inbox
from server.requests import close_covered
from server.run import Run
from server.steps import carry_out

CONNECT_SECONDS = 30.0


class Service:
    def __init__(
        self, federation: Federation, grid: Grid, step: Serve, runtime: Runtime, report: Reporter
    ) -> None:
        self._federation = federation
        self._post = Post(federation.directory)
        self._interval = step.interval
        self._inbox = Inbox(step.plan)
        self._link = Link(
            grid,
            self._connected,
            timeout=runtime.timeout,
            window=runtime.wave or MOST_AT_ONCE,
            is_withdrawn=federation.has_withdrawn,
        )
        self._run = Run(federation, self._link, runtime, report)
        self._known: list[str] = []
        self._polled: list[str] = []
        self._next_poll = 0.0

    def recover(self) -> None:
        """A server that was killed may have left a deletion undone."""
        with suppress(Busy), self._federation.lock():
            close_covered(self._run)
            self._federation.settle()

    def run_forever(self) -> None:
        self.recover()
        self._post.note_connected([])
        while True:
            if not self.step():
                time.sleep(0.3)

    def step(self) -> bool:
        """Do the next thing that is due, and say whether there was one."""
        self._federation.refresh()
        if errand := self._post.next_errand():
            try:
                errand.carry_out(self.do)
            except Exception as error:  # the command has been told, or is gone
                log(ERROR, "A job failed", exc_info=error)
        elif set(self._polled) != set(self._connected()) or time.monotonic() >= self._next_poll:
            if self._connected().keys() - self._polled:
                self._inbox.retry_now()
            self._polled = list(self._known)
            self.attend()
            self._next_poll = time.monotonic() + self._interval
            # However short the interval is, a retraining gets its turn.
            self._inbox.retrain_if_due(self._run)
        else:
            return self._inbox.retrain_if_due(self._run)
        return True

    def attend(self) -> None:
        with suppress(Busy):  # the sites will say it again
            self._inbox.attend(self._run)

    def do(self, job: Job, report: Reporter) -> None:
        with self._federation.lock():
            run = Run(self._federation, self._link, job.runtime, report)
            self._link.timeout = job.runtime.timeout
            try:
                wanted = {step.request.client for step in job.steps if isinstance(step, Forget)}
                self._await(wanted | set(run.state.active if job.needs_every_client else []), run)
                carry_out(job, run, self._inbox)
            finally:
                self._link.timeout = self._run.runtime.timeout

    def _await(self, clients: set[str], run: Run) -> None:
        """Give sites that were just started a moment. The work goes on without the others."""
        deadline, expected = time.monotonic() + CONNECT_SECONDS, run.state.keys.keys() & clients
        if missing := sorted(expected - self._connected().keys()):
            run.report(Notice(text=f"Waiting for {', '.join(missing)} to connect."))
        while expected - self._connected().keys() and time.monotonic() < deadline:
            time.sleep(0.5)

    def _connected(self) -> dict[str, int]:
        nodes = seat_enrolled(self._link.grid, self._federation.state.keys)
        if list(nodes) != self._known:
            self._known = list(nodes)
            self._post.note_connected(self._known)
            self._run.report(Notice(text=f"Connected: {', '.join(nodes) or 'no site'}."))
        return nodes
