"""Backs a federation up, and restores it without losing the requests that came later."""

import shutil
import tarfile
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

from fedunlearn.errors import BadInput, Failure
from fedunlearn.federation.export import check_target
from fedunlearn.federation.simulated_sites import sync_sites
from fedunlearn.files import make_private, replacing, write_atomically
from fedunlearn.store import events
from fedunlearn.store.federation import LEDGER, StoredFederation, exists
from fedunlearn.store.lock import LOCK, check_own, is_locked, locked

LEFT_OUT = (LOCK, "jobs")


def back_up(federation: StoredFederation, file: Path) -> None:
    """Write the whole directory to a tar file. The caller holds the federation's lock."""
    check_target(file, ".tar")
    if file.resolve().is_relative_to(federation.directory.resolve()):
        raise BadInput(f"{file} lies in the federation's directory; back up to another place.")
    sync_sites(federation)
    federation.reconcile()
    # Recorded first: a letter may list a backup that failed, but must never miss one.
    model = federation.state.model.sha256 if federation.state.model else ""
    federation.record(events.Exported(kind="backup", file=file.name, model=model))
    with replacing(file) as stream, tarfile.open(fileobj=stream, mode="w", dereference=True) as tar:
        tar.add(
            federation.directory,
            arcname=".",
            filter=lambda member: None if Path(member.name).name in LEFT_OUT else member,
        )


def restore(directory: Path, file: Path | None) -> StoredFederation:
    """Put a backup in place, or with no `file` accept one that was copied there by other means.

    All that the directory still tells of later requests is recorded in the restored ledger.
    """
    if is_locked(directory / "deploy"):
        raise BadInput(f"The server of {directory} is running; stop it first.")
    if file:
        _unpack(file, directory)
    federation = StoredFederation(directory)
    with federation.lock(accepting_rollback=True):
        later, head = list(federation.rollbacks.values()), federation.head.hash
        if not (later or file):
            raise BadInput(f"{directory} shows no sign of an older copy; name the backup's file.")
        federation.accept_rollback(later or [events.Summary(head=head)])
        sync_sites(federation)
        federation.reconcile()
    return federation


def _unpack(file: Path, directory: Path) -> None:
    """Replace the directory's files, once the backup is known to be whole and its own."""
    check_own(directory, "no federation", signs=[LEDGER, "ledger.head", "models"])
    with ExitStack() as stack:
        directory.resolve().parent.mkdir(parents=True, exist_ok=True)
        folder = Path(
            stack.enter_context(tempfile.TemporaryDirectory(dir=directory.resolve().parent))
        )
        try:
            with tarfile.open(file) as tar:
                tar.extractall(folder, filter="data")
        except (OSError, EOFError, tarfile.TarError) as error:
            raise BadInput(f"Cannot read {file} as a backup: {error}.") from None
        if not exists(folder):
            raise BadInput(f"{file} holds no federation; `fedunlearn backup` writes one that does.")
        backup = StoredFederation(folder)
        for store, kept in backup.kept_files():
            for checkpoint in kept:
                store.read(checkpoint)
        make_private(directory)
        stack.enter_context(locked(directory))
        _keep_summary(directory, backup.id, file)
        for site in directory.glob("clients/*/"):
            if not (later := folder / site.relative_to(directory)).exists():
                shutil.copytree(site, later)  # it joined after the backup
        for path in directory.glob("clients/*/requests/*.excluded.json"):
            shutil.copy(path, folder / path.relative_to(directory))
        # The ledger goes last: until then, a crash leaves a directory that this can be repeated on.
        for path in sorted(folder.iterdir(), key=lambda path: path.name == LEDGER):
            shutil.rmtree(directory / path.name, ignore_errors=True)
            shutil.move(path, directory / path.name)


def _keep_summary(directory: Path, federation_id: str, file: Path) -> None:
    """Write the summary of the ledger that is about to be replaced. Format 1 wrote none."""
    current = None
    with suppress(Failure):
        current = StoredFederation(directory)
    if current and current.id != federation_id:
        raise BadInput(f"{file} is a backup of another federation than {directory}.")
    if current:
        summary = current.state.summary(current.head.hash)
        write_atomically(current.summary_path, summary.model_dump_json().encode())
