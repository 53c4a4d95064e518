"""Serves the requests that deployed sites file, in order, and tries failed ones again."""

import time
from collections.abc import Collection

from fedunlearn.errors import one_line
from fedunlearn.job import Forget, Plan
from fedunlearn.receipt import Receipt
from fedunlearn.request import Request
from server.inquiries import Inquiries, tell
from server.requests import serve_request
from server.run import Run

FIRST_PAUSE, LONGEST_PAUSE = 10.0, 3600.0


class Inbox:
    """It holds the federation's lock only while it writes, or serves a request."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._retries: dict[str, tuple[float, float]] = {}
        """For a request that failed: when to try again, and the pause after that."""
        self._inquiries = Inquiries()

    def attend(
        self, run: Run, *, skipped: Collection[str] = (), patient: bool = True
    ) -> list[Receipt]:
        """Ask the sites, and serve all that is due, in the ledger's order.

        Unless `patient`, a request that failed is tried again at once.
        """
        if not patient:
            self._retries.clear()
        self._inquiries.ask(run, set(run.state.active) - set(skipped))
        receipts = []
        while request := self._next(run):
            if receipt := self._serve(run, request):
                receipts.append(receipt)
            self._inquiries.ask(run, [request.client])
        return receipts

    def deliver(self, run: Run) -> None:
        self._inquiries.ask(run, [])

    def _next(self, run: Run) -> Request | None:
        """A request that has a receipt was refused, and waits for the operator."""
        state, now = run.state, time.monotonic()
        due = [
            request
            for request in state.open_requests
            if request.id in state.filed_by_site and request.id not in state.receipts
            if self._retries.get(request.id, (now,))[0] <= now
        ]
        connected = run.link.connected() if due else {}
        return next((request for request in due if request.client in connected), None)

    def _serve(self, run: Run, request: Request) -> Receipt | None:
        with run.federation.lock():
            try:
                receipt = serve_request(run, Forget(request=request, **dict(self._plan)))
            except Exception as error:
                pause = self._retries.get(request.id, (0, FIRST_PAUSE))[1]
                self._retries[request.id] = time.monotonic() + pause, min(2 * pause, LONGEST_PAUSE)
                tell(run, request, f"failed, and will be tried again: {one_line(error)}")
                return None
        tell(run, request, f"is {receipt.status}: {receipt.verdict}.")
        return receipt
