import csv
import hashlib
import itertools
import re
import shutil

import medmnist
import numpy as np
import pytest

from fedunlearn import clock
from fedunlearn.deployment.site import site_at
from fedunlearn.federation.delivery import delivery_for
from fedunlearn.report.statements import day
from fedunlearn.store.federation import StoredFederation
from fedunlearn.store.mailbox import Mailbox
from tests.support.faults import Killed, kill_at, leave_open
from tests.support.federations import SMALL, sets
from tests.support.pages import letter_of, report_of

SCRIPT = "<script>alert(1)</script>"


def test_names_stay_text(cli, tiny_arrays, tmp_path, monkeypatch):
    clients = np.array([SCRIPT, "=1+1", "../[red]x"]).repeat(30)
    np.savez(tmp_path / "breastmnist.npz", **tiny_arrays | {"train_clients": clients})
    labels = dict(enumerate(["$a", "=2+2", SCRIPT]))
    monkeypatch.setitem(medmnist.INFO["breastmnist"], "label", labels)
    md5 = hashlib.md5((tmp_path / "breastmnist.npz").read_bytes()).hexdigest()
    monkeypatch.setitem(medmnist.INFO["breastmnist"], "MD5", md5)
    directory, found = tmp_path / "f", sets(f"data-dir={tmp_path}", "guard.budget=100")
    cli("train", directory, "--dataset", "breastmnist", "--rounds", 1, *SMALL, *found)
    cli.forget(directory, "=1+1", "--class", "=2+2")
    cli.forget(directory, SCRIPT, "--all")

    page = report_of(cli, directory)
    assert "script" not in page.tags
    assert f"{SCRIPT} asked to withdraw" in page.text
    with (directory / "report.csv").open(encoding="utf-8-sig", newline="") as file:
        cells = {(row["client"], row["label"]) for row in csv.DictReader(file)}
    assert cells == {("'=1+1", "'=2+2"), (SCRIPT, "")}
    assert "../[red]x" in cli("status", directory).out
    assert len(list((directory / "clients").glob("*/index.json"))) == 3


def test_the_report_opens_with_what_is_still_open_and_claims_no_more_than_was_shown(cli, tiny):
    cli.forget(tiny, "north", "--patient", "patient-3")
    cli.grid.tamper = lambda client, reply: None
    cli("forget", tiny, "--client", "west", "--all", code=1)
    page = report_of(cli, tiny)
    assert re.findall(r"Request \d: (.*)", page.text) == [
        "Not yet removed from the model",
        "Out of training, but not yet removed from the model",
    ]
    assert all(link.startswith(("data:", "#")) for link in page.links)
    assert StoredFederation(tiny).head.hash in page.text


def test_a_users_own_images_appear_only_when_asked_for(cli, tiny):
    cli.forget(tiny, "north", "--patient", "patient-3")
    assert report_of(cli, tiny).pictures == 0
    shown = report_of(cli, tiny, "--images").pictures
    assert shown >= 8
    cli("retrain", tiny)
    page = report_of(cli, tiny, "--images")
    assert (page.pictures, "about an earlier answer" in page.text) == (shown, True)


ERASED, UNCONFIRMED = "it had erased them", "It is not confirmed that they have been erased"
FOR_GOOD = "removed from the model for good"


def test_a_letter_is_about_its_request_alone_and_follows_it_to_the_end(cli, tiny, tmp_path):
    other = cli.forget(tiny, "south", "--patient", "patient-20")["request"]
    cli("export", tiny, tmp_path / "old.safetensors")
    cli("backup", tiny, tmp_path / "old.tar")
    request = cli.forget(tiny, "north", "--patient", "patient-3")["request"]
    letter = letter_of(cli, tiny, request)
    assert "It is to be trained again" in letter
    assert not any(words in letter for words in (other, FOR_GOOD, "patient-3", "fedunlearn "))

    cli("retrain", tiny)
    cli("export", tiny, tmp_path / "new.safetensors")
    letter = letter_of(cli, tiny, request)
    assert all(words in letter for words in (FOR_GOOD, ERASED, "north, south, west"))
    assert re.findall(r"\w+\.(?:safetensors|tar)", letter) == ["old.safetensors", "old.tar"]

    cli("copies", tiny, "--deleted", "old.safetensors", "--deleted", "old.tar")
    assert "knows of no export or backup" in letter_of(cli, tiny, request)


def test_a_sites_letter_has_its_case_reference_which_never_leaves(deployed):
    site = deployed.site("north")
    request = deployed.file("north", "--patient", "secret-north-p1", "--case", SCRIPT)
    assert UNCONFIRMED in letter_of(deployed.cli, site, request)
    deployed.serve()
    deployed.cli("retrain", deployed.directory)
    letter = letter_of(deployed.cli, site, request)
    assert all(words in letter for words in (f"Case {SCRIPT}", FOR_GOOD, ERASED))
    files = (path for path in deployed.directory.rglob("*") if path.is_file())
    assert not any(b"alert" in path.read_bytes() for path in files)


def test_a_site_that_was_away_does_not_date_its_erasure_back(deployed, pass_days):
    deployed.nodes["west"].status = "offline"
    deployed.cli("forget", deployed.directory, "--client=west", "--all", "--method=retrain")
    pass_days(20)
    federation, site = StoredFederation(deployed.directory), deployed.site("west")
    Mailbox(site_at(site)).take(delivery_for(federation, "west", {}))
    letter = letter_of(deployed.cli, site, federation.state.withdrawals["west"])
    assert f"By {day(clock.timestamp())}, {ERASED}" in letter


def test_images_do_not_count_as_erased_for_an_open_request_or_a_site_that_is_gone(deployed):
    deployed.nodes["west"].status = "offline"
    deployed.cli("forget", deployed.directory, "--client=west", "--all", code=1)
    assert UNCONFIRMED in report_of(deployed.cli, deployed.directory).text
    deployed.cli("retrain", deployed.directory)
    text = report_of(deployed.cli, deployed.directory).text
    assert (FOR_GOOD in text, UNCONFIRMED in text, ERASED in text) == (True, True, False)


def test_after_a_kill_the_letter_says_erased_only_if_the_images_are(cli, tiny, tmp_path):
    said = set()
    for step in itertools.count():
        directory = shutil.copytree(tiny, tmp_path / str(step))
        try:
            with pytest.MonkeyPatch.context() as patch:
                kill_at(step, patch)
                cli.forget(directory, "north", "--patient", "patient-3")
            break
        except Killed:
            is_erased = not np.load(directory / "clients/north/records/images.npy")[6:8].any()
        for request in (state := StoredFederation(directory).state).requests:
            says_so = ERASED in letter_of(cli, directory, request)
            assert is_erased or not says_so
            said.add((state.is_applied(request), says_so))
    assert said == {(False, False), (True, False), (True, True)}


def test_a_pooled_method_is_said_to_have_read_every_clients_records(cli, tiny):
    cli.forget(tiny, "north", "--patient", "patient-3", "--method", "finetune")
    text = report_of(cli, tiny).text
    assert "read the records of every client" in text
    assert "No client but" not in text


def test_what_is_overdue_comes_first_everywhere(cli, tiny, pass_days):
    late = cli.forget(tiny, "north", "--patient", "patient-3")
    pass_days(31)
    leave_open(cli, tiny, "west", "--all")
    rows = cli.status(tiny)["requests"]
    assert [(row["status"], row["overdue"]) for row in rows] == [("applied", True), ("open", False)]
    assert (rows[0]["filed"], rows[0]["due"]) == (late["filed"], late["due"])
    assert "OVERDUE" in cli("status", tiny).out.splitlines()[2]
    assert re.search(r"Request \d: (\w+)", report_of(cli, tiny).text)[1] == "Overdue"
    with (tiny / "report.csv").open(encoding="utf-8-sig", newline="") as file:
        assert next(csv.DictReader(file))["due"] == late["due"]
