"""Polls deployed sites for new requests, hands them receipts, and records what they confirm."""

import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from flwr.app import Message

from fedunlearn import clock
from fedunlearn.errors import Failure
from fedunlearn.federation.delivery import delivery_for
from fedunlearn.federation.held_out import erase_held_out
from fedunlearn.flower import messages
from fedunlearn.flower.messages import MAX_FILINGS, PollIns, PollRes
from fedunlearn.flower.transport import error_of
from fedunlearn.progress import Notice
from fedunlearn.receipt import Receipt
from fedunlearn.request import Request
from fedunlearn.store import events, signing
from fedunlearn.store.mailbox import KeptSummary
from server.context import ServerContext
from server.distribution import is_owed_model, send_model
from server.requests import close_covered

POLL_SECONDS, RESEND_SECONDS = 30.0, 3600.0
GRACE_DAYS = 1
SUMMARY = "ledger summary"


@dataclass
class _SiteFiles:
    """What a site last said that it has. A restore, there or here, makes it differ from ours."""

    receipts: Mapping[str, str | None]
    summary: str | None = None


class Poller:
    def __init__(self) -> None:
        self._complaints: set[str] = set()
        self._resend_at: dict[str, float] = {}
        self._holdings: dict[str, _SiteFiles] = {}

    def ask(self, server: ServerContext, clients: Collection[str]) -> None:
        """Ask these sites and any that is owed a receipt, and again those that have more to say."""
        asked = {*clients, *(c for c in server.state.keys if self._is_owed(server, c))}
        while asked:
            before = server.federation.head
            replies = self._exchange(
                server, [client for client in server.state.keys if client in asked]
            )
            self._record(server, replies)
            self._send_models(server, replies)
            more = (c for c, r in replies.items() if len(r.filings) == MAX_FILINGS or r.lost)
            owed = (client for client in replies if self._is_owed(server, client))
            asked = {*more, *owed} if server.federation.head != before else set()
        self._revoke(server)

    def _send_models(self, server: ServerContext, replies: Mapping[str, PollRes]) -> None:
        for client, reply in replies.items():
            is_owed = is_owed_model(server.state, client, reply)
            if is_owed and self._resend_at.get(client, 0) <= time.monotonic():
                try:
                    send_model(server, client)
                except Failure as error:
                    self._resend_at[client] = time.monotonic() + RESEND_SECONDS
                    self._complain(server, str(error))

    def unheard(self, server: ServerContext) -> set[str]:
        """Return the sites that have not answered since the start. One may know of a restore."""
        return set(server.state.active) - self._holdings.keys()

    def outdated(self, server: ServerContext) -> list[str]:
        """List the active sites whose summary of the ledger is not the latest."""
        state = server.state
        return [c for c in state.active if self._held_by(server, c).summary != state.summary_head]

    def _held_by(self, server: ServerContext, client: str) -> _SiteFiles:
        return self._holdings.get(client) or _SiteFiles(server.state.delivered)

    def _is_owed(self, server: ServerContext, client: str) -> bool:
        return bool(server.state.undelivered(client, self._held_by(server, client).receipts))

    def _exchange(self, server: ServerContext, clients: list[str]) -> dict[str, PollRes]:
        head, transport, summary = server.state.summary_head, server.transport, None
        if head and any(self._held_by(server, client).summary != head for client in clients):
            text = server.state.summary(head).model_dump_json()
            encrypted = signing.encrypt(text, server.federation.signer.secret, SUMMARY)
            summary = KeptSummary(head=head, encrypted=encrypted)

        def poll_ins(client: str) -> PollIns:
            held = self._held_by(server, client)
            return server.manager.instruction(
                PollIns,
                client,
                delivery=delivery_for(server.federation, client, held.receipts),
                summary=summary if held.summary != head else None,
                replaces=held.summary,
            )

        answers = transport.exchange(transport.messages(map(poll_ins, clients)), POLL_SECONDS)
        return {transport.sender(m): reply for m in answers if (reply := self._read(server, m))}

    def _read(self, server: ServerContext, message: Message) -> PollRes | None:
        try:
            if message.has_content():
                return messages.unpack(message.content, PollRes)
            problem = f"failed ({error_of(message)})"
        except (KeyError, ValueError):
            problem = "sent a reply that cannot be read"
        self._complain(
            server, f"Asked for its requests, {server.transport.sender(message)} {problem}."
        )
        return None

    def _record(self, server: ServerContext, replies: Mapping[str, PollRes]) -> None:
        """Record restores, filings and confirmations, in turn. The lock is taken only for those."""
        for step in (self._restores, self._filings, self._confirmations):
            if step(server, replies):
                with server.federation.lock():
                    server.federation.record(*(recorded := step(server, replies)))
                    erase_held_out(server.federation)
                    close_covered(server)
                    server.federation.reconcile()
                for event in recorded:
                    _announce(server, event)
        for client, reply in replies.items():
            self._holdings[client] = _SiteFiles(reply.held, reply.summary_head)

    def _restores(
        self, server: ServerContext, replies: Mapping[str, PollRes]
    ) -> list[events.Event]:
        """Find what the sites have from a later ledger than this one."""
        state, lost = server.state, {}
        for client, reply in replies.items():
            if reply.summary and reply.summary.head not in state.heads:
                secret = server.federation.signer.secret
                if text := signing.decrypt(reply.summary.encrypted, secret, SUMMARY):
                    lost[text] = events.Summary.model_validate_json(text)
            for receipt in reply.lost:
                if summary := self._summary_of(server, client, receipt, reply):
                    lost[receipt.to_json().encode()] = summary
        return [events.Restored(lost=summary) for summary in lost.values()]

    def _summary_of(
        self, server: ServerContext, client: str, receipt: Receipt, reply: PollRes
    ) -> events.Summary | None:
        """Return what a receipt tells, if this ledger lacks it and the site may speak of it."""
        state = server.state
        if receipt.ledger_head in state.receipt_heads.get(receipt.request, []):
            return None
        known = state.requests.get(receipt.request) or state.proposed.get(receipt.request)
        is_own = receipt.client == client and (not known or known.client == client)
        # Format 1 signed nothing. Such a receipt may reopen a site's own data, but retire no class.
        is_signed = any(signing.is_signed(receipt.as_issued(), key) for key in state.signing_keys)
        if not (is_own and (is_signed or (receipt.format == 1 and (known or not receipt.label)))):
            self._complain(server, f"{client} holds a receipt that this server cannot have issued.")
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

    def _filings(self, server: ServerContext, replies: Mapping[str, PollRes]) -> list[events.Event]:
        """Turn new filings into events, a withdrawing site's too: each is owed a receipt."""
        state, new = server.state, dict[str, events.Event]()
        filed = [(client, filing) for client, reply in replies.items() for filing in reply.filings]
        for client, filing in sorted(filed, key=lambda pair: pair[1].time):
            request = filing.request_of(client)
            taken = state.requests.get(request.id) or state.proposed.get(request.id)
            if taken and taken.client == client:
                continue
            if taken or request.id in new or (request.label or 0) >= len(state.classes):
                self._complain(server, f"{client} filed a request that it may not; it is ignored.")
            elif request.kind == "class":
                new[request.id] = events.Proposed(request=request)
            else:
                new[request.id] = events.Requested(request=request, by_site=True)
        # The operator has agreed to these already, by retiring the class at another site.
        agreed = [request for request in state.proposals if request.label in state.erased]
        return [*new.values(), *(events.Requested(request=r, by_site=True) for r in agreed)]

    def _confirmations(
        self, server: ServerContext, replies: Mapping[str, PollRes]
    ) -> list[events.Event]:
        state, confirmed = server.state, list[events.Event]()
        for client, reply in replies.items():
            if erased := state.unconfirmed(client, reply.erased):
                confirmed.append(events.Erased(client=client, requests=erased))
            if state.withdrawals.get(client) in erased:
                confirmed += [events.CopyDeleted(file=c.file) for c in state.copies_at(client)]
            if reply.revision is not None and reply.revision != state.revisions.get(client, ""):
                confirmed.append(events.Updated(client=client, revision=reply.revision))
            own = set(state.requests_of(client)) - state.readmitted.keys()
            confirmed += [
                events.Readmitted(request=request, time=clock.timestamp(min(when, clock.now())))
                for request, when in reply.readmitted.items()
                if request in own
            ]
            missing = set(state.undelivered(client, reply.held))
            confirmed += [
                events.Delivered(request=request, ledger_head=reply.held[request])
                for request in state.undelivered(client, state.delivered)
                if request not in missing
            ]
        return confirmed

    def _revoke(self, server: ServerContext) -> None:
        if due := [client for client in server.state.keys if _has_left(server, client)]:
            with server.federation.lock():
                server.federation.record(
                    *(events.Revoked(client=c) for c in due if c in server.state.keys)
                )
            for client in due:
                server.report(Notice(text=f"{client} has withdrawn, and its key is revoked."))

    def _complain(self, server: ServerContext, text: str) -> None:
        if text not in self._complaints:
            self._complaints.add(text)
            server.report(Notice(text=text))


def _has_left(server: ServerContext, client: str) -> bool:
    """Say whether to revoke a key. A withdrawn site keeps it a day, to get its receipts."""
    if (state := server.state).standing(client) != "withdrawn":
        return False
    receipt = state.receipts[state.withdrawals[client]]
    took_part = receipt.forget_set or receipt.request in state.filed_by_site
    is_recent = clock.timestamp() < clock.days_after(str(receipt.time), GRACE_DAYS)
    is_awaited = is_recent and (took_part or client in server.transport.connected())
    return not (state.undelivered(client, state.delivered) and is_awaited)


def _announce(server: ServerContext, event: events.Event) -> None:
    match event:
        case events.Proposed(request=request):
            tell(server, request, "waits for you: `forget DIR --request ID`, or `deploy decline`.")
        case events.Requested(request=request):
            tell(server, request, "is recorded.")
        case events.Updated():
            server.report(Notice(text=f"The data of {event.client} has changed."))
        case events.Restored():
            text = "A site knows of later events than this ledger has, so it is from a backup."
            server.report(
                Notice(text=f"{text} {len(server.state.reopened)} requests are open again.")
            )


def tell(server: ServerContext, request: Request, text: str) -> None:
    server.report(Notice(text=f"Request {request.id} ({request.kind}) of {request.client} {text}"))
