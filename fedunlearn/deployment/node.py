"""What `client start` runs: it keeps the site's worker alive, and says what happens."""

import os
import sys
import time
from pathlib import Path
from subprocess import Popen

from fedunlearn.deployment.invitation import Invitation, pin_factory
from fedunlearn.deployment.node_config import NodeConfig
from fedunlearn.deployment.node_state import NODE_STATE, NodeState, read_node_state
from fedunlearn.deployment.pickup import pick_up
from fedunlearn.deployment.site import open_site
from fedunlearn.errors import BadInput, Damaged, Failure
from fedunlearn.progress import Notice, Reporter
from fedunlearn.runtime.processes import isolated, workspace
from fedunlearn.settings import Runtime
from fedunlearn.store import keys
from fedunlearn.store.lock import is_locked, locked
from fedunlearn.store.mailbox import Mailbox, is_lost

LOG = "node.log"
WORKER = "clients.worker"
LOOK_SECONDS, RESTART_SECONDS, STOP_SECONDS, PICKUP_SECONDS = 0.5, 2.0, 5.0, 10.0
SILENT_SECONDS = 75.0
"""How long a worker may show no sign of life. The server has given it up by then."""
GRACE_SECONDS = 60.0
"""How long a withdrawn site stays, so that the server hears that it has its receipt."""


def run_node(
    directory: Path, runtime: Runtime, report: Reporter, *, factory: str | None = None
) -> None:
    """Run until interrupted, or until the site has withdrawn. `factory` is agreed to for good."""
    site, invitation = open_site(directory)
    keys.read_private_key(directory)
    if (directory / keys.PRIVATE).stat().st_mode & 0o077:
        raise BadInput(f"Others can read {directory / keys.PRIVATE}; `chmod 600` it.")
    if is_locked(directory):
        raise BadInput(f"The node of {directory} is running already.")
    mailbox, config = Mailbox(site), NodeConfig(directory=directory.resolve(), runtime=runtime)
    with locked(directory):
        if factory:
            pin_factory(directory, factory)
        NodeState().write(directory)
        try:
            report(Notice(text=f"Connecting to {invitation.address}. Ctrl-C stops the node."))
            # If that fails, even a withdrawn site tries: the server may not know that it has left.
            if not (mailbox.has_withdrawn and pick_up(mailbox, invitation)):
                _Node(config, invitation, mailbox, report).run()
        finally:
            (directory / NODE_STATE).unlink(missing_ok=True)


class _Node:
    def __init__(
        self, config: NodeConfig, invitation: Invitation, mailbox: Mailbox, report: Reporter
    ) -> None:
        self._config, self._invitation, self._mailbox = config, invitation, mailbox
        self._report = report
        self._earlier, self._had_withdrawn = mailbox.receipts(), mailbox.has_withdrawn
        self._said: set[str] = set()
        self._trouble: str | None = None
        self._next_pickup, self._leave_at = 0.0, float("inf")

    def run(self) -> None:
        directory = self._config.directory
        log, old_log = directory / LOG, (directory / LOG).with_suffix(".old.log")
        command = [sys.executable, "-P", "-m", WORKER, self._config.model_dump_json()]
        paths = os.pathsep.join(filter(None, [str(_app_folder()), os.environ.get("PYTHONPATH")]))
        variables = {"PYTHONPATH": paths}
        while True:
            if log.exists():
                log.replace(old_log)
            with (
                workspace() as folder,
                log.open("wb") as output,
                isolated(command, folder, output, grace=STOP_SECONDS, variables=variables) as child,
            ):
                if not (fault := self._watch(child)):
                    return
            NodeState(node_id=read_node_state(directory).node_id).write(directory)
            self._say_trouble(f"The site's worker {fault}; starting it again. See {old_log}.")
            time.sleep(RESTART_SECONDS)

    def _watch(self, worker: Popen[bytes]) -> str | None:
        """Return what is wrong with the worker, or `None` once the site has left."""
        beat, silence = 0.0, 0.0
        while worker.poll() is None:
            time.sleep(LOOK_SECONDS)
            state = read_node_state(self._config.directory)
            # Counted, not read from a clock: a pause of the whole machine is no fault.
            silence = silence + LOOK_SECONDS if state.beat == beat else 0.0
            if state.is_overdue or silence > SILENT_SECONDS:
                return "is blocked"
            if state.beat != beat:
                self._report_changes()
            beat = state.beat
            if self._has_left(state):
                return None
        return "has ended"

    def _has_left(self, state: NodeState) -> bool:
        """Say how the connection stands, and whether a withdrawn site is done with it."""
        now, is_refused = time.monotonic(), state.connection == "refused"
        if state.connection == "untrusted":
            raise Failure(str(state.trouble))
        if self._leave_at < float("inf"):
            return is_refused or now > self._leave_at or bool(self._had_withdrawn and state.trouble)
        if state.connection != "starting":
            self._say_trouble(state.trouble)
        # The operator may have withdrawn this site while it was off.
        if is_refused and now >= self._next_pickup:
            self._next_pickup = now + PICKUP_SECONDS
            return pick_up(self._mailbox, self._invitation) and self._mailbox.has_withdrawn
        return False

    def _say_trouble(self, trouble: str | None) -> None:
        if trouble != self._trouble:
            self._report(Notice(text=trouble or "The node is working again."))
        self._trouble = trouble

    def _report_changes(self) -> None:
        try:
            heard = self._mailbox.heard()
        except Damaged:
            heard = None  # the server's next message writes it again
        event = [f"This site is {heard.name}."] if heard else []
        for request, receipt in self._mailbox.receipts().items():
            if is_lost(receipt, heard):
                event += [
                    f"The server's ledger lacks the receipt of {request}, so it is open again."
                ]
            elif self._earlier.get(request) != receipt:
                event += [f"Request {request} is {receipt.status}: {receipt.verdict}."]
        for text in event:
            if text not in self._said:
                self._said.add(text)
                self._report(Notice(text=text))
        if self._mailbox.has_withdrawn:
            self._leave_at = min(self._leave_at, time.monotonic() + GRACE_SECONDS)


def _app_folder() -> Path:
    """Return the folder of the installed app. A wheel keeps it inside the library."""
    library = Path(__file__).parents[1]
    return library / "_app" if (library / "_app").is_dir() else library.parent
