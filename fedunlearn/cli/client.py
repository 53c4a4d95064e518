"""`fedunlearn client`: what a site runs."""

import json
import time
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from fedunlearn.cli import options
from fedunlearn.cli.display import err, out, show_notice, show_table
from fedunlearn.cli.forget import end_with
from fedunlearn.configuration import gather, parse
from fedunlearn.errors import Failure
from fedunlearn.intake import Ask
from fedunlearn.settings import Runtime
from fedunlearn.simulation.resources import check_fit, this_machine
from fedunlearn.store.lock import is_locked

app = Typer(help="What a site runs: join, file a request, leave.", no_args_is_help=True)
Directory = Annotated[Path, Argument(metavar="DIR", help="The site's own directory.")]
Wait = Annotated[bool, Option("--wait", help="Wait for the receipt, and show it.")]
STAGES = {
    "filed": "The server will fetch it; its records are out of training already.",
    "proposed": "Retiring a class concerns every site, so it waits for the operator.",
    "recorded": "The server has recorded it.",
}


@app.command()
def key(
    directory: Directory,
    new: Annotated[bool, Option("--new", help="Replace a key that was revoked.")] = False,
) -> None:
    """Make the site's key. Only its public half goes to the operator."""
    from fedunlearn.deployment.joining import make_key

    out.print(f"Send {make_key(directory, new=new)} to the operator.")


@app.command()
def join(
    directory: Directory,
    invitation: Annotated[Path, Argument(metavar="INVITATION", help="From the operator.")],
    dataset: options.Dataset = None,
    share: Annotated[
        str | None, Option(metavar="CLIENT", help="Take only what a simulation deals this client.")
    ] = None,
    config: options.Config = None,
    pairs: options.Pairs = None,
) -> None:
    """Read the site's images, and make its key if it has none. Nothing is sent."""
    from fedunlearn.deployment import joining

    given = gather(config, pairs or [], dataset=dataset)
    count = joining.join(directory, invitation, given, share, show_notice)
    out.print(f"{directory} has {count} records. The operator must enrol {directory}/key.pub.")


@app.command()
def start(directory: Directory, config: options.Config = None, pairs: options.Pairs = None) -> None:
    """Run the site's node until it is stopped, or the site has withdrawn."""
    from fedunlearn.deployment.node import run_node

    given = {"runtime.cpus-per-client": this_machine().cores} | gather(config, pairs or [])
    check_fit(runtime := parse(Runtime, given, prefix="runtime."))
    try:
        run_node(directory, runtime, show_notice)
    except KeyboardInterrupt:
        out.print("The node has stopped.")
    else:
        out.print(f"This site has withdrawn. Its receipts are in {directory / 'receipts'}.")


@app.command()
def request(
    directory: Directory,
    records: options.Records = None,
    patient: options.Patient = None,
    label: options.Label = None,
    everything: options.Everything = False,
    wait: Wait = False,
    as_json: options.Json = False,
) -> None:
    """Ask to have records, a patient, a class or the whole site forgotten. No id is sent."""
    from fedunlearn.deployment.filing import file_request
    from fedunlearn.deployment.site_status import site_status
    from fedunlearn.receipt import Receipt

    name = file_request(directory, Ask(None, records, patient, label, everything))
    told = None
    while True:
        status = site_status(directory)
        row = next(row for row in status["requests"] if row["request"] == name)
        if row["receipt"]:
            path = Path(row["receipt"])
            return end_with(Receipt.model_validate_json(path.read_bytes()), path, as_json=as_json)
        if status["withdrawn"]:
            raise Failure("The operator has withdrawn this site; see `fedunlearn client status`.")
        news = [f"Request {name} is {row['status']}.", STAGES[row["status"]]]
        news += [f"The last try failed: {row['error']}"] if row["error"] else []
        news += [] if status["running"] else ["It needs the node: `fedunlearn client start`."]
        if news != told:
            (err if wait or as_json else out).print(" ".join(told := news))
        if not wait:
            return print(json.dumps(row, indent=2)) if as_json else None
        time.sleep(0.5)


@app.command()
def leave(directory: Directory, as_json: options.Json = False) -> None:
    """Withdraw the site, and wait for its receipt. Then its key is revoked."""
    request(directory, everything=True, wait=True, as_json=as_json)


@app.command()
def status(directory: Directory, as_json: options.Json = False) -> None:
    """Show the site's requests and receipts."""
    from fedunlearn.deployment.site_status import site_status

    document = site_status(directory)
    if as_json:
        print(json.dumps(document, indent=2))
        return
    if requests := document["requests"]:
        columns = ["request", "status", "kind", "records", "verdict"]
        cells = (["-" if r[key] is None else str(r[key]) for key in columns] for r in requests)
        show_table(map(str.title, columns), cells)
    for row in requests:
        if row["error"]:
            out.print(f"Request {row['request']} last failed with: {row['error']}", style="red")
        if row["receipt"]:
            out.print(f"Receipt: {row['receipt']}")
    name = document["name"] or "This site, which the server has not yet named,"
    if document["withdrawn"]:
        out.print(f"{name} has withdrawn from {document['server']}.")
    else:
        node = "running" if document["running"] else "not running"
        out.print(f"{name} has {document['records']} records to train on. Its node is {node}.")


@app.command()
def health(directory: Directory) -> None:
    """Exit 0 if the site's node is running, and 1 if not."""
    if not is_locked(directory):
        raise Failure(f"The node of {directory} is not running.")
    out.print("The node is running.")
