"""The commands that read or copy a stored federation: status, export, report and verify."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from fedunlearn.api.federation import Federation
from fedunlearn.cli import options
from fedunlearn.cli.display import REOPENED, err, out, show_notice, show_requests, show_score
from fedunlearn.deployment.site import is_site, open_site
from fedunlearn.errors import BadInput, Failure
from fedunlearn.federation import verification
from fedunlearn.federation.status import row_of
from fedunlearn.formatting import counted
from fedunlearn.report.figures import describe_progress
from fedunlearn.store.keys import read_private_key
from fedunlearn.store.mailbox import Mailbox

MAX_SHOWN = 100


def status(directory: options.Directory, as_json: options.Json = False) -> None:
    """Show requests, overdue and open ones first, then training and clients. Works while busy."""
    federation = Federation(directory, progress=show_notice)
    found, state = federation.status(), federation.stored.state
    if as_json:
        print(json.dumps(found.model_dump(mode="json"), indent=2))
        return

    show_requests(
        list(map(row_of, found.requests[:MAX_SHOWN])), ["kind", "client", "method", "verdict"]
    )
    if (more := len(found.requests) - MAX_SHOWN) > 0:
        out.print(f"{counted(more, 'more request')}, none more urgent; --json lists them all.")
    for request, error in state.errors.items():
        out.print(f"Request {request} last failed with: {error}", style="red")
    for request in sorted(state.reopened):
        out.print(f"Request {request} is open again. {REOPENED}", style="red")
    if retraining := found.retraining:
        out.print(f"A retraining has done {retraining.round} of {state.round} rounds.")
        for client, why in retraining.waits_for.items():
            way_on = f"`fedunlearn retrain DIR --without {client}` goes on without it"
            out.print(f"It is paused for {client}: {why}. {way_on}.", style="red")
    elif starts := found.next_retraining:
        out.print(f"If the server is running, it starts to retrain by itself on {starts[:10]}.")
    elif state.outstanding:
        out.print("`fedunlearn retrain DIR` makes every request exact.")
    for row in found.proposals:
        out.print(
            f'{row.client} asks to retire the class "{row.label}". To agree: '
            f"fedunlearn forget DIR --request {row.request}",
            style="yellow",
        )
    progress = f"round {state.round} of {state.planned_rounds}"
    progress = describe_progress(state) if state.settings.is_ridge else progress
    out.print(f"{state.settings.dataset}: {progress}.")
    show_score(state)
    for standing in ("active", "withdrawing", "withdrawn"):
        if names := [client for client in state.clients if state.standing(client) == standing]:
            out.print(f"Clients {standing}: {', '.join(names)}.")
    if retired := found.retired_classes:
        out.print(f"Retired classes: {', '.join(retired)}.")
    if server := found.server:
        out.print(f"The server at {server.address} is {'' if server.running else 'not '}running.")
        for title, names in {
            "Connected": server.connected,
            "Keys revoked": server.revoked,
        }.items():
            if names:
                out.print(f"{title}: {', '.join(names)}.")


def export(
    directory: options.Directory,
    file: Annotated[Path, Argument(metavar="FILE.safetensors", help="Where to write.")],
    force: Annotated[bool, Option("--force", help="Export although a request is open.")] = False,
) -> None:
    """Write the current model's weights for torchvision."""
    Federation(directory).export(file, force=force)
    out.print(f"Wrote {file}.")


def report(
    directory: options.Directory,
    images: Annotated[
        bool, Option("--images", help="Show test images even if the data set is your own.")
    ] = False,
    request: Annotated[
        str | None, Option(metavar="ID", help="Write DIR/letters/ID.html instead; at a site too.")
    ] = None,
    case: options.Case = None,
) -> None:
    """Write DIR/report.html and DIR/report.csv, or a letter about one request."""
    if request is None and (case or is_site(directory)):
        raise BadInput("A site's directory, and --case, are for a letter; name its --request.")
    if request is None:
        out.print(f"Report: {Federation(directory).report(images=images)}")
        return
    from fedunlearn.report.letter import write_letter

    out.print(f"Letter: {write_letter(directory, request, case)}")


def verify(
    path: Annotated[
        Path, Argument(metavar="DIR|FILE", help="A federation, a site, or a signed file.")
    ],
    against: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="A receipt, letter or export kept elsewhere. Repeatable."),
    ] = None,
    key: Annotated[
        Path | None, Option(metavar="FILE", help="For a FILE: federation.pub, or the invitation.")
    ] = None,
) -> None:
    """Check a directory's ledger and files, or one file's signature. It writes nothing."""
    if path.is_file() != (key is not None) or (against and (key or is_site(path))):
        raise BadInput("A signed file needs --key. --against is for a federation's DIR.")
    if key:
        found = list(verification.problems_of_signature(path, key))
        summary = f"{path} is as the federation of {key} signed it."
    elif is_site(path):
        read_private_key(path)
        found = list(verification.problems_of_site(site := open_site(path)[0]))
        summary = f"Intact. Receipts: {len(Mailbox(site).receipt_files())}."
    else:
        found, federation = (opened := Federation(path)).verify(against or []), opened.stored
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
