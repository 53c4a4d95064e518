"""A restore, of the server or of a site, leaves no false sentence and loses no request."""

import json
import shutil

import numpy as np
import pytest

from tests.support.federations import model_of, snapshot
from tests.support.pages import letter_of, report_of

PATIENT = ("--patient", "patient-3")
FOR_GOOD = "removed from the model for good"


def replace_folder(folder, *, by):
    shutil.rmtree(folder)
    shutil.copytree(by, folder)


def test_a_restored_simulation_keeps_later_requests_open_until_it_is_retrained(
    cli, tiny, tmp_path, trained_images, tiny_arrays
):
    cli("backup", tiny, file := tmp_path / "monday.tar")
    old = model_of(tiny)
    exact = cli.forget(tiny, "north", *PATIENT, "--method", "retrain")
    assert [backup["file"] for backup in exact["earlier_backups"]] == [file.name]
    cli("restore", tiny, file)

    (row,) = cli.status(tiny)["requests"]
    assert (row["status"], row["filed"], model_of(tiny)) == ("open", exact["filed"], old)
    assert FOR_GOOD not in letter_of(cli, tiny, row["request"])
    assert "comes from a backup" in cli("verify", tiny, code=1).err
    assert "is open" in cli("export", tiny, tmp_path / "m.safetensors", code=2).err
    assert "retrain" in cli("forget", tiny, "--request", row["request"], code=2).err
    assert not np.load(tiny / "clients/north/records/images.npy")[6:8].any()

    cli("retrain", tiny)
    assert model_of(tiny) == exact["model_after"]
    assert tiny_arrays["train_images"][6].tobytes() not in trained_images
    cli("verify", tiny)


def test_an_old_copy_over_the_directory_stops_every_command_that_writes(cli, tiny, tmp_path):
    old = shutil.copytree(tiny, tmp_path / "old")
    exact = cli.forget(tiny, "north", *PATIENT, "--method", "retrain")
    shutil.copytree(old, tiny, dirs_exist_ok=True)
    before = snapshot(tiny)
    for command in (["export", tiny, tmp_path / "m.safetensors"], ["train", tiny, "--rounds", 3]):
        assert "An older copy was put over" in cli(*command, code=2).err
    assert cli.status(tiny)["requests"][0]["status"] == "open"
    cli("verify", tiny, code=1)
    assert snapshot(tiny) == before

    cli("restore", tiny)
    cli("retrain", tiny)
    assert model_of(tiny) == exact["model_after"]


def test_a_wrong_or_broken_backup_is_refused_and_nothing_is_lost(cli, tiny, deployed, tmp_path):
    cli("backup", deployed.directory, other := tmp_path / "other.tar")
    cli("backup", tiny, cut := tmp_path / "cut.tar")
    cut.write_bytes(cut.read_bytes()[:200_000])
    before = snapshot(tiny)
    assert "another federation" in cli("restore", tiny, other, code=2).err
    assert "Cannot read" in cli("restore", tiny, cut, code=2).err
    assert snapshot(tiny) == before


@pytest.mark.parametrize("disk_was_lost", [True, False])
def test_a_restored_server_says_nothing_false(disk_was_lost, deployed, tmp_path):
    cli, directory = deployed.cli, deployed.directory
    cli("backup", directory, file := tmp_path / "monday.tar")
    filed = [
        (name, deployed.file(name, "--patient", f"secret-{name}-p{number}"))
        for name, number in [("north", 1), ("north", 2), ("south", 1), ("south", 2), ("west", 1)]
    ]
    deployed.serve()
    filed.append(("west", deployed.file("west", "--all")))
    deployed.serve()
    cli("retrain", directory)
    exact = model_of(directory)
    held = {name: snapshot(deployed.site(name) / "receipts") for name in deployed.nodes}

    if disk_was_lost:
        shutil.rmtree(directory)
    cli("restore", directory, file)
    deployed.start()
    deployed.service.poll()

    rows = cli.status(directory)["requests"]
    assert {(row["request"], row["status"]) for row in rows} == {(r, "open") for _, r in filed}
    assert "west" not in deployed.state.keys
    assert not list(directory.glob("receipts/*"))
    assert FOR_GOOD not in report_of(cli, directory).text
    cli("verify", directory, code=1)
    for name, request in filed[:4]:
        assert {row["status"] for row in deployed.at_site(name)["requests"]} == {"open"}
        assert "restored from a backup" in letter_of(cli, deployed.site(name), request)
    assert held == {name: snapshot(deployed.site(name) / "receipts") for name in held}

    deployed.run()
    assert model_of(directory) == exact
    assert {row["verdict"] for row in cli.status(directory)["requests"]} == {"exact"}
    cli("verify", directory)
    for name, request in filed[:4]:
        assert FOR_GOOD in letter_of(cli, deployed.site(name), request)
        now = snapshot(deployed.site(name) / "receipts").values()
        assert set(held[name].values()) < set(now)
        cli("verify", deployed.site(name))


def test_a_restored_site_gets_its_requests_back_and_blocks_nobody(
    deployed, tmp_path, trained_images
):
    site = deployed.site("north")
    old = shutil.copytree(site, tmp_path / "old")
    image = np.load(site / "records/images.npy")[2].tobytes()
    request = deployed.file("north", "--patient", "secret-north-p1")
    deployed.serve()
    replace_folder(site, by=old)

    other = deployed.file("south", "--patient", "secret-south-p1")
    deployed.cli("retrain", deployed.directory)
    deployed.run(2)
    assert image not in trained_images
    assert not np.load(site / "records/images.npy")[2:4].any()
    assert deployed.state.is_applied(other)
    (row,) = deployed.at_site("north")["requests"]
    assert (row["request"], row["verdict"]) == (request, "exact")


def test_a_simulated_sites_restored_folder_is_found_and_mended(cli, tiny, tmp_path):
    old = shutil.copytree(tiny / "clients/north", tmp_path / "old")
    request = cli.forget(tiny, "north", *PATIENT)["request"]
    replace_folder(tiny / "clients/north", by=old)
    assert "holds images of request" in cli("verify", tiny, code=1).err
    assert "not confirmed" in letter_of(cli, tiny, request)
    cli.forget(tiny, "south", "--patient", "patient-20")
    cli("verify", tiny)


def test_a_site_keeps_every_receipt_and_takes_none_without_the_signature(deployed, monkeypatch):
    request = deployed.file("north", "--patient", "secret-north-p1")
    deployed.serve()
    with monkeypatch.context() as patch:
        patch.setattr(type(deployed.federation.signer), "sign", lambda *_: "AAAA")
        deployed.cli("retrain", deployed.directory)
    assert deployed.at_site("north")["requests"][0]["verdict"] == "inconclusive"
    deployed.serve()
    files = (deployed.site("north") / "receipts").rglob(f"{request}*")
    assert {json.loads(file.read_text())["verdict"] for file in files} == {"inconclusive", "exact"}


def test_a_restored_server_hears_the_sites_before_it_trains(deployed, tmp_path):
    cli, directory = deployed.cli, deployed.directory
    cli("backup", directory, file := tmp_path / "monday.tar")
    deployed.nodes["west"].status = "offline"
    cli.forget(directory, "west", "--all", "--method", "retrain")
    shutil.rmtree(directory)
    cli("restore", directory, file)
    deployed.nodes["west"].status = "online"
    deployed.start()
    deployed.grid.sent.clear()
    deployed.train(4)
    assert ("west", "train") not in deployed.grid.sent


def test_a_restore_keeps_later_sites_and_deletes_letters_that_no_longer_hold(deployed, tmp_path):
    cli, directory = deployed.cli, deployed.directory
    cli("backup", directory, file := tmp_path / "monday.tar")
    cli("client", "key", tmp_path / "east")
    cli("deploy", "enrol", directory, "east", tmp_path / "east/key.pub")
    request = cli.forget(directory, "west", "--all", "--method", "retrain")["request"]
    assert FOR_GOOD in letter_of(cli, directory, request) + report_of(cli, directory).text
    cli("restore", directory, file)
    assert not list(directory.rglob("*.html"))
    assert "east" in deployed.state.keys
    assert "east, north" in letter_of(cli, directory, request)


def test_a_restored_site_gets_back_its_proposal_its_lists_and_the_current_model(deployed, tmp_path):
    cli, site = deployed.cli, deployed.site("north")
    cli("client", "fetch", site, code=1)
    deployed.run(1)
    old = shutil.copytree(site, tmp_path / "old")
    deployed.file("north", "--class", "digit 2")
    deployed.file("north", "--patient", "secret-north-p1")
    deployed.serve()
    cli("retrain", deployed.directory)
    replace_folder(site, by=old)
    cli("client", "key", site, "--new")
    cli("deploy", "revoke", deployed.directory, "north")
    cli("deploy", "enrol", deployed.directory, "north", site / "key.pub")
    deployed.grid.add_site(site)

    deployed.train(4)
    assert deployed.state.rounds[-1].classes["north"] == [0, 1, 3, 4]
    deployed.run(1)
    assert {row["status"] for row in deployed.at_site("north")["requests"]} == {
        "proposed",
        "applied",
    }
    assert (site / "model.safetensors").read_bytes() != (old / "model.safetensors").read_bytes()
