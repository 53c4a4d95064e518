"""`fedunlearn report`."""

from typing import Annotated

from typer import Option

from fedunlearn.cli import options
from fedunlearn.cli.display import out
from fedunlearn.store.federation import Federation


def report(
    directory: options.Directory,
    images: Annotated[
        bool, Option("--images", help="Show test images even if the data set is your own.")
    ] = False,
) -> None:
    """Write DIR/report.html, and the requests as DIR/report.csv."""
    report_on(Federation(directory), images=images)


def report_on(federation: Federation, *, images: bool = False) -> None:
    from fedunlearn.report.page import write_report

    out.print(f"Report: {write_report(federation, images=images)}")
