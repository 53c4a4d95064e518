"""What a deployed server does unasked: serve the sites' requests, and retrain in time."""

import time
from collections.abc import Collection
from contextlib import suppress

from fedunlearn.errors import one_line
from fedunlearn.methods import find_method
from fedunlearn.progress import Notice
from fedunlearn.receipt import Receipt
from fedunlearn.request import Request
from fedunlearn.runtime.job import Forget, Plan
from fedunlearn.store.lock import Busy
from server import retraining, ridge
from server.context import ServerContext
from server.polling import Poller, tell
from server.requests import serve_requests
from strategies.retrain import Paused

FIRST_PAUSE, MAX_PAUSE = 10.0, 3600.0
RETRAINING = "retraining"


class RequestQueue:
    """It holds the federation's lock only while it writes, or serves a request."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._retries: dict[str, tuple[float, float]] = {}
        """For a request or the retraining, if it failed: when to try again, and the next pause."""
        self._poller = Poller()

    def poll(self, server: ServerContext, *, skipped: Collection[str] = ()) -> list[Receipt]:
        """Ask the sites, and serve what they have filed, in the ledger's order."""
        server.federation.yield_lock()
        self._poller.ask(
            server, set(server.state.active) - set(skipped) | self._poller.unheard(server)
        )
        before, receipts = server.state.summary_head, []
        # Those that come meanwhile wait for the next call, so that a retraining gets its turn.
        waiting = {request.id for request in server.state.open_requests}
        while requests := self._next(server, waiting):
            receipts += self._serve(server, requests)
            self._poller.ask(server, [requests[0].client])
        if server.state.summary_head != before:
            self.deliver(server)
        return receipts

    def poll_new_sites(self, server: ServerContext) -> None:
        """Poll the sites that are new to this server, before a job relies on its ledger."""
        self._poller.ask(server, self._poller.unheard(server))

    def deliver(self, server: ServerContext) -> None:
        """Hand out new receipts, and the ledger's summary, which has classes erased everywhere."""
        self._poller.ask(server, self._poller.outdated(server))

    def retry_now(self) -> None:
        self._retries.clear()

    def retrain_if_due(self, server: ServerContext) -> bool:
        """Take one step of a retraining that is due, and say whether there was one to take."""
        if is_ridge := server.state.settings.is_ridge:
            is_due = ridge.can_catch_up(server, beside=self._filed_by_sites(server))
        else:
            is_due = self.waits_for_retraining(server) or retraining.is_due(server.state)
        if not (is_due and self._may_try(RETRAINING)):
            return False
        if not server.state.retraining:
            server.report(Notice(text="Retraining, to make the outstanding requests exact."))
        try:
            receipts = ridge.catch_up(server) if is_ridge else retraining.advance(server)
        except Exception as error:
            self._put_off(RETRAINING)
            cause = f"The retraining failed, and will be tried again: {one_line(error)}"
            if isinstance(error, Paused):
                cause = f"{error} It goes on once they are back. {retraining.way_on(error)}"
            server.report(Notice(text=cause))
            return False
        self._retries.pop(RETRAINING, None)
        if receipts is not None:
            exact = sum(receipt.verdict == "exact" for receipt in receipts)
            server.report(Notice(text=f"Retrained; {exact} requests are now exact."))
            self.retry_now()
            with suppress(Busy):  # the next poll delivers them
                self.deliver(server)
        return True

    def waits_for_retraining(self, server: ServerContext) -> bool:
        """Whether there are requests that this server serves by retraining, and in no other way."""
        is_only_way = find_method(self._plan.method).exact or not server.state.round
        is_slow = not server.state.settings.is_ridge
        return is_only_way and is_slow and bool(self._filed_by_sites(server))

    def _filed_by_sites(self, server: ServerContext) -> list[Request]:
        """List the sites' requests that have no receipt. A refused one awaits the retraining."""
        state = server.state
        unanswered = state.filed_by_site - {*state.receipts, *state.reopened}
        return [request for request in state.open_requests if request.id in unanswered]

    def _next(self, server: ServerContext, among: Collection[str]) -> list[Request]:
        """Return the first request that can be served, with the patients filed together with it."""
        if self.waits_for_retraining(server):
            return []
        due = [r for r in self._filed_by_sites(server) if r.id in among and self._may_try(r.id)]
        connected = server.transport.connected() if due else {}
        alone = ["client"] if server.state.settings.is_ridge else []
        first = next((r for r in due if r.client in connected or r.kind in alone), None)
        if first is None or first.kind != "patient":
            return [first] if first else []
        return [
            r for r in due if (r.client, r.kind, r.filed) == (first.client, "patient", first.filed)
        ]

    def _serve(self, server: ServerContext, requests: list[Request]) -> list[Receipt]:
        with server.federation.lock():
            try:
                step = Forget(requests=requests, **dict(self._plan))
                if server.state.settings.is_ridge:
                    receipts = ridge.forget(server, step)
                else:
                    receipts = serve_requests(server, step, can_wait=True)
            except Exception as error:
                for request in requests:
                    self._put_off(request.id)
                    tell(server, request, f"will be tried again: {one_line(error)}")
                return []
        for request, receipt in zip(requests, receipts, strict=True):
            tell(server, request, f"is {receipt.status}: {receipt.verdict}.")
        return receipts

    def _may_try(self, name: str) -> bool:
        return name not in self._retries or self._retries[name][0] <= time.monotonic()

    def _put_off(self, name: str) -> None:
        pause = self._retries.get(name, (0, FIRST_PAUSE))[1]
        self._retries[name] = time.monotonic() + pause, min(2 * pause, MAX_PAUSE)
