"""`fedunlearn report`."""

from typing import Annotated

from typer import Option

from fedunlearn.cli import options
from fedunlearn.cli.display import out
from fedunlearn.deployment.joining import is_site
from fedunlearn.errors import BadInput
from fedunlearn.store.federation import Federation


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
        report_on(Federation(directory), images=images)
        return
    from fedunlearn.report.letter import write_letter

    out.print(f"Letter: {write_letter(directory, request, case)}")


def report_on(federation: Federation, *, images: bool = False) -> None:
    from fedunlearn.report.page import write_report

    out.print(f"Report: {write_report(federation, images=images)}")
