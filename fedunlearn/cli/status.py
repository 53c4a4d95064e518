"""`fedunlearn status`."""

import json

from fedunlearn.cli import options
from fedunlearn.cli.display import out, show_score, show_table
from fedunlearn.status import status_of
from fedunlearn.store.federation import Federation
from fedunlearn.units import percent


def status(directory: options.Directory, as_json: options.Json = False) -> None:
    """Show requests, open ones first, then training and clients. Works on a busy federation."""
    federation = Federation(directory)
    state, document = federation.state, status_of(federation)
    if as_json:
        print(json.dumps(document, indent=2))
        return

    if requests := document["requests"]:
        columns = ["request", "status", "kind", "client", "method", "verdict"]
        show_table(map(str.title, columns), ([r[key] or "-" for key in columns] for r in requests))
    for request, error in state.errors.items():
        out.print(f"Request {request} last failed with: {error}", style="red")
    for row in document["proposals"]:
        out.print(
            f'{row["client"]} asks to retire the class "{row["label"]}". To agree: '
            f"fedunlearn forget DIR --request {row['request']}",
            style="yellow",
        )
    out.print(f"{state.settings.dataset}: round {state.round} of {state.planned_rounds}.")
    if state.rounds:
        out.print(f"Validation accuracy after that round {percent(state.rounds[-1].val_accuracy)}.")
    show_score(state.score)
    for standing in ("active", "withdrawing", "withdrawn"):
        if names := [client for client in state.clients if state.standing(client) == standing]:
            out.print(f"Clients {standing}: {', '.join(names)}.")
    if retired := document["retired_classes"]:
        out.print(f"Retired classes: {', '.join(retired)}.")
    if server := document["server"]:
        out.print(
            f"The server at {server['address']} is {'' if server['running'] else 'not '}running."
        )
        for title, names in {
            "Connected": server["connected"],
            "Keys revoked": server["revoked"],
        }.items():
            if names:
                out.print(f"{title}: {', '.join(names)}.")
