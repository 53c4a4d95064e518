"""`fedunlearn forget`."""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from fedunlearn.cli import options
from fedunlearn.cli.display import progress_bars, show_receipt
from fedunlearn.configuration import Section, dotted, gather, parse, split_off
from fedunlearn.errors import Failure
from fedunlearn.job import Forget, Job
from fedunlearn.methods import DEFAULT, METHODS, PREFIX, find_method
from fedunlearn.receipt import Receipt
from fedunlearn.settings import Guard, Runtime
from fedunlearn.simulation import intake
from fedunlearn.simulation.launch import run_job
from fedunlearn.simulation.resources import check_fit
from fedunlearn.store.federation import Federation

STILL_OPEN = 3
METHOD_HELP = "\b\nMethods:\n" + "\n".join(
    f"  {method.name:<15} {method.summary}. Needs {method.needs.value}."
    for method in METHODS.values()
)


class ForgetSettings(Section):
    guard: Guard = Guard()
    runtime: Runtime = Runtime()


def forget(
    directory: options.Directory,
    client: Annotated[str | None, Option(metavar="NAME", help="Who holds the data.")] = None,
    records: Annotated[
        Path | None, Option(metavar="FILE", help="Record ids: one a line, or a CSV's id column.")
    ] = None,
    patient: Annotated[str | None, Option(metavar="ID", help="One patient's records.")] = None,
    label: Annotated[str | None, Option("--class", metavar="LABEL", help="Retire a class.")] = None,
    everything: Annotated[bool, Option("--all", help="Withdraw the client.")] = False,
    request: Annotated[str | None, Option(metavar="ID", help="Resume an earlier request.")] = None,
    method: Annotated[str, Option(metavar="NAME", help="See below.")] = DEFAULT,
    dry_run: Annotated[bool, Option("--dry-run", help="Get the receipt; change nothing.")] = False,
    as_json: options.Json = False,
    config: options.Config = None,
    pairs: options.Pairs = None,
) -> None:
    """Remove records, a patient, a class or a whole client from the model."""
    federation = Federation(directory)
    method_settings, given = split_off(gather(config, pairs or []), PREFIX)
    chosen = find_method(method)
    if method_settings:
        chosen.settings(method_settings)
    stored = dotted(federation.state.settings.guard.model_dump(), "guard.")
    settings = parse(ForgetSettings, stored | given)
    check_fit(settings.runtime)

    with federation.lock():
        ask = intake.Ask(client, records, patient, label, everything, request)
        draft = intake.check(federation, ask)
        step = Forget(
            request=draft.request,
            guard=settings.guard,
            method=chosen.name,
            settings=method_settings,
            dry_run=dry_run,
        )
        receipt = _serve(federation, draft, step, settings.runtime)

    if as_json:
        print(receipt.to_json(), end="")
    else:
        show_receipt(receipt, None if receipt.dry_run else federation.receipt_path(receipt.request))
    if receipt.status == "open":
        raise Exit(STILL_OPEN)


def _serve(federation: Federation, draft: intake.Draft, step: Forget, runtime: Runtime) -> Receipt:
    request = draft.request.id
    with intake.filed(federation, draft, dry_run=step.dry_run):
        if federation.state.is_settled_for(request, exact=find_method(step.method).exact):
            return federation.state.receipts[request]
        try:
            with progress_bars() as report:
                return run_job(federation, Job(runtime=runtime, steps=[step]), report)[0]
        except Failure as error:
            if step.dry_run:
                raise
            raise Failure(f"{error} Request {request} is recorded; repeat it to resume.") from None
