"""What a deployed site has to tell the server, and what it has heard from it."""

import json
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from safetensors import SafetensorError, safe_open

from fedunlearn.errors import Damaged, Failure, reading
from fedunlearn.files import replacing, write_atomically
from fedunlearn.receipt import Receipt
from fedunlearn.request import Filing, Request, RequestStatus
from fedunlearn.schema import Document
from fedunlearn.store.signing import PUBLIC_KEY, is_signed, read_export_document
from fedunlearn.store.site import Site

SITE_MODEL = "model.safetensors"
D = TypeVar("D", bound=Document)


class ServerView(Document):
    """The server's view of this site, as of its last message."""

    name: str
    requests: list[Request]
    proposed: list[str]
    proposals: list[Request] = []
    """Those of `proposed` that still wait for the operator."""
    statuses: list[RequestStatus] = []
    as_of: str | None = None
    known_heads: dict[str, list[str]] | None = None
    """The ledger events that each request's receipts may come from. Format 1 did not say."""
    dropped: list[Request] = []
    """Requests that the server once had, and has lost. The site adds these itself."""


class Delivery(Document):
    """All that the server has for one site."""

    heard: ServerView
    receipts: list[str]
    """As JSON text, since a signature covers exactly the fields that were issued."""
    erase: list[Request]
    signing_key: str


class KeptSummary(Document):
    """The summary of the server's ledger, which only the server can read. It shows a restore."""

    head: str
    encrypted: str


class Mailbox:
    def __init__(self, site: Site) -> None:
        self.site = site
        self.model = site.directory / SITE_MODEL
        self.wants_model = site.directory / "model.wanted"
        self._heard = site.directory / "heard.json"
        self._summary = site.directory / "summary.json"
        self._receipts = site.directory / "receipts"

    def filings(self) -> list[Filing]:
        own = [s.filing for s in self.site.exclusions().values() if s.filing]
        dropped = heard.dropped if (heard := _read_if_whole(self._heard, ServerView)) else []
        both = {filing.id: filing for filing in [*map(Filing.of, dropped), *own]}
        return sorted(both.values(), key=lambda filing: filing.time)

    def unheard(self) -> list[Filing]:
        """List the filings that the server did not know of when it last asked."""
        heard = _read_if_whole(self._heard, ServerView)
        known = {*(request.id for request in heard.requests), *heard.proposed} if heard else set()
        return [filing for filing in self.filings() if filing.id not in known]

    def readmitted(self) -> dict[str, str]:
        """Return when the patient of each request was let back in, if she was."""
        return {r: own.readmitted for r, own in self.site.exclusions().items() if own.readmitted}

    def has_filings(self, recorded: Collection[Request] = ()) -> bool:
        """Whether the server, which has `recorded` these, should poll this site."""
        heard = _read_if_whole(self._heard, ServerView)
        told = {own.request for own in heard.statuses if own.readmitted} if heard else set()
        unheard = {filing.id for filing in self.unheard()} - {request.id for request in recorded}
        return bool(unheard or (heard and self.readmitted().keys() - told))

    def requests(self) -> list[Request]:
        """List the site's own, and those that the operator filed for it."""
        heard = self.heard()
        own = (
            filing.request_of(heard.name if heard else self.site.name) for filing in self.filings()
        )
        known = [*heard.proposals, *heard.requests] if heard else []
        return list({request.id: request for request in [*own, *known]}.values())

    def heard(self) -> ServerView | None:
        return _read(self._heard, ServerView) if self._heard.exists() else None

    def take(self, delivery: Delivery) -> list[str]:
        """Store what the server says, and list the requests whose images are erased.

        The images are erased before the receipt that is about them appears.
        """
        earlier, heard = _read_if_whole(self._heard, ServerView), delivery.heard
        if not (key_file := self.site.directory / PUBLIC_KEY).exists():
            write_atomically(key_file, delivery.signing_key.encode())
        if earlier:
            known = {request.id for request in heard.requests}
            dropped = [r for r in [*earlier.dropped, *earlier.requests] if r.id not in known]
            heard = heard.model_copy(update={"dropped": dropped})
        if heard != earlier:
            write_atomically(self._heard, heard.model_dump_json().encode())
        for request in [*heard.requests, *heard.proposals]:
            with suppress(Damaged):  # that stops its training, but not its other requests
                self.site.exclude(request)
        done = {request.id for request in delivery.erase}
        needed = [request.id for request in heard.requests if request.id not in done]
        if any(request.kind == "client" for request in delivery.erase):
            self.model.unlink(missing_ok=True)
        erased = []
        with suppress(Damaged):  # that stops its training, but the server must hear its requests
            erased = self.site.erase(delivery.erase, needed=needed)
        for text in delivery.receipts:
            if self.is_genuine(text):
                self._keep(Receipt.model_validate_json(text), text, heard)
        return erased

    def model_head(self) -> str | None:
        """Return the ledger event of the site's copy of the model, if it has one."""
        if not self.model.exists():
            return None
        with suppress(OSError, SafetensorError), safe_open(self.model, "numpy") as export:
            return str((export.metadata() or {}).get("ledger_head"))
        return "damaged"

    def keep_model(self, export: bytes) -> None:
        """Put an export in the place of the site's copy, if the federation has signed it."""
        with replacing(self.model) as draft:
            draft.write(export)
            draft.flush()
            key = (self.site.directory / PUBLIC_KEY).read_text()
            if not is_signed(read_export_document(Path(draft.name)), key):
                raise Failure("the model does not have the federation's signature")
        self.wants_model.unlink(missing_ok=True)

    def is_genuine(self, text: str) -> bool:
        """Check a receipt's signature. One of format 1 has none."""
        document = json.loads(text)
        if document.get("format") == 1:
            return True
        return is_signed(document, (self.site.directory / PUBLIC_KEY).read_text())

    def _keep(self, receipt: Receipt, text: str, heard: ServerView) -> None:
        """Move the receipt that this one follows aside. A restored server cannot replace one."""
        path = self.receipt_path(receipt.request)
        held = _read_if_whole(path, Receipt)
        if held and held.ledger_head != receipt.ledger_head:
            if is_lost(held, heard):
                return
            earlier = self._receipts / "earlier" / f"{held.request}-{held.ledger_head}.json"
            earlier.parent.mkdir(mode=0o700, exist_ok=True)
            write_atomically(earlier, path.read_bytes())
        self._receipts.mkdir(mode=0o700, exist_ok=True)
        write_atomically(path, text.encode())

    def receipt_path(self, request: str) -> Path:
        return self._receipts / f"{request}.json"

    def receipt_files(self) -> list[Path]:
        """List every receipt that the site was ever given."""
        return sorted(self._receipts.rglob("*.json"))

    def receipts(self) -> dict[str, Receipt]:
        """Return each request's latest receipt. The server sends a damaged one again."""
        found = (_read_if_whole(file, Receipt) for file in sorted(self._receipts.glob("*.json")))
        return {receipt.request: receipt for receipt in found if receipt}

    def summary(self) -> KeptSummary | None:
        return _read_if_whole(self._summary, KeptSummary)

    def keep_summary(self, summary: KeptSummary) -> None:
        write_atomically(self._summary, summary.model_dump_json().encode())

    def problems(self) -> Iterator[Damaged]:
        """Yield an error for each of its files that cannot be read."""
        files: dict[Path, type[Document]] = {self._heard: ServerView, self._summary: KeptSummary}
        for path, kind in (files | dict.fromkeys(self.receipt_files(), Receipt)).items():
            if path.exists() and not _read_if_whole(path, kind):
                yield Damaged(path)

    @property
    def has_withdrawn(self) -> bool:
        return any((r.kind, r.status) == ("client", "applied") for r in self.receipts().values())


def is_lost(receipt: Receipt, heard: ServerView | None) -> bool:
    """Whether the server's ledger lacks the event that this receipt was issued from."""
    known = heard.known_heads if heard else None
    return known is not None and receipt.ledger_head not in known.get(receipt.request, [])


def _read(path: Path, kind: type[D]) -> D:
    with reading(path):
        return kind.model_validate_json(path.read_bytes())


def _read_if_whole(path: Path, kind: type[D]) -> D | None:
    """Read a file, or return `None`: the server's next message writes it again."""
    try:
        return _read(path, kind)
    except Damaged:
        return None
