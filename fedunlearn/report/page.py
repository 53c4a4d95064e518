"""Writes the report: one HTML file that needs nothing else, and the requests as a spreadsheet."""

import csv
import io
import re
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from fedunlearn.data.sources import is_file
from fedunlearn.exhibits import exhibits
from fedunlearn.report import charts, wording
from fedunlearn.request import Request
from fedunlearn.status import status_of
from fedunlearn.store.atomic import write_atomically
from fedunlearn.store.federation import Federation

COLUMNS = ["request", "filed", "kind", "client", "label", "status", "method", "verdict"]
MEDMNIST_FILE = re.compile(
    r"(blood|breast|derma|oct|organ[acs]|path|pneumonia|retina|tissue)mnist(_\d+)?\.npz"
)


def write_report(federation: Federation, *, images: bool = False) -> Path:
    state, status = federation.state, status_of(federation)
    dataset = state.settings.dataset
    public = not is_file(dataset) or bool(MEDMNIST_FILE.fullmatch(Path(dataset).name))
    requests = [state.requests[row["request"]] for row in status["requests"]]
    templates = Environment(
        loader=PackageLoader("fedunlearn.report"), autoescape=True, undefined=StrictUndefined
    )
    templates.filters |= {"percent": wording.percent, "size": wording.size}
    page = templates.get_template("report.html").render(
        name=federation.directory.resolve().name,
        dataset=Path(dataset).name,
        state=state,
        head=federation.head,
        wording=wording,
        curve=charts.training_curve(state) if state.rounds else None,
        cases=[_case(federation, request, images=images or public) for request in requests],
    )
    write_atomically(federation.directory / "report.csv", _spreadsheet(status["requests"]))
    write_atomically(path := federation.directory / "report.html", page.encode())
    return path


def _case(federation: Federation, request: Request, *, images: bool) -> dict[str, Any]:
    state = federation.state
    receipt, attention = state.receipts.get(request.id), state.attention.get(request.id)
    losses = receipt.forget_set.losses if receipt and receipt.forget_set else None
    shown = exhibits(federation, request) if attention and images else None
    return {
        "request": request,
        "number": list(state.requests).index(request.id) + 1,
        "receipt": receipt,
        "answer": wording.answer(request, state),
        "histograms": charts.loss_histograms(losses) if losses else [],
        "panels": charts.attention_panels(shown, attention) if shown and attention else None,
        "images_withheld": bool(attention) and not images,
    }


def _spreadsheet(requests: list[dict[str, Any]]) -> bytes:
    text = io.StringIO()
    rows = ([_as_text(request[column] or "") for column in COLUMNS] for request in requests)
    csv.writer(text).writerows([COLUMNS, *rows])
    return text.getvalue().encode("utf-8-sig")


def _as_text(cell: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless a quote comes first."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell
