"""What `client start` runs: a SuperNode, started again whenever the server turns it away."""

import socket
import ssl
import time
from collections.abc import Callable
from pathlib import Path
from subprocess import Popen

from fedunlearn.deployment.invitation import Invitation
from fedunlearn.deployment.node_config import NodeConfig
from fedunlearn.deployment.pickup import pick_up
from fedunlearn.deployment.site import open_site
from fedunlearn.errors import BadInput, Damaged, Failure
from fedunlearn.progress import Notice, Reporter
from fedunlearn.runtime.address import Address
from fedunlearn.runtime.processes import free_port, isolated, workspace
from fedunlearn.settings import Runtime
from fedunlearn.store import keys
from fedunlearn.store.lock import is_locked, locked
from fedunlearn.store.mailbox import Mailbox, is_lost

LOG = "node.log"
RETRY_SECONDS, STOP_SECONDS = 4.0, 5.0
FAREWELL_SECONDS = 60.0
"""How long a withdrawn site stays, so that the server hears that it has its receipt."""
REFUSED = "Failed to initialize the connection"
REFUSAL = (
    "The server refuses this site's key; trying again. Is it enrolled, and not revoked? Is this "
    "machine's clock right? After a crash, it takes a minute until a site may return."
)


def run_node(directory: Path, runtime: Runtime, report: Reporter) -> None:
    """Run until interrupted, or until the site has withdrawn."""
    site, invitation = open_site(directory)
    keys.read_private_key(directory)
    if (directory / keys.PRIVATE).stat().st_mode & 0o077:
        raise BadInput(f"Others can read {directory / keys.PRIVATE}; `chmod 600` it.")
    if is_locked(directory):
        raise BadInput(f"The node of {directory} is running already.")
    mailbox, config = Mailbox(site), NodeConfig(directory=directory.resolve(), runtime=runtime)
    said: set[str] = set()

    def say(text: str) -> None:
        if text not in said:
            said.add(text)
            report(Notice(text=text))

    with locked(directory):
        report(Notice(text=f"Connecting to {invitation.address}. Ctrl-C stops the node."))
        if mailbox.has_withdrawn and pick_up(mailbox, invitation):
            return
        # Even a withdrawn site tries once: the server may not know that it has left.
        while True:
            trouble = _unreachable(invitation) or _connect(config, invitation, mailbox, say)
            if mailbox.has_withdrawn:
                return
            say(trouble)
            # The operator may have withdrawn this site while it was off.
            if trouble == REFUSAL and pick_up(mailbox, invitation) and mailbox.has_withdrawn:
                return
            time.sleep(RETRY_SECONDS)


def _unreachable(invitation: Invitation) -> str | None:
    """Say why the server cannot be reached. Flower would silently retry a false certificate."""
    address = Address.of(invitation.address)
    context = ssl.create_default_context(cadata=invitation.certificate)
    try:
        with socket.create_connection(address, timeout=10) as connection:
            context.wrap_socket(connection, server_hostname=address.host).close()
    except ssl.SSLCertVerificationError as error:
        raise Failure(
            f"{address} is not the invitation's server, and was told nothing: "
            f"its certificate is refused ({error.verify_message})."
        ) from None
    except OSError as error:
        return f"Cannot reach {address} ({error.strerror or error}); trying again."
    return None


def _connect(
    config: NodeConfig, invitation: Invitation, mailbox: Mailbox, say: Callable[[str], None]
) -> str:
    """Run a SuperNode to its end, and say what ended it."""
    log = config.directory / LOG
    if log.exists():
        log.replace(log.with_suffix(".old.log"))
    with workspace() as folder, log.open("wb") as output:
        (authority := folder / "ca.crt").write_text(invitation.certificate)
        command = ["flower-supernode", "--superlink", invitation.address]
        command += ["--root-certificates", str(authority), "--node-config", config.flag()]
        command += ["--auth-supernode-private-key", str(config.directory / keys.PRIVATE)]
        command += ["--host", "127.0.0.1", "--port", str(free_port())]
        variables = {"OMP_WAIT_POLICY": "PASSIVE"}
        with isolated(command, folder, output, grace=STOP_SECONDS, variables=variables) as node:
            _watch(node, mailbox, say)
    if REFUSED in log.read_text(errors="replace"):
        return REFUSAL
    return f"The connection has ended; trying again. See {log.with_suffix('.old.log')}."


def _watch(node: Popen[bytes], mailbox: Mailbox, say: Callable[[str], None]) -> None:
    known, leave_at = mailbox.receipts(), float("inf")
    while node.poll() is None and time.monotonic() < leave_at:
        time.sleep(0.5)
        try:
            if heard := mailbox.heard():
                say(f"This site is {heard.name}.")
        except Damaged:
            continue  # the server's next message writes it again
        for request, receipt in mailbox.receipts().items():
            if is_lost(receipt, heard):
                say(f"The server's ledger lacks the receipt of {request}, so it is open again.")
            elif known.get(request) != receipt:
                say(f"Request {request} is {receipt.status}: {receipt.verdict}.")
        if mailbox.has_withdrawn:
            leave_at = min(leave_at, time.monotonic() + FAREWELL_SECONDS)
