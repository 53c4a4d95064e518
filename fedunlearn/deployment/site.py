"""A deployed site's directory: its key, and where its requests stand."""

from pathlib import Path
from typing import Any

from fedunlearn import clock
from fedunlearn.deployment import invitation
from fedunlearn.deployment.invitation import Invitation
from fedunlearn.errors import BadInput
from fedunlearn.federation.status import row_of
from fedunlearn.request import Request, RequestStatus
from fedunlearn.store import keys
from fedunlearn.store.lock import check_own, is_locked
from fedunlearn.store.mailbox import Mailbox, is_lost
from fedunlearn.store.site import Site

NAME = "This site"


def site_at(directory: Path) -> Site:
    return Site(NAME, directory)


def is_site(directory: Path) -> bool:
    """Tell a site's directory from a server's, which has an invitation but no `records`."""
    return (directory / invitation.INVITATION_FILE).is_file() and (directory / "records").is_dir()


def open_site(directory: Path) -> tuple[Site, Invitation]:
    if not is_site(directory):
        raise BadInput(f"{directory} is no site; `fedunlearn client join` makes one.")
    return site_at(directory), invitation.read_invitation(directory / invitation.INVITATION_FILE)


def make_key(directory: Path, *, new: bool) -> Path:
    check_is_own(directory)
    if new:
        (directory / keys.PRIVATE).unlink(missing_ok=True)
    return keys.ensure_key(directory)


def check_is_own(directory: Path) -> None:
    signs = [keys.PUBLIC, Site(NAME, directory).index.path.name]
    check_own(directory, "no site", signs=signs, harmless=[invitation.INVITATION_FILE])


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
            "receipt": status.answered
            and str(mailbox.receipt_path(status.settled_by or status.request)),
            "settled_by": status.settled_by,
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

    readmitted, has_readable_ids = mailbox.readmitted(), site.has_readable_ids()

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
        if request.label is None and request.id in receipts:
            # Without the server's record of the day, the disk shows only that it is done by now.
            erased = erased or clock.timestamp()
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
                "has_readable_ids": has_readable_ids,
                "readmitted": readmitted.get(request.id) or known.readmitted,
            }
        )

    statuses = list(map(status, requests))
    if left := next((s for s in statuses if (s.kind, s.status) == ("client", "applied")), None):
        statuses = [_settled_by(left, s) if s.status == "filed" else s for s in statuses]
    return sorted(statuses, key=lambda status: status.urgency)


def _settled_by(withdrawal: RequestStatus, filing: RequestStatus) -> RequestStatus:
    """Give a filing that the server never fetched the status of the withdrawal, which covers it."""
    own = filing.model_dump(include={"request", "filed"})
    return withdrawal.model_copy(
        update=own
        | {
            "kind": "records" if filing.kind == "class" else filing.kind,
            "verdict": "exact" if withdrawal.verdict == "exact" else "inconclusive",
            "excluded": withdrawal.excluded if filing.kind == "class" else filing.excluded,
            "settled_by": withdrawal.request,
        }
    )
