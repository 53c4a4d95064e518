"""Asks deployed sites for new requests and hands them receipts, and records both."""

from collections.abc import Iterable, Mapping
from datetime import UTC, datetime, timedelta

from flwr.app import Message

from fedunlearn.flower import messages
from fedunlearn.flower.link import error_of
from fedunlearn.flower.messages import Inquiry, InquiryReply
from fedunlearn.progress import Notice
from fedunlearn.receipt import Receipt
from fedunlearn.request import Filing, Request
from fedunlearn.store.events import Delivered, Proposed, Requested, Revoked
from server.run import Run

INQUIRY_SECONDS = 30.0
FAREWELL = timedelta(days=1)


class Inquiries:
    def __init__(self) -> None:
        self._complaints: set[str] = set()

    def ask(self, run: Run, clients: Iterable[str]) -> None:
        """Ask these sites, and any that is owed a receipt."""
        state, link = run.state, run.link
        owed = {client: state.undelivered(client) for client in state.keys}
        asked = [client for client in state.keys if owed[client] or client in clients]
        orders = (_inquiry(run, client, owed[client]) for client in asked)
        answers = {
            link.sender(message): filings
            for message in link.exchange(link.messages(orders), INQUIRY_SECONDS)
            if (filings := self._read(run, message)) is not None
        }
        delivered = [receipt for client in answers for receipt in owed[client]]
        if delivered or any(answers.values()) or _to_revoke(run) or _to_approve(run):
            with run.federation.lock():
                self._file(run, answers)
                for receipt in delivered:
                    event = Delivered(request=receipt.request, ledger_head=receipt.ledger_head)
                    run.federation.record(event)
                for client in _to_revoke(run):
                    run.federation.record(Revoked(client=client))
                    run.report(Notice(text=f"{client} has withdrawn, and its key is revoked."))

    def _read(self, run: Run, message: Message) -> list[Filing] | None:
        try:
            if message.has_content():
                return messages.unpack(message.content, InquiryReply).filings
            problem = f"failed ({error_of(message)})"
        except (KeyError, ValueError):
            problem = "sent a reply that cannot be read"
        self._complain(run, f"Asked for its requests, {run.link.sender(message)} {problem}.")
        return None

    def _file(self, run: Run, answers: Mapping[str, list[Filing]]) -> None:
        state = run.state
        new = [(client, filing) for client, filings in answers.items() for filing in filings]
        for client, filing in sorted(new, key=lambda pair: pair[1].time):
            request = filing.request_of(client)
            taken = state.requests.get(request.id) or state.proposed.get(request.id)
            if taken == request or state.standing(client) != "active":
                continue
            if taken or (request.label or 0) >= len(state.classes):
                self._complain(run, f"{client} filed a request that it may not; it is ignored.")
            elif request.kind == "class":
                run.federation.record(Proposed(request=request))
                tell(run, request, f"waits for you: `forget DIR --request {request.id}`.")
            else:
                run.federation.record(Requested(request=request, by_site=True))
                tell(run, request, "is recorded.")
        for request in _to_approve(run):
            run.federation.record(Requested(request=request, by_site=True))

    def _complain(self, run: Run, text: str) -> None:
        if text not in self._complaints:
            self._complaints.add(text)
            run.report(Notice(text=text))


def _inquiry(run: Run, client: str, receipts: list[Receipt]) -> Inquiry:
    state = run.state
    return Inquiry(
        **run.roster.order_for(client),
        proposed=[request.id for request in state.proposed.values() if request.client == client],
        errors={r: state.errors[r] for r in state.requests_of(client) if r in state.errors},
        receipts=receipts,
    )


def _to_approve(run: Run) -> list[Request]:
    """The operator has agreed to these already, by retiring the class at another site."""
    return [request for request in run.state.proposals if request.label in run.state.erased]


def _to_revoke(run: Run) -> list[str]:
    """A withdrawn site keeps its key until it has its receipt, unless it was gone before."""
    state, due = run.state, []
    for client in (c for c in state.keys if state.standing(c) == "withdrawn"):
        receipt = state.receipts[state.requests_of(client, ["client"])[0]]
        took_part = receipt.forget_set or receipt.request in state.filed_by_site
        is_recent = datetime.now(UTC) - datetime.fromisoformat(str(receipt.time)) < FAREWELL
        is_awaited = is_recent and (took_part or client in run.link.connected())
        if not (state.undelivered(client) and is_awaited):
            due.append(client)
    return due


def tell(run: Run, request: Request, news: str) -> None:
    run.report(Notice(text=f"Request {request.id} ({request.kind}) of {request.client} {news}"))
