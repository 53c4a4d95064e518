"""The stored things that strategies use: first weights, updates, and a simulation's records."""

from collections.abc import Iterator
from dataclasses import dataclass

from fedunlearn.data.cache import pool
from fedunlearn.data.records import Records
from fedunlearn.methods.fedrecovery import Round
from fedunlearn.request import Request
from fedunlearn.store.federation import Federation
from fedunlearn.store.site import Site
from fedunlearn.weights import Weights
from server.updates import stored_updates
from strategies.roster import Roster


@dataclass(frozen=True)
class FederationArchive:
    federation: Federation

    def start(self) -> Weights | None:
        return self.federation.start()

    def pooled(self, roster: Roster, request: Request) -> tuple[Records, Records, Records]:
        federation, parts = self.federation, []
        for site in filter(Site.exists, map(federation.site, roster.active)):
            for filed in roster.state.requests_of(site.name):
                site.exclude(roster.state.requests[filed])
            trial = roster.trial if roster.trial and roster.trial.client == site.name else None
            parts.append(site.retained(retired=roster.retired, trial=trial))
        forget = federation.site(request.client).forget_set(request)
        unseen = federation.split("reference") or federation.split("validation")
        return forget, pool([forget[:0], *parts], federation.directory), unseen

    def updates(self) -> Iterator[Round]:
        return stored_updates(self.federation)
