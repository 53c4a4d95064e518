"""Kills and silent clients."""

import itertools
from pathlib import Path

from fedunlearn.store.ledger import Ledger


class Killed(BaseException):
    """Passes every `except Exception`, as a kill would."""


def kill_at(step, patch):
    """Die just before the `step`-th change to the disk."""
    count = itertools.count()

    def guarded(real):
        def call(*arguments, **keywords):
            if next(count) >= step:
                raise Killed
            return real(*arguments, **keywords)

        return call

    for owner, name in [(Path, "replace"), (Path, "unlink"), (Ledger, "append")]:
        patch.setattr(owner, name, guarded(getattr(owner, name)))


def silence(cli, *clients):
    """These clients stop answering. With none named, all answer again."""
    cli.grid.tamper = lambda client, reply: None if client in clients else reply


def leave_open(cli, directory, client, *what):
    silence(cli, client)
    cli("forget", directory, "--client", client, *what, code=1)
    silence(cli)
