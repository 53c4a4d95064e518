"""`fedunlearn status`."""

import json

from fedunlearn.cli import options
from fedunlearn.cli.display import REOPENED, err, out, show_requests, show_score
from fedunlearn.deployment.post import Post
from fedunlearn.federation.status import status_of
from fedunlearn.store.federation import Federation
from fedunlearn.units import percent


def status(directory: options.Directory, as_json: options.Json = False) -> None:
    """Show requests, overdue and open ones first, then training and clients. Works while busy."""
    federation = Federation(directory)
    state, document = federation.state, status_of(federation, Post(directory).connected())
    if federation.rollbacks:
        err.print(federation.rollback_notice, style="red")
    if as_json:
        print(json.dumps(document, indent=2))
        return

    show_requests(document["requests"], ["kind", "client", "method", "verdict"])
    for request, error in state.errors.items():
        out.print(f"Request {request} last failed with: {error}", style="red")
    for request in sorted(state.reopened):
        out.print(f"Request {request} is open again. {REOPENED}", style="red")
    if retraining := document["retraining"]:
        out.print(f"A retraining has done {retraining['round']} of {state.round} rounds.")
        for client, why in retraining["waits_for"].items():
            way_on = f"`fedunlearn retrain DIR --without {client}` goes on without it"
            out.print(f"It is paused for {client}: {why}. {way_on}.", style="red")
    elif starts := document["next_retraining"]:
        out.print(f"The running server starts to retrain by itself on {starts[:10]}.")
    elif state.outstanding:
        out.print("`fedunlearn retrain DIR` makes every request exact.")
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
