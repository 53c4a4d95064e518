"""Polls deployed sites for new requests, hands them receipts, and records what they confirm."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from flwr.app import Message

from fedunlearn import clock
from fedunlearn.federation.status import delivery_for
from fedunlearn.flower import messages
from fedunlearn.flower.link import error_of
from fedunlearn.flower.messages import MOST_FILINGS, Inquiry, InquiryReply
from fedunlearn.progress import Notice
from fedunlearn.receipt import Receipt
from fedunlearn.request import Request
from fedunlearn.store import events, signing
from fedunlearn.store.mailbox import KeptSummary
from server.requests import close_covered
from server.run import Run

INQUIRY_SECONDS = 30.0
FAREWELL_DAYS = 1
SUMMARY = "ledger summary"


@dataclass
class _Holdings:
    """What a site last said that it has. A restore, there or here, makes it differ from ours."""

    receipts: Mapping[str, str | None]
    summary: str | None = None


class Inquiries:
    def __init__(self) -> None:
        self._complaints: set[str] = set()
        self._holdings: dict[str, _Holdings] = {}

    def ask(self, run: Run, clients: Collection[str]) -> None:
        """Ask these sites and any that is owed a receipt, and again those that have more to say."""
        asked = {*clients, *(c for c in run.state.keys if self._is_owed(run, c))}
        while asked:
            before = run.federation.head
            replies = self._exchange(run, [client for client in run.state.keys if client in asked])
            self._record(run, replies)
            more = (c for c, r in replies.items() if len(r.filings) == MOST_FILINGS or r.lost)
            owed = (client for client in replies if self._is_owed(run, client))
            asked = {*more, *owed} if run.federation.head != before else set()
        self._revoke(run)

    def outdated(self, run: Run) -> list[str]:
        """List the active sites whose summary of the ledger is not the latest."""
        state = run.state
        return [c for c in state.active if self._held_by(run, c).summary != state.summary_head]

    def _held_by(self, run: Run, client: str) -> _Holdings:
        return self._holdings.get(client) or _Holdings(run.state.delivered)

    def _is_owed(self, run: Run, client: str) -> bool:
        return bool(run.state.undelivered(client, self._held_by(run, client).receipts))

    def _exchange(self, run: Run, clients: list[str]) -> dict[str, InquiryReply]:
        head, link, summary = run.state.summary_head, run.link, None
        if head and any(self._held_by(run, client).summary != head for client in clients):
            text = run.state.summary(head).model_dump_json()
            encrypted = signing.encrypt(text, run.federation.signer.secret, SUMMARY)
            summary = KeptSummary(head=head, encrypted=encrypted)

        def inquiry(client: str) -> Inquiry:
            held = self._held_by(run, client)
            return run.roster.instruction(
                Inquiry,
                client,
                delivery=delivery_for(run.federation, client, held.receipts),
                summary=summary if held.summary != head else None,
                replaces=held.summary,
            )

        answers = link.exchange(link.messages(map(inquiry, clients)), INQUIRY_SECONDS)
        return {link.sender(m): reply for m in answers if (reply := self._read(run, m))}

    def _read(self, run: Run, message: Message) -> InquiryReply | None:
        try:
            if message.has_content():
                return messages.unpack(message.content, InquiryReply)
            problem = f"failed ({error_of(message)})"
        except (KeyError, ValueError):
            problem = "sent a reply that cannot be read"
        self._complain(run, f"Asked for its requests, {run.link.sender(message)} {problem}.")
        return None

    def _record(self, run: Run, replies: Mapping[str, InquiryReply]) -> None:
        """Each step sees what those before it recorded. The lock is taken only if there is news."""
        for step in (self._restores, self._filings, self._confirmations):
            if step(run, replies):
                with run.federation.lock():
                    run.federation.record(*(news := step(run, replies)))
                    close_covered(run)
                    run.federation.settle()
                for event in news:
                    _announce(run, event)
        for client, reply in replies.items():
            self._holdings[client] = _Holdings(reply.held, reply.summary_head)

    def _restores(self, run: Run, replies: Mapping[str, InquiryReply]) -> list[events.Event]:
        """Find what the sites have from a later ledger than this one."""
        state, lost = run.state, {}
        for client, reply in replies.items():
            if reply.summary and reply.summary.head not in state.heads:
                secret = run.federation.signer.secret
                if text := signing.decrypt(reply.summary.encrypted, secret, SUMMARY):
                    lost[text] = events.Summary.model_validate_json(text)
            for receipt in reply.lost:
                if summary := self._summary_of(run, client, receipt, reply):
                    lost[receipt.to_json().encode()] = summary
        return [events.Restored(lost=summary) for summary in lost.values()]

    def _summary_of(
        self, run: Run, client: str, receipt: Receipt, reply: InquiryReply
    ) -> events.Summary | None:
        """Return what a receipt tells, if this ledger lacks it and the site may speak of it."""
        state = run.state
        if receipt.ledger_head in state.receipt_heads.get(receipt.request, []):
            return None
        known = state.requests.get(receipt.request) or state.proposed.get(receipt.request)
        is_own = receipt.client == client and (not known or known.client == client)
        # Format 1 signed nothing. Such a receipt may reopen a site's own data, but retire no class.
        is_signed = any(signing.is_signed(receipt.as_issued(), key) for key in state.signing_keys)
        if not (is_own and (is_signed or (receipt.format == 1 and (known or not receipt.label)))):
            self._complain(run, f"{client} holds a receipt that this server cannot have issued.")
            return None
        summary = events.Summary.of_receipt(receipt, state.classes)
        filings = [f.request_of(client) for f in reply.filings if f.id == receipt.request]
        has_left = (receipt.kind, receipt.status) == ("client", "applied")
        return summary.model_copy(
            update={
                "requests": filings or summary.requests,
                "filed_by_site": [request.id for request in filings],
                "revoked_keys": {state.keys[client]: client} if has_left else {},
            }
        )

    def _filings(self, run: Run, replies: Mapping[str, InquiryReply]) -> list[events.Event]:
        """A site that is withdrawing is heard too: each of its filings is owed a receipt."""
        state, new = run.state, dict[str, events.Event]()
        filed = [(client, filing) for client, reply in replies.items() for filing in reply.filings]
        for client, filing in sorted(filed, key=lambda pair: pair[1].time):
            request = filing.request_of(client)
            taken = state.requests.get(request.id) or state.proposed.get(request.id)
            if taken and taken.client == client:
                continue
            if taken or request.id in new or (request.label or 0) >= len(state.classes):
                self._complain(run, f"{client} filed a request that it may not; it is ignored.")
            elif request.kind == "class":
                new[request.id] = events.Proposed(request=request)
            else:
                new[request.id] = events.Requested(request=request, by_site=True)
        # The operator has agreed to these already, by retiring the class at another site.
        agreed = [request for request in state.proposals if request.label in state.erased]
        return [*new.values(), *(events.Requested(request=r, by_site=True) for r in agreed)]

    def _confirmations(self, run: Run, replies: Mapping[str, InquiryReply]) -> list[events.Event]:
        state, confirmed = run.state, list[events.Event]()
        for client, reply in replies.items():
            if erased := state.unconfirmed(client, reply.erased):
                confirmed.append(events.Erased(client=client, requests=erased))
            missing = state.undelivered(client, reply.held)
            confirmed += [
                events.Delivered(request=request, ledger_head=reply.held[request])
                for request in state.undelivered(client, state.delivered)
                if request not in missing
            ]
        return confirmed

    def _revoke(self, run: Run) -> None:
        if due := [client for client in run.state.keys if _has_left(run, client)]:
            with run.federation.lock():
                run.federation.record(
                    *(events.Revoked(client=c) for c in due if c in run.state.keys)
                )
            for client in due:
                run.report(Notice(text=f"{client} has withdrawn, and its key is revoked."))

    def _complain(self, run: Run, text: str) -> None:
        if text not in self._complaints:
            self._complaints.add(text)
            run.report(Notice(text=text))


def _has_left(run: Run, client: str) -> bool:
    """A withdrawn site keeps its key until it has its receipts, unless it was gone before."""
    if (state := run.state).standing(client) != "withdrawn":
        return False
    receipt = state.receipts[state.withdrawals[client]]
    took_part = receipt.forget_set or receipt.request in state.filed_by_site
    is_recent = clock.timestamp() < clock.days_after(str(receipt.time), FAREWELL_DAYS)
    is_awaited = is_recent and (took_part or client in run.link.connected())
    return not (state.undelivered(client, state.delivered) and is_awaited)


def _announce(run: Run, event: events.Event) -> None:
    match event:
        case events.Proposed(request=request):
            tell(run, request, f"waits for you: `forget DIR --request {request.id}`.")
        case events.Requested(request=request):
            tell(run, request, "is recorded.")
        case events.Restored():
            text = "A site knows of later events than this ledger has, so it is from a backup."
            run.report(Notice(text=f"{text} {len(run.state.reopened)} requests are open again."))


def tell(run: Run, request: Request, news: str) -> None:
    run.report(Notice(text=f"Request {request.id} ({request.kind}) of {request.client} {news}"))
