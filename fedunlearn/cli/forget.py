"""`fedunlearn forget`."""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from fedunlearn import intake
from fedunlearn.cli import options
from fedunlearn.cli.display import err, progress_bars, show_receipt
from fedunlearn.configuration import gather
from fedunlearn.errors import Failure
from fedunlearn.job import Forget, Job, Plan
from fedunlearn.methods import DEFAULT, methods
from fedunlearn.receipt import Receipt
from fedunlearn.running import run_job
from fedunlearn.simulation.resources import check_fit
from fedunlearn.store.federation import Federation

STILL_OPEN = 3
METHOD_HELP = "\b\nMethods:\n" + "\n".join(
    f"  {method.name:<17} {method.summary}.\n{'':<20}Needs {method.needs.value}."
    for method in methods().values()
)


def forget(
    directory: options.Directory,
    client: Annotated[str | None, Option(metavar="NAME", help="Who holds the data.")] = None,
    records: options.Records = None,
    patient: options.Patient = None,
    label: options.Label = None,
    everything: options.Everything = False,
    request: Annotated[str | None, Option(metavar="ID", help="Resume an earlier request.")] = None,
    method: Annotated[str, Option(metavar="NAME", help="See below.")] = DEFAULT,
    at: options.At = None,
    audit: options.Audit = False,
    recovery_rounds: Annotated[
        int | None, Option(metavar="N", help="Rounds with the other clients after the method (0).")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Get the receipt; change nothing.")] = False,
    as_json: options.Json = False,
    config: options.Config = None,
    pairs: options.Pairs = None,
) -> None:
    """Remove records, a patient, a class or a whole client from the model."""
    federation = Federation(directory)
    given = gather(config, pairs or [], recovery_rounds=recovery_rounds, at=at)
    plan = Plan.checked(
        method, given, federation.state.settings.guard, audit=audit, dry_run=dry_run
    )
    check_fit(plan.options.runtime)
    with federation.lock():
        ask = intake.Ask(client, records, patient, label, everything, request)
        draft = intake.check(federation, ask)
        receipt = _serve(federation, draft, plan.serving(draft.request, federation.state))

    path = None if receipt.dry_run else federation.receipt_path(receipt.request)
    end_with(receipt, path, as_json=as_json)


def end_with(receipt: Receipt, path: Path | None, *, as_json: bool) -> None:
    if as_json:
        print(receipt.to_json(), end="")
    else:
        show_receipt(receipt, path)
    if receipt.status == "open":
        raise Exit(STILL_OPEN)


def _serve(federation: Federation, draft: intake.Draft, step: Forget) -> Receipt:
    request = draft.request.id
    with intake.filed(federation, draft, dry_run=step.dry_run):
        if step.is_settled(federation.state):
            if step.audit and not federation.state.receipts[request].audit:
                err.print(
                    f"Request {request} was applied without an audit; it is too late for one."
                )
            return federation.state.receipts[request]
        job = Job(runtime=step.options.runtime, steps=[step])
        try:
            with progress_bars() as report:
                return run_job(federation, job, report)[0]
        except Failure as error:
            if step.dry_run:
                raise
            raise Failure(f"{error} Request {request} is recorded; repeat it to resume.") from None
