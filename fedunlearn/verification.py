"""Checks a federation's files against its ledger. Opening the federation has checked the chain."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from safetensors import SafetensorError, safe_open

from fedunlearn.errors import BadInput, Failure
from fedunlearn.receipt import Receipt
from fedunlearn.store.events import EVENT, Answered
from fedunlearn.store.federation import Federation
from fedunlearn.store.state import sealed


def problems(federation: Federation, copies: Sequence[Path] = ()) -> Iterator[str]:
    """Yield all that is wrong. `copies` are receipts and exports that were kept somewhere else."""
    state = federation.state
    if not federation.ledger.head_file.exists():
        yield f"{federation.ledger.head_file} is missing, so a dropped last event might not show."

    for store, kept in federation.kept_files():
        for checkpoint in kept:
            try:
                store.read(checkpoint)
            except Failure as problem:
                yield str(problem)
        for file in sorted(set(store.files()) - {checkpoint.file for checkpoint in kept}):
            yield f"{store.directory / file} should not exist, and may hold forgotten data."

    expected = {federation.receipt_path(request): r for request, r in state.receipts.items()}
    for path in sorted({*expected, *(federation.directory / "receipts").glob("*.json")}):
        if not path.exists():
            yield f"The receipt {path} is missing."
        elif path not in expected:
            yield f"The ledger knows nothing of the receipt {path}."
        elif not _says(path, expected[path]):
            yield f"The receipt {path} is not the one in the ledger."
    for path in copies:
        yield from _problems_of_copy(federation, path)


def _says(path: Path, receipt: Receipt) -> bool:
    try:
        return bool(json.loads(path.read_bytes()) == json.loads(receipt.to_json()))
    except ValueError:
        return False


def _problems_of_copy(federation: Federation, path: Path) -> Iterator[str]:
    """Whoever can rewrite the directory can forge a chain, but not the copies that left it."""
    try:
        if path.suffix == ".safetensors":
            with safe_open(path, "numpy") as archive:
                head = archive.metadata()["ledger_head"]
        else:
            head = json.loads(path.read_bytes())["ledger_head"]
    except (OSError, KeyError, TypeError, ValueError, SafetensorError):
        raise BadInput(f"{path} cannot be read as a receipt or an export.") from None
    entry = next((entry for entry in federation.ledger.entries() if entry.hash == head), None)
    if entry is None:
        yield f"{path} was issued from a ledger event that this ledger does not have."
    elif path.suffix != ".safetensors":
        event = EVENT.validate_json(entry.body)
        issued = event.receipts if isinstance(event, Answered) else []
        if not any(_says(path, sealed(receipt, entry)) for receipt in issued):
            yield f"The receipt {path} is not the one in the ledger."
