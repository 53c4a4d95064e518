"""What a deployed server does unasked: serve the sites' requests, and retrain in time."""

import time
from collections.abc import Collection

from fedunlearn.errors import one_line
from fedunlearn.job import Forget, Plan
from fedunlearn.methods import find_method
from fedunlearn.progress import Notice
from fedunlearn.receipt import Receipt
from fedunlearn.request import Request
from server import retraining
from server.inquiries import Inquiries, tell
from server.requests import serve_requests
from server.run import Run
from strategies.retrain import Paused

FIRST_PAUSE, LONGEST_PAUSE = 10.0, 3600.0
RETRAINING = "retraining"


class Inbox:
    """It holds the federation's lock only while it writes, or serves a request."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._retries: dict[str, tuple[float, float]] = {}
        """For a request or the retraining, if it failed: when to try again, and the next pause."""
        self._inquiries = Inquiries()

    def attend(self, run: Run, *, skipped: Collection[str] = ()) -> list[Receipt]:
        """Ask the sites, and serve what they have filed, in the ledger's order."""
        self._inquiries.ask(run, set(run.state.active) - set(skipped))
        before, receipts = run.state.summary_head, []
        # Those that come meanwhile wait for the next call, so that a retraining gets its turn.
        waiting = {request.id for request in run.state.open_requests}
        while requests := self._next(run, waiting):
            receipts += self._serve(run, requests)
            self._inquiries.ask(run, [requests[0].client])
        if run.state.summary_head != before:
            self.deliver(run)
        return receipts

    def deliver(self, run: Run) -> None:
        """Hand out new receipts, and the ledger's summary, which has classes erased everywhere."""
        self._inquiries.ask(run, self._inquiries.outdated(run))

    def retry_now(self) -> None:
        self._retries.clear()

    def retrain_if_due(self, run: Run) -> bool:
        """Take one step of a retraining that is due, and say whether there was one to take."""
        is_due = self.waits_for_retraining(run) or retraining.is_due(run.state)
        if not (is_due and self._may_try(RETRAINING)):
            return False
        if not run.state.retraining:
            run.report(Notice(text="Retraining, to make the outstanding requests exact."))
        try:
            receipts = retraining.advance(run)
        except Exception as error:
            self._put_off(RETRAINING)
            cause = f"The retraining failed, and will be tried again: {one_line(error)}"
            if isinstance(error, Paused):
                cause = f"{error} It goes on once they are back. {retraining.way_on(error)}"
            run.report(Notice(text=cause))
            return False
        self._retries.pop(RETRAINING, None)
        if receipts is not None:
            run.report(Notice(text=f"Retrained; {len(receipts)} requests are now exact."))
            self.retry_now()
            self.deliver(run)
        return True

    def waits_for_retraining(self, run: Run) -> bool:
        """Whether there are requests that this server serves by retraining, and in no other way."""
        is_only_way = find_method(self._plan.method).exact or not run.state.round
        return is_only_way and bool(self._filed_by_sites(run))

    def _filed_by_sites(self, run: Run) -> list[Request]:
        """A request that has a receipt was refused, and waits for the retraining."""
        state = run.state
        answered = {*state.receipts, *state.reopened}
        return [r for r in state.open_requests if r.id in state.filed_by_site - answered]

    def _next(self, run: Run, among: Collection[str]) -> list[Request]:
        """Return the first request that can be served, with the patients filed together with it."""
        if self.waits_for_retraining(run):
            return []
        due = [r for r in self._filed_by_sites(run) if r.id in among and self._may_try(r.id)]
        connected = run.link.connected() if due else {}
        first = next((request for request in due if request.client in connected), None)
        if first is None or first.kind != "patient":
            return [first] if first else []
        return [
            r for r in due if (r.client, r.kind, r.filed) == (first.client, "patient", first.filed)
        ]

    def _serve(self, run: Run, requests: list[Request]) -> list[Receipt]:
        with run.federation.lock():
            try:
                step = Forget(requests=requests, **dict(self._plan))
                receipts = serve_requests(run, step, can_wait=True)
            except Exception as error:
                for request in requests:
                    self._put_off(request.id)
                    tell(run, request, f"will be tried again: {one_line(error)}")
                return []
        for request, receipt in zip(requests, receipts, strict=True):
            tell(run, request, f"is {receipt.status}: {receipt.verdict}.")
        return receipts

    def _may_try(self, name: str) -> bool:
        return name not in self._retries or self._retries[name][0] <= time.monotonic()

    def _put_off(self, name: str) -> None:
        pause = self._retries.get(name, (0, FIRST_PAUSE))[1]
        self._retries[name] = time.monotonic() + pause, min(2 * pause, LONGEST_PAUSE)
