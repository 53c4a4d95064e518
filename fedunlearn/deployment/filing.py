"""Files a request at a deployed site. Its records leave training at once; its ids go nowhere."""

from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from fedunlearn.data.cache import ERASED
from fedunlearn.data.dataset import canonical, class_index
from fedunlearn.data.id_list import read_ids
from fedunlearn.deployment.joining import open_site
from fedunlearn.errors import BadInput
from fedunlearn.intake import Ask
from fedunlearn.request import Filing, Kind, new_id, reportable
from fedunlearn.store.index import unknown_ids
from fedunlearn.store.lock import locked
from fedunlearn.store.mailbox import Mailbox
from fedunlearn.store.site import Selection, Site


def file_request(directory: Path, ask: Ask) -> str:
    """Return the request's id. Asking again gives the same request."""
    site, invitation = open_site(directory)
    if ask.things_named != 1:
        raise BadInput("Give exactly one of --records, --patient, --class and --all.")
    label = None if ask.label is None else class_index(ask.label, invitation.classes)
    with locked(directory / "requests"):
        earlier = Mailbox(site).requests()
        kind, selection = _select(site, ask, label)
        if kind in ("class", "client"):
            same = next((r.id for r in earlier if (r.kind, r.label) == (kind, label)), None)
        else:
            lists = (r.id for r in earlier if r.kind in ("records", "patient"))
            same = site.request_naming(selection, lists)
        if same:
            return same
        if any(request.kind == "client" for request in earlier):
            raise BadInput("This site has asked to withdraw; that covers all of its records.")
        if label is not None and not selection.rows:
            raise BadInput(f'This site has no record of class "{invitation.classes[label]}".')
        count = reportable(int(np.sum(site.records.labels[selection.rows] != ERASED)))
        filing = Filing(id=new_id(), kind=kind, records=count, label=label, time=datetime.now(UTC))
        site.exclude_selection(filing.id, Selection(rows=selection.rows, filing=filing))
    return filing.id


def _select(site: Site, ask: Ask, label: int | None) -> tuple[Kind, Selection]:
    if ask.records is not None:
        ids, known = read_ids(ask.records), set(site.index.columns["ids"])
        if missing := [name for name in ids if name not in known]:
            raise BadInput(unknown_ids(site.name, missing, ids))
        return "records", Selection(rows=site.index.rows_with("ids", ids))
    if ask.patient is not None:
        if not any(site.index.columns["patients"]):
            raise BadInput("This site's data names no patients; give the records with --records.")
        if not (rows := site.index.rows_with("patients", [canonical(ask.patient)])):
            raise BadInput(f'This site has no patient "{ask.patient}".')
        return "patient", Selection(rows=rows)
    return "client" if label is None else "class", site.all_of(label)
