"""Finds the records that a person named, at a simulated site or a deployed one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from fedunlearn.data.cache import ERASED
from fedunlearn.data.dataset import canonical, class_index
from fedunlearn.data.id_list import read_ids
from fedunlearn.errors import BadInput
from fedunlearn.federation.simulated_sites import HeldOut
from fedunlearn.request import Kind, RequestSpec
from fedunlearn.store.index import UnknownRecords, unknown_ids
from fedunlearn.store.site import Selection, Site, copies_among
from fedunlearn.units import counted

ONE_KIND = "exactly one of --records, --patient, --class and --all"


@dataclass(frozen=True)
class Selected:
    """The records that one command names."""

    kind: Kind
    label: int | None
    selections: dict[str, Selection]
    """One for each request: by the patient, or else a single one under an empty name."""

    def describe(self, site: str, classes: Sequence[str]) -> str:
        """Say what was selected. Exclusion is for good, so a person should see this first."""
        parts = self.selections.values()
        rows = {row for selection in parts for row in selection.rows}
        copies = {row for selection in parts for row in selection.copies} - rows
        records = counted(len(rows) + sum(len(s.held_out) for s in parts), "record")
        what = {
            "records": records,
            "patient": f"{counted(len(parts), 'patient')} with {records}",
            "class": f'the class "{classes[self.label or 0]}", with {records}',
            "client": f"all {records}",
        }[self.kind]
        along = (
            f", and {counted(len(copies), 'identical copy', 'identical copies')} under other ids"
        )
        return f"Selected {what} at {site}{along if copies else ''}."


def select(
    site: Site,
    spec: RequestSpec,
    classes: Sequence[str],
    held_out: HeldOut | None = None,
    holders: Callable[[str, str], list[str]] = lambda column, name: [],
) -> Selected:
    """A simulation also has `held_out` records, and knows the `holders` of a name elsewhere."""
    if len(spec.kinds) != 1:
        raise BadInput(f"Give {ONE_KIND}.")
    (kind,) = spec.kinds
    if kind == "client":
        own = held_out.rows_of(site.name) if held_out else []
        return Selected(kind, None, {"": Selection(rows=site.all_of(None).rows, held_out=own)})
    if spec.label is not None:
        label = class_index(spec.label, classes)
        return Selected(kind, label, {"": site.all_of(label)})

    column = "patients" if kind == "patient" else "ids"
    names = read_ids(spec.records) if spec.records else [canonical(p) for p in spec.patients]
    indexes = [site.index, *([held_out.index] if held_out else [])]
    if kind == "patient" and not any(any(index.columns[column]) for index in indexes):
        raise BadInput("This data set names no patients; give the records with --records.")
    rows = site.index.find(column, names)
    held = held_out.find(column, names, client=site.name) if held_out else {}
    found = {name: Selection(rows=rows[name], held_out=held.get(name, [])) for name in rows}
    if missing := [name for name, own in found.items() if not (own.rows or own.held_out)]:
        others = holders(column, missing[0])
        if kind == "records":
            way_out = f" {others[0]} has that one." if others else ""
            raise UnknownRecords(unknown_ids(site.name, missing, names) + way_out)
        way_out = f"; {others[0]} does" if others else ""
        more = f" {len(missing)} of {len(found)} patients are unknown." if len(found) > 1 else ""
        raise UnknownRecords(f'{site.name} has no patient "{missing[0]}"{way_out}.{more}')
    if kind == "records":
        parts = zip(*(selection.named for selection in found.values()), strict=True)
        all_rows, all_held = (sorted(set().union(*part)) for part in parts)
        found = {"": Selection(rows=all_rows, held_out=all_held)}
    # Two spellings of one patient are one request.
    distinct = {selection.named: name for name, selection in found.items()}.values()
    return Selected(kind, None, _with_copies(site, {name: found[name] for name in distinct}))


def _with_copies(site: Site, selections: dict[str, Selection]) -> dict[str, Selection]:
    """An identical image under another id would go on teaching the model the same."""
    records = site.records
    present = records[records.labels != ERASED]
    selection_of = {row: name for name, own in selections.items() for row in own.rows}
    copies = {name: list[int]() for name in selections}
    originals = present[np.isin(present.places, list(selection_of))]
    for row, same in copies_among(present, originals).items():
        for name in {selection_of[original] for original in same} - {selection_of.get(row)}:
            copies[name].append(row)
    return {
        name: own.model_copy(update={"copies": copies[name]}) for name, own in selections.items()
    }
