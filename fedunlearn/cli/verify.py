"""`fedunlearn verify`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from fedunlearn.cli.display import err, out
from fedunlearn.deployment.joining import is_site, open_site
from fedunlearn.deployment.keys import read_private_key
from fedunlearn.errors import BadInput, Failure
from fedunlearn.federation import verification
from fedunlearn.store.federation import Federation
from fedunlearn.store.lock import locked_for_reading
from fedunlearn.store.mailbox import Mailbox


def verify(
    path: Annotated[
        Path, Argument(metavar="DIR|FILE", help="A federation, a site, a receipt or an export.")
    ],
    against: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="A receipt or an export kept elsewhere. Repeatable."),
    ] = None,
    key: Annotated[
        Path | None, Option(metavar="FILE", help="For a FILE: federation.pub, or the invitation.")
    ] = None,
) -> None:
    """Check a directory's ledger and files, or one file's signature. It writes nothing."""
    if path.is_file() != (key is not None) or (against and (key or is_site(path))):
        raise BadInput("A receipt or an export needs --key. --against is for a federation's DIR.")
    if key:
        found = list(verification.problems_of_signature(path, key))
        summary = f"{path} is as the federation of {key} signed it."
    elif is_site(path):
        read_private_key(path)
        found = list(verification.problems_of_site(site := open_site(path)[0]))
        summary = f"Intact. Receipts: {len(Mailbox(site).receipt_files())}."
    else:
        federation = Federation(path)
        with locked_for_reading(path, federation.state.mode.lock_patience):
            federation.reload()
            found = list(verification.problems(federation, against or []))
        state, files = federation.state, sum(len(kept) for _, kept in federation.kept_files())
        summary = (
            f"Intact. Events: {federation.head.number}; receipts: {len(state.receipts)}; "
            f"model files: {files}.\nLedger head: {federation.head.hash}"
        )
        summary += (
            f"\nIt was restored from a backup on {state.restored[:10]}." if state.restored else ""
        )
    for problem in found:
        err.print(problem, style="red")
    if found:
        raise Exit(Failure.exit_code)
    out.print(summary)
