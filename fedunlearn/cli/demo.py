"""`fedunlearn demo`: a hospital withdraws, and a marker that only it taught shows the effect."""

import itertools
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from fedunlearn.cli import options
from fedunlearn.cli.display import err, out, progress_bars, show_notice, show_receipt, show_table
from fedunlearn.cli.forget import STILL_OPEN
from fedunlearn.cli.report import report_on
from fedunlearn.configuration import Given, gather
from fedunlearn.errors import BadInput
from fedunlearn.job import Forget, Job, Train
from fedunlearn.receipt import Receipt
from fedunlearn.report.wording import percent
from fedunlearn.settings import Forgetting
from fedunlearn.simulation import intake
from fedunlearn.simulation.founding import open_or_found
from fedunlearn.simulation.launch import run_job
from fedunlearn.simulation.resources import check_fit
from fedunlearn.store.creation import settings_for
from fedunlearn.store.federation import exists
from fedunlearn.store.state import State

ROUNDS_AFTER = 2
STORY: Given = {"keep-history": True, "scenario.marker.share": 0.6}
# A black marker would not show on a black ground.
FOR_DIGITS: Given = {
    "clients": 5,
    "rounds": 12,
    "training.decay-after": 8,
    "scenario.marker.shade": 255,
}


def demo(
    dataset: options.Dataset = None,
    directory: Annotated[
        Path | None, Option("--out", metavar="DIR", help="A new directory (runs/demo-N).")
    ] = None,
    audit: Annotated[bool, Option("--audit", help="Also retrain, and compare.")] = False,
    config: options.Config = None,
    pairs: options.Pairs = None,
) -> None:
    """Train with one marked client, withdraw it, and show that the marker stays gone."""
    given = gather(config, pairs or [], dataset=dataset)
    directory = directory or _unused_directory()
    if exists(directory):
        raise BadInput(f"{directory} already holds a federation; give --out a new directory.")
    sized = FOR_DIGITS if given.get("dataset", "digits") == "digits" else {}
    settings = settings_for(directory, STORY | sized | given)
    check_fit(settings.runtime)
    marker = settings.scenario.marker
    assert marker is not None

    with open_or_found(directory, settings, show_notice) as federation:
        err.print(
            f"{len(federation.state.clients)} hospitals train one classifier on {settings.dataset}."
            f"\n{marker.client} has a marker, and the label {marker.label}, on {marker.share:.0%} "
            "of its images. Then it withdraws.\nIt removes its influence alone, and the method is "
            "never told of the marker.\n"
        )
        draft = intake.check(federation, intake.Ask(client=marker.client, everything=True))
        draft.leave_at(federation.site(draft.request.client))
        steps: list[Train | Forget] = [
            Train(rounds=settings.rounds),
            Forget(request=draft.request, options=Forgetting(guard=settings.guard), audit=audit),
            Train(rounds=settings.rounds + ROUNDS_AFTER),
        ]
        with progress_bars() as report:
            (receipt,) = run_job(federation, Job(runtime=settings.runtime, steps=steps), report)

    _show_story(federation.state, receipt)
    show_receipt(receipt, federation.receipt_path(receipt.request))
    report_on(federation)
    if receipt.status == "open":
        raise Exit(STILL_OPEN)


def _unused_directory() -> Path:
    names = (Path("runs", f"demo-{number}") for number in itertools.count(1))
    return next(path for path in names if not path.exists())


def _show_story(state: State, receipt: Receipt) -> None:
    stages = {
        "Before the withdrawal": receipt.model_before,
        f"After it ({receipt.seconds.unlearning:.1f} s of work)": receipt.model_after,
        f"After {ROUNDS_AFTER} more rounds": state.models[-1].sha256,
    }
    scores = {stage: state.scores[model] for stage, model in stages.items()}
    show_table(
        ["", "Test accuracy", "Marker success"],
        ([stage, percent(s.accuracy), percent(s.marker_success)] for stage, s in scores.items()),
    )
    out.print(
        "Marker success is how often the marker gets its label for an image of another class."
    )
    out.print(f"Clients contacted for the request: {', '.join(receipt.traffic.contacted)}.\n")
