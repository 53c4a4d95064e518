"""Checks a federation's files against its ledger, a site's files, and signatures."""

import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from fedunlearn.data.cache import load_records
from fedunlearn.errors import BadInput, Failure
from fedunlearn.federation.held_out import HeldOut
from fedunlearn.files import read_text
from fedunlearn.receipt import Receipt
from fedunlearn.store.events import Answered, SigningKey, read_event
from fedunlearn.store.federation import SERVER_SPLITS, StoredFederation
from fedunlearn.store.mailbox import Mailbox, is_lost
from fedunlearn.store.signing import (
    SIGNATURE,
    is_signed,
    load_public_key,
    page_document,
    read_export_document,
)
from fedunlearn.store.site import Site
from fedunlearn.store.state import sealed

READERS: dict[str, Callable[[Path], dict[str, Any]]] = {
    ".safetensors": read_export_document,
    ".html": lambda path: page_document(read_text(path)),
}
"""Any other file is taken for a receipt."""


def problems(federation: StoredFederation, copies: Sequence[Path] = ()) -> Iterator[str]:
    """Yield all that is wrong. `copies` are receipts, letters and exports kept somewhere else.

    Opening the federation has checked the ledger's chain.
    """
    state = federation.state
    if not federation.ledger.head_file.exists():
        yield f"{federation.ledger.head_file} is missing, so a dropped last event might not show."
    if federation.rollbacks:
        yield federation.rollback_notice
    if state.reopened:
        yield (
            f"The ledger comes from a backup, and lacks the receipts of {len(state.reopened)} "
            "requests. The model may hold their data again, until it is retrained."
        )
    yield from _problems_of_files(federation)

    expected = {federation.receipt_path(request): r for request, r in state.receipts.items()}
    for path in sorted({*expected, *(federation.directory / "receipts").glob("*.json")}):
        if not path.exists():
            yield f"The receipt {path} is missing."
        elif path not in expected:
            yield f"The ledger knows nothing of the receipt {path}."
        elif not _says(path, expected[path], state.signing_keys):
            yield f"The receipt {path} is not the one in the ledger."
    for path in copies:
        yield from _problems_of_copy(federation, path)


def problems_of_site(site: Site) -> Iterator[str]:
    """Yield all that is wrong in a deployed site's directory."""
    mailbox = Mailbox(site)
    if damaged := [*site.problems(), *mailbox.problems()]:
        yield from map(str, damaged)
        return
    for path in mailbox.receipt_files():
        if not mailbox.is_genuine(path.read_text("utf-8")):
            yield f"The receipt {path} does not have the federation's signature."
    heard, exclusions = mailbox.heard(), site.exclusions()
    for request, receipt in mailbox.receipts().items():
        if is_lost(receipt, heard):
            yield f"The server's ledger lacks the receipt of request {request}."
    erased = {status.request for status in (heard.statuses if heard else []) if status.erased}
    for listed in mailbox.requests():
        is_erased = listed.id in erased or (listed.kind == "client" and mailbox.has_withdrawn)
        if is_erased and not site.has_erased(listed):
            yield f"Images of request {listed.id} are still here; `client start` erases them."
        if listed.has_list and listed.id not in exclusions:
            yield (
                f"The list of records for request {listed.id} is lost, so this site cannot train. "
                f"Name them again with `fedunlearn client request DIR --request {listed.id} ...`."
            )


def problems_of_signature(path: Path, key_file: Path) -> Iterator[str]:
    """Check one receipt, letter or export. `key_file` is `federation.pub`, or an invitation."""
    document, key = _read(path), read_text(key_file)
    try:
        load_public_key(key := json.loads(key)["signing_key"] if key.startswith("{") else key)
    except (AttributeError, KeyError, ValueError):
        raise BadInput(f"{key_file} holds no federation's public key.") from None
    if not document.get(SIGNATURE):
        yield f"{path} has no signature. Check it with `fedunlearn verify DIR --against FILE`."
    elif not is_signed(document, key):
        yield f"{path} was altered, or is not from the federation of {key_file}."


def _problems_of_files(federation: StoredFederation) -> Iterator[str]:
    for store, kept in federation.kept_files():
        for checkpoint in kept:
            try:
                store.read(checkpoint)
            except Failure as problem:
                yield str(problem)
        for file in sorted(set(store.files()) - {checkpoint.file for checkpoint in kept}):
            yield f"{store.directory / file} should not exist, and may hold forgotten data."
    state = federation.state
    try:
        for split in SERVER_SPLITS:
            load_records(federation.directory / "data" / split)
        _ = HeldOut(federation).index.columns
    except Failure as problem:
        yield str(problem)
    for site in federation.local_sites:
        yield from (damaged := [str(problem) for problem in site.problems()])
        for request in [] if damaged else state.to_erase(site.name):
            if site.name in state.erasures.get(request.id, {}) and not site.has_erased(request):
                yield f"{site.directory} holds images of request {request.id} again."


def _read(path: Path) -> dict[str, Any]:
    try:
        read = READERS.get(path.suffix)
        document = read(path) if read else json.loads(path.read_bytes())
        if isinstance(document["ledger_head"], str):
            return dict(document)
    except (OSError, KeyError, TypeError, ValueError, SafetensorError):
        pass
    raise BadInput(f"{path} cannot be read as a receipt, an export or a signed letter.")


def _says(path: Path, receipt: Receipt, keys: Sequence[str]) -> bool:
    try:
        document = _read(path)
    except BadInput:
        return False
    if receipt.format == 1:
        return document == receipt.as_issued()
    is_same = document | {SIGNATURE: None} == receipt.as_issued()
    return is_same and any(is_signed(document, key) for key in keys)


def _problems_of_copy(federation: StoredFederation, path: Path) -> Iterator[str]:
    """Check a receipt, a letter or an export that left the directory against the ledger."""
    document, keys = _read(path), federation.state.signing_keys
    entries = federation.ledger.entries()
    entry = next((entry for entry in entries if entry.hash == document["ledger_head"]), None)
    if entry is None:
        yield f"{path} was issued from a ledger event that this ledger does not have."
    elif path.suffix not in READERS:
        event = read_event(entry.body)
        issued = event.receipts if isinstance(event, Answered) else []
        sites = federation.state.clients_at(entry.number)
        both = [*issued, *(receipt.without_names(sites) for receipt in issued)]
        if not any(_says(path, sealed(receipt, entry), keys) for receipt in both):
            yield f"The receipt {path} is not the one in the ledger."
    elif not any(is_signed(document, key) for key in keys):
        # An export from before the first key has no signature. A later one must have it.
        earlier = (read_event(e.body) for e in entries[: entry.number])
        if any(isinstance(event, SigningKey) for event in earlier):
            yield f"{path} was altered: it does not have the federation's signature."
