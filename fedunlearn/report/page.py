"""Writes the report: one HTML file that needs nothing else, and the requests as a spreadsheet."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from fedunlearn.exhibits import exhibits
from fedunlearn.report import charts, wording
from fedunlearn.request import Request
from fedunlearn.spreadsheet import spreadsheet
from fedunlearn.status import status_of
from fedunlearn.store.atomic import write_atomically
from fedunlearn.store.federation import Federation
from fedunlearn.units import percent, size

COLUMNS = ["request", "filed", "kind", "client", "label", "status", "method", "verdict"]


def write_report(federation: Federation, *, images: bool = False) -> Path:
    state, status = federation.state, status_of(federation)
    dataset, public = state.settings.dataset, state.settings.is_published
    requests = [state.requests[row["request"]] for row in status["requests"]]
    templates = Environment(
        loader=PackageLoader("fedunlearn.report"), autoescape=True, undefined=StrictUndefined
    )
    templates.filters |= {"percent": percent, "size": size}
    page = templates.get_template("report.html").render(
        name=federation.directory.resolve().name,
        dataset=Path(dataset).name,
        state=state,
        head=federation.head,
        wording=wording,
        curve=charts.training_curve(state) if state.rounds else None,
        cases=[_case(federation, request, images=images or public) for request in requests],
    )
    write_atomically(federation.directory / "report.csv", spreadsheet(COLUMNS, status["requests"]))
    write_atomically(path := federation.directory / "report.html", page.encode())
    return path


def _case(federation: Federation, request: Request, *, images: bool) -> dict[str, Any]:
    state = federation.state
    receipt, attention = state.receipts.get(request.id), state.attention.get(request.id)
    losses = receipt.forget_set.losses if receipt and receipt.forget_set else None
    shown = exhibits(federation, request) if attention and images else None
    if shown and attention and attention["original"].images != shown.digest():
        shown = None  # a later request has removed one of the images that the maps are of
    return {
        "request": request,
        "number": list(state.requests).index(request.id) + 1,
        "receipt": receipt,
        "answer": wording.answer(request, state),
        "histograms": charts.loss_histograms(losses) if losses else [],
        "panels": charts.attention_panels(shown, attention) if shown and attention else None,
        "images_withheld": bool(attention) and not images,
    }
