"""The server's validation, test and reference records. A request can name these too."""

from collections.abc import Collection
from contextlib import suppress

from fedunlearn.data.cache import load_records
from fedunlearn.errors import Damaged
from fedunlearn.request import SERVER
from fedunlearn.store.events import Erased
from fedunlearn.store.federation import SERVER_SPLITS, StoredFederation
from fedunlearn.store.records import Index, RecordStore, completed
from fedunlearn.store.site import Selection, Site

HELD_OUT_INDEX = "clients/held-out.json"
"""Among the clients' files, because it holds ids. No client's folder has a dot in its name."""


class HeldOut(RecordStore):
    def __init__(self, federation: StoredFederation) -> None:
        folders = {split: federation.split_folder(split) for split in SERVER_SPLITS}
        super().__init__(Index(federation.directory / HELD_OUT_INDEX, federation.secret), folders)
        if not (self.index.path.exists() or federation.state.mode.has_local_sites):
            # A deployment of format 1 kept no names.
            splits = [s for s, own in folders.items() for _ in range(len(load_records(own)))]
            self.index.columns = completed({"splits": splits})
        self._has_owners = federation.state.mode.has_local_sites

    def _is_within_reach(self, row: int, client: str) -> bool:
        """Whether a client's request may name a row. A deployed server's are all its own."""
        return not self._has_owners or self.index.columns["clients"][row] in ("", client)

    def find(self, column: str, names: Collection[str], *, client: str) -> dict[str, list[int]]:
        """Return each name's rows that belong to this client, or to none."""
        return {
            name: [row for row in rows if self._is_within_reach(row, client)]
            for name, rows in self.index.find(column, names).items()
        }

    def rows_of(self, client: str) -> list[int]:
        return [row for row, owner in enumerate(self.index.columns["clients"]) if owner == client]

    def named_by(self, selection: Selection, client: str) -> list[int]:
        """Return a selection's rows. After a restore, they are found again by their hashes."""
        if selection.held_out_revision in self.index.revisions:
            return selection.held_out
        matching = self.matching(set(selection.keys))
        return [row for row in matching if self._is_within_reach(row, client)]


def holder_of_server(federation: StoredFederation, held_out: HeldOut) -> Site:
    """Return the site that keeps the lists of the server's own requests. It has no records."""
    if not (site := federation.site(SERVER)).exists():
        site.create_empty(next(held_out.parts())[2])
    return site


def erase_held_out(federation: StoredFederation) -> None:
    """Take what requests name out of the server's splits, before a model is chosen with them."""
    state = federation.state
    if not (local := [r for r in state.requests.values() if state.is_local(r.client)]):
        return
    held_out, done = HeldOut(federation), []
    rows = [row for r in local if r.kind == "client" for row in held_out.rows_of(r.client)]
    for request in (request for request in local if request.client == SERVER):
        (site := holder_of_server(federation, held_out)).exclude(request)
        rows += held_out.named_by(site.selection(request.id), SERVER)
        done.append(request.id)
    for request in (r for r in local if r.has_list and r.client != SERVER):
        with suppress(Damaged):  # that site then fails whenever it is asked to do anything
            selection = federation.site(request.client).selection(request.id)
            rows += held_out.named_by(selection, request.client)
    if held_out.needs_erasing(rows) or state.unconfirmed(SERVER, done):
        with federation.lock():
            held_out.erase(rows)
            if event := federation.state.unconfirmed(SERVER, done):
                federation.record(Erased(client=SERVER, requests=event))
