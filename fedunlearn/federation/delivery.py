"""What a deployed site is told of its requests. It names no other site."""

from collections.abc import Mapping

from fedunlearn.federation.status import request_statuses
from fedunlearn.formatting import counted
from fedunlearn.receipt import AT_ANOTHER_SITE
from fedunlearn.request import Request, RequestStatus
from fedunlearn.store.federation import StoredFederation
from fedunlearn.store.mailbox import Delivery, ServerView


def delivery_for(
    federation: StoredFederation, client: str, held: Mapping[str, str | None]
) -> Delivery:
    """Gather what a deployed site must hear. `held` has the ledger heads of its receipts."""
    state = federation.state
    own = [state.requests[request] for request in state.requests_of(client)]
    heard = ServerView(
        name=client,
        requests=own,
        proposed=[request.id for request in state.proposed.values() if request.client == client],
        proposals=[request for request in state.proposals if request.client == client],
        statuses=[_for_site(status) for status in request_statuses(federation, own)],
        as_of=federation.head.time,
        known_heads={r.id: sorted(state.receipt_heads.get(r.id, [])) for r in own},
    )
    return Delivery(
        heard=heard,
        receipts=[
            federation.receipt_for_site(r).to_json() for r in state.undelivered(client, held)
        ],
        # A class is erased at every site, and none needs to know which one asked.
        erase=[
            Request(client=client, records=None, **r.model_dump(include={"id", "kind", "label"}))
            for r in state.to_erase(client)
        ],
        signing_key=federation.signer.public_key,
    )


def _for_site(status: RequestStatus) -> RequestStatus:
    """Name no other site. Hide an error that is not the site's own: it may name anything."""
    is_own = not status.error or status.error.startswith(f"{status.client} ")
    others = [client for client in status.recipients if client != status.client]
    copies = [
        own.model_copy(update={"file": AT_ANOTHER_SITE, "site": None})
        if own.site not in (None, status.client)
        else own
        for own in status.copies
    ]
    recipients = [status.client] + [counted(len(others), "other site")] * bool(others)
    error = status.error if is_own else "The server could not serve it yet."
    return status.model_copy(update={"error": error, "copies": copies, "recipients": recipients})
