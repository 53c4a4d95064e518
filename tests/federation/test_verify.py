import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from fedunlearn.store.signing import Signer
from tests.support.cli import Cli
from tests.support.federations import snapshot


@pytest.fixture(scope="module")
def _served(_tiny, tmp_path_factory):
    directory = shutil.copytree(_tiny, tmp_path_factory.mktemp("served") / "federation")
    Cli().forget(directory, "north", "--patient", "patient-3")
    return directory


@pytest.fixture
def served(_served, cli, tmp_path):
    directory = shutil.copytree(_served, tmp_path / "served")
    assert "Intact" in cli("verify", directory).out
    return directory


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE events SET body = replace(body, 'inconclusive', 'forgotten')",
        "UPDATE events SET time = '2020-01-01T00:00:00+00:00' WHERE number = 2",
        "DELETE FROM events WHERE number = 3",
        "DELETE FROM events WHERE number = 1",
        "DELETE FROM events WHERE number = (SELECT max(number) FROM events)",
        "UPDATE events SET number = -number WHERE number IN (2, 3);"
        "UPDATE events SET number = 5 + number WHERE number < 0",
    ],
)
def test_an_edited_removed_or_reordered_event_is_found(statement, cli, served):
    with closing(sqlite3.connect(served / "ledger.sqlite")) as database:
        database.executescript(statement)
    before = snapshot(served)
    assert "was altered" in cli("verify", served, code=1).err
    cli("train", served, "--rounds", 3, code=1)
    assert snapshot(served) == before


def test_an_edited_or_missing_receipt_is_found(cli, served):
    (receipt,) = (served / "receipts").iterdir()
    receipt.write_text(json.dumps(json.loads(receipt.read_text())))
    cli("verify", served)
    receipt.write_text(receipt.read_text().replace("inconclusive", "forgotten"))
    assert "not the one in the ledger" in cli("verify", served, code=1).err
    receipt.unlink()
    assert "is missing" in cli("verify", served, code=1).err


def test_an_altered_or_leftover_model_is_found(cli, served):
    (model,) = (served / "models").iterdir()
    shutil.copy(model, model.with_name("old.safetensors"))
    model.write_bytes(model.read_bytes()[:-1] + b"!")
    problems = cli("verify", served, code=1).err
    assert "was altered" in problems
    assert "old.safetensors should not exist" in problems


def test_a_copy_that_left_shows_a_rolled_back_directory(cli, served, tiny, tmp_path):
    (receipt,) = (served / "receipts").iterdir()
    cli("export", served, export := tmp_path / "model.safetensors")
    for copy in (receipt, export):
        cli("verify", served, "--against", copy)
        assert "does not have" in cli("verify", tiny, "--against", copy, code=1).err


def test_a_ledger_of_a_later_format_is_not_touched(cli, served):
    with closing(sqlite3.connect(served / "ledger.sqlite")) as database:
        database.execute("PRAGMA user_version = 3")
    assert "upgrade fedunlearn" in cli("status", served, code=2).err


def test_a_receipt_or_an_export_is_checked_with_the_public_key_alone(cli, served, tmp_path):
    key = shutil.copy(served / "federation.pub", tmp_path / "key.pub")
    receipt = Path(shutil.copy(*served.glob("receipts/*"), tmp_path))
    cli("export", served, export := tmp_path / "model.safetensors")
    shutil.rmtree(served)
    (stranger := tmp_path / "stranger.pub").write_text(Signer(b"another secret").public_key)
    receipt.write_text(json.dumps(json.loads(receipt.read_text())), encoding="utf-8-sig")
    for file, forged in {
        receipt: receipt.read_bytes().replace(b"inconclusive", b"exact"),
        export: export.read_bytes()[:-1] + b"!",
    }.items():
        cli("verify", file, "--key", key)
        assert "not from the federation" in cli("verify", file, "--key", stranger, code=1).err
        file.write_bytes(forged)
        assert "was altered" in cli("verify", file, "--key", key, code=1).err


def test_a_read_only_copy_can_be_verified(served):
    (served / ".lock").unlink()
    script = 'mount --bind -o ro "$1" "$1" && ! touch "$1/x" && "$0" -m fedunlearn verify "$1"'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, sys.executable, served]
    assert "Intact" in subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_a_letter_is_signed_whatever_its_line_ends(cli, served):
    (receipt,), key = served.glob("receipts/*"), served / "federation.pub"
    cli("report", served, "--request", receipt.stem, "--case", "Müller 7")
    signed = (letter := served / f"letters/{receipt.stem}.html").read_bytes()
    letter.write_bytes(signed.replace(b"\n", b"\r\n"))
    cli("verify", letter, "--key", key)
    cli("verify", served, "--against", letter)
    letter.write_bytes(signed.replace(b"not yet removed", b"removed"))
    assert "was altered" in cli("verify", letter, "--key", key, code=1).err
    assert "was altered" in cli("verify", served, "--against", letter, code=1).err
    letter.write_bytes(signed + b"<p>One more promise.</p>")
    assert "signed letter" in cli("verify", letter, "--key", key, code=2).err
