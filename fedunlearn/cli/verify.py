"""`fedunlearn verify`."""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from fedunlearn.cli import options
from fedunlearn.cli.display import err, out
from fedunlearn.errors import Failure
from fedunlearn.store.federation import Federation
from fedunlearn.verification import problems


def verify(
    directory: options.Directory,
    against: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="A receipt or an export kept elsewhere. Repeatable."),
    ] = None,
) -> None:
    """Check the ledger's chain, and the receipts and model files against it."""
    federation = Federation(directory)
    with federation.lock():
        found = list(problems(federation, against or []))
    for problem in found:
        err.print(problem, style="red")
    if found:
        raise Exit(Failure.exit_code)
    files = sum(len(kept) for _, kept in federation.kept_files())
    out.print(
        f"Intact. Events: {federation.head.number}; receipts: {len(federation.state.receipts)}; "
        f"model files: {files}.\nLedger head: {federation.head.hash}"
    )
