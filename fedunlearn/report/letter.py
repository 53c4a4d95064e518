"""Writes a one-page letter about one request, from the server's directory or from a site's."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from fedunlearn import clock
from fedunlearn.deployment.site import open_site, site_statuses
from fedunlearn.errors import unknown
from fedunlearn.federation.status import checked_on_disk, request_statuses
from fedunlearn.files import write_atomically
from fedunlearn.receipt import Receipt
from fedunlearn.report.rendering import render
from fedunlearn.request import RequestStatus
from fedunlearn.store.federation import StoredFederation, exists
from fedunlearn.store.mailbox import Mailbox


@dataclass(frozen=True)
class Letter:
    status: RequestStatus
    receipt: Receipt | None
    as_of: str | None
    """The server's last event that the writer knows of. The server itself knows all."""
    case: str | None = None
    sign: Callable[[bytes], bytes] | None = None
    """Only the server has the federation's key."""


def write_letter(directory: Path, request: str, case: str | None = None) -> Path:
    letter = (_at_server if exists(directory) else _at_site)(directory, request)
    page = render("letter.html", letter=letter, case=case or letter.case, today=clock.timestamp())
    (folder := directory / "letters").mkdir(mode=0o700, exist_ok=True)
    write_atomically(path := folder / f"{request}.html", letter.sign(page) if letter.sign else page)
    return path


def _at_server(directory: Path, request: str) -> Letter:
    state = (federation := StoredFederation(directory)).state
    if request not in state.requests:
        raise unknown("request", request, state.requests)
    (status,) = request_statuses(federation, [state.requests[request]])
    letter = Letter(checked_on_disk(federation, status), state.receipts.get(request), as_of=None)
    if not state.signing_keys:  # a ledger of format 1 gets its key with its next event
        return letter
    sign = partial(federation.signer.sign_page, ledger_head=federation.head.hash)
    return replace(letter, sign=sign)


def _at_site(directory: Path, request: str) -> Letter:
    site, invitation = open_site(directory)
    statuses = {status.request: status for status in site_statuses(site, invitation)}
    if request not in statuses:
        raise unknown("request", request, statuses)
    mailbox, selection = Mailbox(site), site.exclusions().get(request)
    answer = statuses[request].settled_by or request
    receipt = mailbox.receipts().get(answer) if statuses[request].answered else None
    heard = mailbox.heard()
    as_of = (heard and heard.as_of) or (receipt and receipt.time) or statuses[request].filed
    return Letter(statuses[request], receipt, as_of, selection.case if selection else None)
