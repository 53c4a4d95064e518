"""Which keys may connect, and under which names. The ledger decides; Flower is only told."""

from pathlib import Path

from fedunlearn.data.dataset import canonical, client_name
from fedunlearn.deployment.keys import read_public_key
from fedunlearn.errors import BadInput
from fedunlearn.store.events import Enrolled, Revoked
from fedunlearn.store.federation import Federation

LONGEST_NAME = 64


def enrol(federation: Federation, name: str, file: Path) -> str:
    """A site whose key was revoked, and that has not withdrawn, may return with a new one."""
    name, key, state = canonical(name), read_public_key(file), federation.state
    if not (0 < len(name) <= LONGEST_NAME and name.isprintable()):
        raise BadInput(f"A site's name needs 1 to {LONGEST_NAME} printable characters.")
    if state.keys.get(name) == key:
        return name
    if key in state.revoked_keys:
        raise BadInput(f"{file} was revoked; `fedunlearn client key DIR --new` makes another.")
    if owners := [client for client, own in state.keys.items() if own == key]:
        raise BadInput(f"{file} is enrolled already, as {owners[0]}.")
    for other in (client for client in state.clients if client.casefold() == name.casefold()):
        if other != name or other in state.keys or state.standing(other) == "withdrawn":
            raise BadInput(f'The name "{other}" is taken; choose another.')
    federation.record(Enrolled(client=name, key=key))
    return name


def revoke(federation: Federation, name: str) -> str:
    if (client := client_name(name, federation.state.clients)) in federation.state.keys:
        federation.record(Revoked(client=client))
    return client
