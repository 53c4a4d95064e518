"""Everything that is shown to a person. Names come from users, so nothing is read as markup."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich import box, progress
from rich.console import Console
from rich.table import Table

from fedunlearn.findings import SUBJECTS
from fedunlearn.formatting import percent
from fedunlearn.progress import Notice, Progress, ProgressEvent, Reporter
from fedunlearn.receipt import Receipt
from fedunlearn.report.figures import describe_score, site_score_rows
from fedunlearn.store.state import State

out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)
COLOURS = {"exact": "green", "forgotten": "green", "suppressed": "yellow", "inconclusive": "yellow"}
REOPENED = "The server was restored from a backup that lacks its receipt; a retraining settles it."


def show_table(columns: Iterable[str], rows: Iterable[Iterable[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for column in columns:
        table.add_column(column, overflow="fold")
    for row in rows:
        table.add_row(*row)
    # In a pipe, a folded cell would break an id in two.
    console = (
        out if out.is_terminal else Console(markup=False, highlight=False, emoji=False, width=400)
    )
    console.print(table, soft_wrap=False)


def show_requests(rows: Sequence[dict[str, Any]], columns: list[str]) -> None:
    """Show a table of requests: each one's name and status, these columns, and its dates."""

    def cells(row: dict[str, Any]) -> list[str]:
        own = (
            "-" if row[key] is None else str(row[key]) for key in ["request", "status", *columns]
        )
        due = (row["due"] or "-")[:10] + " OVERDUE" * row["overdue"]
        return [*own, row["filed"][:10], due]

    if rows:
        show_table(
            map(str.title, ["request", "status", *columns, "filed", "due"]), map(cells, rows)
        )


def show_notice(event: ProgressEvent) -> None:
    if isinstance(event, Notice) and event.is_warning:
        err.print(event.text, style="yellow")
    elif isinstance(event, Notice):  # a terminal's bars would overwrite standard output
        (err if err.is_terminal else out).print(event.text)


@contextmanager
def progress_bars() -> Iterator[Reporter]:
    """Show a run's events on standard error: bars on a terminal, plain lines in a log."""
    bars = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=24),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        progress.TextColumn("{task.fields[detail]}", markup=False),
        console=err,
        speed_estimate_period=3600,
        redirect_stdout=False,
        disable=not err.is_terminal,
    )
    tasks: dict[tuple[str, int], progress.TaskID] = {}

    def report(event: ProgressEvent) -> None:
        show_notice(event)
        if isinstance(event, Progress):
            key = event.task, event.total
            if key in tasks and event.done == 0:
                bars.remove_task(tasks.pop(key))  # begun again, so its old speed says nothing
            if key not in tasks:
                tasks[key] = bars.add_task(event.task, True, event.total, event.done, detail="")
            bars.update(tasks[key], completed=event.done, detail=event.detail)
            if bars.disable:
                left = next(task for task in bars.tasks if task.id == tasks[key]).time_remaining
                parts = [f"{event.task} {event.done}/{event.total}", event.detail]
                err.print(", ".join(filter(None, [*parts, f"{left:.0f} s left" if left else ""])))

    with bars:
        yield report


def show_score(state: State) -> None:
    for line in describe_score(state):
        out.print(line)
    if rows := site_score_rows(state):
        show_table(rows[0], rows[1:])


def show_receipt(receipt: Receipt, path: Path | None) -> None:
    state = f"would be {receipt.status}" if receipt.dry_run else f"is {receipt.status}"
    partial = " (partial)" if receipt.partial else ""
    out.print(
        f"Request {receipt.request} {state}{partial}: {receipt.verdict}, by {receipt.method}.",
        style=f"bold {'red' if receipt.refusals else COLOURS[receipt.verdict]}",
    )
    for line in dict.fromkeys(receipt.reasons + receipt.refusals):
        out.print(f"  {line}")
    for part in receipt.parts:
        if part.part:
            count = f" ({part.records:,} records)" if part.records else ""
            out.print(f"  For {SUBJECTS[part.part]}{count}: {part.verdict}.")
    before, after = receipt.validation.before, receipt.validation.after
    if before and after and receipt.candidate != receipt.model_before:
        change = f"{percent(before.accuracy)} -> {percent(after.accuracy)}"
        is_in_use = receipt.status == "applied" and not receipt.dry_run
        out.print(f"  Validation accuracy{'' if is_in_use else ', had it been used'}: {change}.")
    if receipt.audit:
        others = len(set(receipt.audit.traffic.contacted) - set(receipt.traffic.contacted))
        out.print(
            f"  Audit against a retrained model: {receipt.audit.verdict}. "
            f"It involved {others} clients that the unlearning did not."
        )
    elif receipt.verdict == "suppressed":
        out.print("  No retrained model was compared with this one; --audit does that.")
    if receipt.status == "applied" and receipt.older_models_kept:
        out.print(
            f"  keep-history is on: {len(receipt.older_models_kept)} older files may hold the data."
        )
    for copy in receipt.earlier_exports + receipt.earlier_backups:
        out.print(f"  {copy.file}, written on {copy.time[:10]}, may still hold the data.")
    for step in receipt.next_steps:
        out.print(step)
    if receipt.dry_run:
        out.print("This was a dry run; nothing was recorded.")
    elif path:
        out.print(f"Receipt: {path}")
