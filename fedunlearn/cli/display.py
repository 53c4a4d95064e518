"""Everything that is shown to a person. Names come from users, so nothing is read as markup."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rich import box, progress
from rich.console import Console
from rich.table import Table

from fedunlearn.progress import News, Notice, Progress, Reporter
from fedunlearn.receipt import Receipt
from fedunlearn.store.events import Scored
from fedunlearn.units import percent

out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)
COLOURS = {"exact": "green", "forgotten": "green", "suppressed": "yellow", "inconclusive": "yellow"}


def show_table(columns: Iterable[str], rows: Iterable[Iterable[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD)
    for column in columns:
        table.add_column(column, overflow="fold")
    for row in rows:
        table.add_row(*row)
    out.print(table, soft_wrap=False)


def show_notice(news: News) -> None:
    if isinstance(news, Notice):
        err.print(news.text, style="yellow")


@contextmanager
def progress_bars() -> Iterator[Reporter]:
    """Show a run's news on standard error: bars on a terminal, plain lines in a log."""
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

    def report(news: News) -> None:
        show_notice(news)
        if isinstance(news, Progress):
            key = news.task, news.total
            if key in tasks and news.done == 0:
                bars.remove_task(tasks.pop(key))  # begun again, so its old speed says nothing
            if key not in tasks:
                tasks[key] = bars.add_task(news.task, True, news.total, news.done, detail="")
            bars.update(tasks[key], completed=news.done, detail=news.detail)
            if bars.disable:
                left = next(task for task in bars.tasks if task.id == tasks[key]).time_remaining
                parts = [f"{news.task} {news.done}/{news.total}", news.detail]
                err.print(", ".join(filter(None, [*parts, f"{left:.0f} s left" if left else ""])))

    with bars:
        yield report


def show_score(score: Scored | None) -> None:
    if score:
        marker = score.marker_success
        success = "" if marker is None else f", marker success {percent(marker)}"
        out.print(f"Test accuracy {percent(score.accuracy)}{success}.")


def show_receipt(receipt: Receipt, path: Path | None) -> None:
    state = f"would be {receipt.status}" if receipt.dry_run else f"is {receipt.status}"
    partial = " (partial)" if receipt.partial else ""
    out.print(
        f"Request {receipt.request} {state}{partial}: {receipt.verdict}, by {receipt.method}.",
        style=f"bold {'red' if receipt.refusals else COLOURS[receipt.verdict]}",
    )
    for line in dict.fromkeys(receipt.reasons + receipt.refusals):
        out.print(f"  {line}")
    before, after = receipt.validation.before, receipt.validation.after
    if after:
        out.print(
            f"  Validation accuracy: {percent(before.accuracy)} -> {percent(after.accuracy)}."
        )
    if receipt.audit:
        others = len(set(receipt.audit.traffic.contacted) - set(receipt.traffic.contacted))
        out.print(
            f"  Audit against a retrained model: {receipt.audit.verdict}. "
            f"It involved {others} clients that the unlearning did not."
        )
    elif receipt.verdict == "forgotten":
        out.print("  No retrained model was compared with this one; --audit does that.")
    if receipt.status == "applied" and receipt.older_models_kept:
        out.print(
            f"  keep-history is on: {len(receipt.older_models_kept)} older files hold the data."
        )
    for export in receipt.earlier_exports:
        out.print(f"  {export.file}, exported on {export.time[:10]}, may still hold the data.")
    for step in receipt.next_steps:
        out.print(step)
    out.print(f"Receipt: {path}" if path else "This was a dry run; nothing was recorded.")
