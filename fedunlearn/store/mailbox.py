"""What a deployed site has to tell the server, and what it has heard from it."""

from collections.abc import Collection, Iterable
from pathlib import Path

from fedunlearn.documents import Document
from fedunlearn.receipt import Receipt
from fedunlearn.request import Filing, Request
from fedunlearn.store.atomic import write_atomically
from fedunlearn.store.site import Site


class Heard(Document):
    """The server's view of this site, as of its last inquiry."""

    name: str
    requests: list[Request]
    proposed: list[str]
    errors: dict[str, str]


class Mailbox:
    def __init__(self, site: Site) -> None:
        self.site = site
        self._heard = site.directory / "heard.json"

    def filings(self, *, without: Collection[str] = ()) -> list[Filing]:
        own = (selection.filing for selection in self.site.exclusions().values())
        return sorted((f for f in own if f and f.id not in without), key=lambda f: f.time)

    def unheard(self) -> list[Filing]:
        """The filings that the server did not know of when it last asked."""
        heard = self.heard()
        known = [*(request.id for request in heard.requests), *heard.proposed] if heard else []
        return self.filings(without=known)

    def requests(self) -> list[Filing | Request]:
        """The site's own, and those that the operator filed for it."""
        heard = self.heard()
        both: list[Filing | Request] = [*self.filings(), *(heard.requests if heard else [])]
        return list({request.id: request for request in both}.values())

    def heard(self) -> Heard | None:
        return Heard.model_validate_json(self._heard.read_bytes()) if self._heard.exists() else None

    def take(self, heard: Heard, receipts: Iterable[Receipt]) -> None:
        """A receipt appears only once the images that it is about are erased."""
        if heard != self.heard():
            write_atomically(self._heard, heard.model_dump_json().encode())
        for receipt in receipts:
            if receipt.status == "applied":
                self.site.erase(receipt.request)
            self.receipt_path(receipt.request).parent.mkdir(exist_ok=True)
            write_atomically(self.receipt_path(receipt.request), receipt.to_json().encode())

    def receipt_path(self, request: str) -> Path:
        return self.site.directory / "receipts" / f"{request}.json"

    def receipts(self) -> dict[str, Receipt]:
        files = sorted((self.site.directory / "receipts").glob("*.json"))
        return {file.stem: Receipt.model_validate_json(file.read_bytes()) for file in files}

    @property
    def has_withdrawn(self) -> bool:
        return any((r.kind, r.status) == ("client", "applied") for r in self.receipts().values())
