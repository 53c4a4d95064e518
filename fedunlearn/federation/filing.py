"""Turns what a person asks into requests. Ids go to the client's site, and no further."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from fedunlearn import clock
from fedunlearn.data.dataset import class_index, client_name
from fedunlearn.errors import BadInput, Damaged, unknown
from fedunlearn.federation.held_out import HeldOut, holder_of_server
from fedunlearn.federation.selection import ONE_KIND, Selected, names_in, select
from fedunlearn.federation.simulated_sites import (
    Elsewhere,
    find_elsewhere,
    holders_of,
    sync_sites,
)
from fedunlearn.request import SERVER, Filing, Kind, Request, RequestSpec, new_id, reportable
from fedunlearn.store.federation import StoredFederation
from fedunlearn.store.mailbox import Mailbox
from fedunlearn.store.site import Selection, Site, UnknownRecords
from fedunlearn.store.state import State

AT_THE_SITE = (
    "In a deployment, ids stay at their site; file this there, with `fedunlearn client request`."
)
MAX_IDS_SHOWN = 5


@dataclass(frozen=True)
class Drafts:
    """Checked requests of one client, of which nothing is written yet."""

    requests: list[Request]
    selections: dict[str, Selection] = field(default_factory=dict)
    """The records of those that are new, by request."""
    notes: list[str] = field(default_factory=list)
    """What was selected. It may quote ids, so it is only for the person who asked."""

    def leave_at(self, site: Site) -> None:
        for request, selection in self.selections.items():
            site.draft(request, selection)


@contextmanager
def filed(federation: StoredFederation, drafts: Drafts, *, dry_run: bool) -> Iterator[None]:
    """Put the requests in the ledger and exclude their records, whatever happens next.

    A dry run only lends the site the drafts, and takes them back.
    """
    site = federation.site(drafts.requests[0].client)
    drafts.leave_at(site)
    if not dry_run:
        federation.file_requests(*drafts.requests)
        sync_sites(federation)
        federation.reconcile()
    try:
        yield
    finally:
        if dry_run:
            for request in drafts.selections:
                site.discard(request)
        else:
            sync_sites(federation)


def draft_requests(federation: StoredFederation, spec: RequestSpec) -> Drafts:
    """Work out the operator's requests. Asking again gives the same ones."""
    state = federation.state
    if spec.request is not None:
        if spec.kinds or spec.client is not None:
            raise BadInput("--request names an earlier request; give no client or data with it.")
        return Drafts([_earlier(state, spec.request)])
    if spec.client is None and spec.kinds in (["patient"], ["records"]):
        return _draft_held_out(federation, spec)
    if spec.client is None or len(spec.kinds) != 1:
        raise BadInput(f"Give --client and {ONE_KIND}.")
    site = federation.site(client_name(spec.client, state.clients))
    label = None if spec.label is None else class_index(spec.label, state.classes)
    if same := _same_class_or_withdrawal(state, site.name, spec, label):
        return Drafts([same])
    if not state.mode.has_local_sites or (spec.everything and any(site.problems())):
        return _draft_unseen(state, site.name, spec, label)
    if not site.exists():
        raise BadInput(
            f"The files of {site.name} are gone; withdraw it with --all --method retrain."
        )

    def holders(column: str, name: str) -> list[str]:
        return holders_of(federation, column, [name], beside=site.name)[name]

    selected = select(site, spec, state.classes, HeldOut(federation), holders)
    elsewhere = find_elsewhere(federation, site, selected.selections, label)
    own = [state.requests[request] for request in state.requests_of(site.name)]
    drafts = _draft_selected(site, selected, state.classes, own, elsewhere)
    if drafts.selections:
        _check_active(state, site.name)
    if label is not None:
        _check_holds(state, site.name, label, bool(site.trained_on(selected.selections[""].rows)))
        return Drafts([_taking_over(state, drafts.requests[0])], notes=drafts.notes)
    return drafts


def _draft_held_out(federation: StoredFederation, spec: RequestSpec) -> Drafts:
    """Draft requests about images that only the server has."""
    state, held_out = federation.state, HeldOut(federation)
    column = "patients" if spec.patients else "ids"
    names = names_in(spec)
    if not any(held_out.index.columns["ids"]):
        raise BadInput("The server has kept no ids of its images; `fedunlearn update` reads them.")
    own, holders = (
        held_out.find(column, names, client=SERVER),
        holders_of(federation, column, names, beside=SERVER),
    )
    if name := next((name for name in names if holders[name] or not own[name]), None):
        if holders[name]:
            raise UnknownRecords(f'Give --client; {holders[name][0]} has "{name}".')
        way_out = "give --client" if state.mode.has_local_sites else "a site files for its own"
        raise UnknownRecords(f'The server\'s own images do not include "{name}"; {way_out}.')
    site = holder_of_server(federation, held_out)
    selected = select(site, spec, state.classes, held_out)
    elsewhere = find_elsewhere(federation, site, selected.selections, None)
    earlier = [state.requests[request] for request in state.requests_of(SERVER)]
    return _draft_selected(site, selected, state.classes, earlier, elsewhere)


def file_at_site(
    site: Site,
    spec: RequestSpec,
    classes: Sequence[str],
    *,
    case: str | None = None,
    dry_run: bool = False,
) -> Drafts:
    """File a deployed site's own requests. Their records leave training at once."""
    with site.lock():
        earlier, selected = Mailbox(site).requests(), select(site, spec, classes)
        if spec.request is not None:
            return _name_again(site, spec.request, earlier, selected, classes, dry_run=dry_run)
        drafts = _draft_selected(site, selected, classes, earlier, {})
        if drafts.selections and any(request.kind == "client" for request in earlier):
            raise BadInput("This site has asked to withdraw; that covers all of its records.")
        if drafts.selections and selected.label is not None and not selected.selections[""].rows:
            raise BadInput(f'This site has no record of class "{classes[selected.label]}".')
        for request in [] if dry_run else drafts.requests:
            if selection := drafts.selections.get(request.id):
                update = {"filing": Filing.of(request), "case": case}
                site.exclude_selection(request.id, selection.model_copy(update=update))
            elif case:
                selection = site.selection(request.id).model_copy(update={"case": case})
                site.exclude_selection(request.id, selection)
    return drafts


def _name_again(
    site: Site,
    name: str,
    earlier: Sequence[Request],
    selected: Selected,
    classes: Sequence[str],
    *,
    dry_run: bool,
) -> Drafts:
    """Give a request the list of its records again, where no backup and no server has it."""
    lost = {r.id: r for r in earlier if r.has_list and r.id not in site.exclusions()}
    if name not in lost:
        raise unknown("request without a list of records", name, lost)
    if selected.kind != lost[name].kind or len(selected.selections) != 1:
        raise BadInput(f"Request {name} needs its {lost[name].kind} named, and nothing else.")
    if not dry_run:
        site.exclude_selection(name, *selected.selections.values())
    return Drafts([lost[name]], notes=[selected.describe(site.name, classes)])


def _draft_selected(
    site: Site,
    selected: Selected,
    classes: Sequence[str],
    earlier: Sequence[Request],
    elsewhere: dict[str, Elsewhere],
) -> Drafts:
    """Make a request of each selection, unless an earlier request names the same."""
    drafts, now = Drafts([], {}, [selected.describe(site.name, classes)]), clock.timestamp()
    listed, covered = {}, {}
    whole = {(r.kind, r.label): r for r in earlier if not r.has_list}
    for request in (request for request in earlier if request.has_list):
        with suppress(Damaged):
            if not (stored := site.selection(request.id)).readmitted:
                listed[request.kind, stored.named] = request
                covered[request.id] = set(stored.all_rows)
    for name, selection in selected.selections.items():
        beyond, rows = elsewhere.get(name, Elsewhere()), set(selection.all_rows)
        # An image that an earlier request has erased can no longer be compared with others.
        sharing = [r for r in earlier if rows & covered.get(r.id, set())]
        request = Request(
            id=new_id(),
            kind=selected.kind,
            client=site.name,
            records=reportable(len(site.trained_on(selection.all_rows))),
            label=selected.label,
            filed=now,
            held_elsewhere=beyond.holders,
            copies_elsewhere=sorted(
                set(beyond.copies).union(*(r.copies_elsewhere for r in sharing))
            ),
            copies_at_server=bool(beyond.at_server) or any(r.copies_at_server for r in sharing),
        )
        # A patient's request also keeps her later records out, so a list's cannot stand for it.
        kinds: list[Kind] = [request.kind, "patient"] if request.has_list else []
        same = next(filter(None, (listed.get((kind, selection.named)) for kind in kinds)), None)
        same = same or whole.get((request.kind, request.label))
        # An earlier request that did not know of a copy, or of another site, would hide it.
        if (
            same
            and set(beyond.holders) <= set(same.held_elsewhere)
            and rows <= covered.get(same.id, rows)
        ):
            drafts.requests.append(same)
            continue
        # A proposal to retire a class needs its list if the operator declines it.
        if request.has_list or (request.kind == "class" and not site.is_simulated):
            encrypted = site.encrypted(request.id, selection)
            request = request.model_copy(update={"encrypted_rows": encrypted})
        drafts.requests.append(request)
        drafts.selections[request.id] = selection
        places = beyond.copies | ({SERVER: beyond.at_server} if beyond.at_server else {})
        for place, ids in places.items():
            shown = ", ".join([*ids[:MAX_IDS_SHOWN], *["..."] * (len(ids) > MAX_IDS_SHOWN)])
            drafts.notes.append(f"Identical images stay at {place}, under the ids {shown}.")
    return drafts


def _draft_unseen(state: State, client: str, spec: RequestSpec, label: int | None) -> Drafts:
    """Draft a request at a site whose records cannot be seen from here."""
    (kind,) = spec.kinds
    request = Request(
        id=new_id(), kind=kind, client=client, records=None, label=label, filed=clock.timestamp()
    )
    if request.has_list:
        raise BadInput(AT_THE_SITE)
    _check_active(state, client)
    if label is None:
        return Drafts([request], notes=[f"Selected all records at {client}."])
    _check_holds(state, client, label, label in state.trained_classes.get(client, [label]))
    note = f'Selected the class "{state.classes[label]}".'
    return Drafts([_taking_over(state, request)], notes=[note])


def _earlier(state: State, name: str) -> Request:
    proposals = {request.id: request for request in state.proposals}
    if name in proposals:
        _check_not_last(state, proposals[name].label)
    if name not in (known := proposals | state.requests):
        raise unknown("request", name, known)
    return known[name]


def _same_class_or_withdrawal(
    state: State, client: str, spec: RequestSpec, label: int | None
) -> Request | None:
    if label is None:
        return state.requests.get(state.withdrawals.get(client, "")) if spec.everything else None
    for request in (r for r in state.requests.values() if r.label == label):
        if request.client == client or state.is_applied(request.id):
            return request
    _check_not_last(state, label)
    _check_active(state, client)
    return next((r for r in state.proposals if (r.client, r.label) == (client, label)), None)


def _taking_over(state: State, request: Request) -> Request:
    """Pass an open class request to the client that is named now, unless a site proposed it."""
    earlier = (r for r in state.requests.values() if r.label == request.label)
    same = next((r for r in earlier if r.id not in state.proposed), request)
    return request.model_copy(update={"id": same.id, "filed": same.filed})


def _check_holds(state: State, client: str, label: int, holds: bool) -> None:
    if not holds:
        others = [c for c in state.active if label in state.trained_classes.get(c, [])]
        way_out = f"; ask {others[0]}, which does" if others else ""
        raise BadInput(f'{client} has no record of class "{state.classes[label]}"{way_out}.')


def _check_not_last(state: State, label: int | None) -> None:
    if label is not None and len({*state.retired, label}) == len(state.classes):
        raise BadInput(f'"{state.classes[label]}" is the last class; a model needs at least one.')


def _check_active(state: State, client: str) -> None:
    if (standing := state.standing(client)) != "active":
        raise BadInput(f"{client} is {standing}; that request covers all of its records.")
