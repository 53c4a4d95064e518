"""Writes the report: one HTML file that needs nothing else, and the requests as a spreadsheet."""

from pathlib import Path
from typing import Any

from fedunlearn.federation.evaluation import gradcam_samples
from fedunlearn.federation.status import (
    checked_on_disk,
    request_statuses,
    row_of,
)
from fedunlearn.files import spreadsheet, write_atomically
from fedunlearn.report import charts, statements, wording
from fedunlearn.report.figures import describe_score, site_score_rows
from fedunlearn.report.rendering import render
from fedunlearn.request import RequestStatus
from fedunlearn.store.federation import StoredFederation

COLUMNS = [
    "request",
    "filed",
    "kind",
    "client",
    "label",
    "status",
    "method",
    "verdict",
    "due",
    "overdue",
]


def write_report(federation: StoredFederation, *, images: bool = False) -> Path:
    state = federation.state
    statuses = [checked_on_disk(federation, status) for status in request_statuses(federation)]
    images = images or state.settings.is_published
    panels, numbers = charts.Panels(), {request: n for n, request in enumerate(state.requests, 1)}
    cases = [
        _case(federation, status, panels if images else None) | {"number": numbers[status.request]}
        for status in statuses
    ]
    page = render(
        "report.html",
        name=federation.directory.resolve().name,
        dataset=Path(state.settings.dataset).name,
        state=state,
        head=federation.head,
        wording=wording,
        curve=charts.training_curve(state)
        if state.rounds and not state.settings.is_ridge
        else None,
        score=describe_score(state),
        site_rows=site_score_rows(state),
        cases=cases,
        images=panels.images,
    )
    write_atomically(
        federation.directory / "report.csv", spreadsheet(COLUMNS, map(row_of, statuses))
    )
    write_atomically(path := federation.directory / "report.html", page)
    return path


def _case(
    federation: StoredFederation, status: RequestStatus, panels: charts.Panels | None
) -> dict[str, Any]:
    state = federation.state
    request = state.requests[status.request]
    receipt, attention = state.receipts.get(request.id), state.attention.get(request.id)
    evidence = state.evidence.get(request.id, receipt)
    losses = evidence.forget_set.losses if evidence and evidence.forget_set else None
    shown = gradcam_samples(federation, request) if attention and panels else None
    if shown and attention and any(found.images != shown.digest() for found in attention.values()):
        shown = None  # a later request has removed one of the images that the maps are of
    return {
        "status": status,
        "receipt": receipt,
        "evidence": evidence,
        "rows": wording.account(request, status, receipt)
        | statements.statements(status)
        | {"What is left to do": wording.next_step(status)},
        "histograms": charts.loss_histograms(losses) if losses else [],
        "panels": panels.of(shown, attention) if panels and shown and attention else None,
        "images_withheld": bool(attention) and not panels,
    }
