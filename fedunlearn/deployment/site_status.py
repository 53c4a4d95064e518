"""A deployed site's state as one JSON-ready document."""

from pathlib import Path
from typing import Any

from fedunlearn.deployment.joining import open_site
from fedunlearn.store.lock import is_locked
from fedunlearn.store.mailbox import Mailbox


def site_status(directory: Path) -> dict[str, Any]:
    site, invitation = open_site(directory)
    mailbox = Mailbox(site)
    # In this order, because a running node adds to them in the opposite one.
    receipts, heard = mailbox.receipts(), mailbox.heard()
    known, exclusions = {r.id: r for r in mailbox.requests()}, site.exclusions()
    recorded = heard.requests if heard else []
    stages = dict.fromkeys(heard.proposed if heard else [], "proposed")
    stages |= {request.id: "recorded" for request in recorded}
    stages |= {request: receipt.status for request, receipt in receipts.items()}
    requests = [
        {
            "request": name,
            "status": stages.get(name, "filed"),
            "kind": request.kind,
            "label": None if request.label is None else invitation.classes[request.label],
            "records": len(exclusions[name].rows),
            "verdict": receipts[name].verdict if name in receipts else None,
            "error": heard.errors.get(name) if heard else None,
            "receipt": str(mailbox.receipt_path(name)) if name in receipts else None,
        }
        for name, request in known.items()
    ]
    retired = [request.label for request in recorded if request.label is not None]
    return {
        "name": heard.name if heard else None,
        "server": invitation.address,
        "running": is_locked(directory),
        "withdrawn": mailbox.has_withdrawn,
        "records": len(site.retained(retired=retired)),
        "requests": requests,
    }
