"""Where a deployed site's requests stand, by its own disk and by the server's last word."""

from pathlib import Path
from typing import Any

from fedunlearn import clock
from fedunlearn.deployment.invitation import Invitation
from fedunlearn.deployment.joining import open_site
from fedunlearn.federation.status import row_of
from fedunlearn.request import Request, RequestStatus
from fedunlearn.store.lock import is_locked
from fedunlearn.store.mailbox import Mailbox, is_lost
from fedunlearn.store.site import Site


def site_status(directory: Path) -> dict[str, Any]:
    """Return the document behind `client status --json`."""
    site, invitation = open_site(directory)
    mailbox, statuses = Mailbox(site), site_statuses(site, invitation)
    heard, exclusions = mailbox.heard(), site.exclusions()
    requests = [
        row_of(status)
        | {
            "records": len(own.all_rows) if (own := exclusions.get(status.request)) else None,
            "case": own and own.case,
            "receipt": status.answered and str(mailbox.receipt_path(status.request)),
            "retraining_starts": status.retraining_starts,
        }
        for status in statuses
    ]
    retired = [r.label for r in (heard.requests if heard else []) if r.label is not None]
    return {
        "name": heard.name if heard else None,
        "server": invitation.address,
        "heard": heard.as_of if heard else None,
        "running": is_locked(directory),
        "withdrawn": mailbox.has_withdrawn,
        "records": len(site.retained(retired=retired)),
        "requests": requests,
    }


def site_statuses(site: Site, invitation: Invitation) -> list[RequestStatus]:
    """Describe the site's requests. Overdue ones come first, and then those not applied."""
    mailbox = Mailbox(site)
    # In this order, because a running node adds to them in the opposite one.
    receipts, heard, requests = mailbox.receipts(), mailbox.heard(), mailbox.requests()
    told = {status.request: status for status in heard.statuses} if heard else {}
    stages = dict.fromkeys(heard.proposed if heard else [], "proposed")
    stages |= {request.id: "recorded" for request in (heard.requests if heard else [])}
    filed_here = {filing.id: clock.timestamp(filing.time) for filing in mailbox.filings()}

    def status(request: Request) -> RequestStatus:
        receipt, known = receipts.get(request.id), told.get(request.id)
        filed = request.filed or filed_here.get(request.id) or (receipt and receipt.time) or ""
        known = known or RequestStatus(
            request=request.id,
            status="filed",
            kind=request.kind,
            client=request.client,
            label=None if request.label is None else invitation.classes[request.label],
            filed=filed,
            due=None,
            excluded=filed if request.label is None else None,
        )
        reopened = known.reopened or bool(receipt and is_lost(receipt, heard))
        # Only a receipt that has arrived, with its signature checked, counts here.
        receipt = None if reopened else receipt
        exact = bool(receipt and (receipt.status, receipt.verdict) == ("applied", "exact"))
        due = known.due or (filed and clock.days_after(filed, invitation.due_days)) or None
        erased = known.erased
        if request.label is None and (last := receipts.get(request.id)):
            erased = erased or last.time
        return known.model_copy(
            update={
                "status": receipt.status
                if receipt
                else "open"
                if reopened
                else stages.get(request.id, "filed"),
                "due": None if exact else due,
                "method": receipt and receipt.method,
                "verdict": receipt and receipt.verdict,
                "answered": receipt and receipt.time,
                "model_changed": bool(receipt and receipt.changed_the_model),
                "reopened": reopened,
                "erased": erased if site.has_erased(request) else None,
            }
        )

    return sorted(map(status, requests), key=lambda status: status.urgency)
