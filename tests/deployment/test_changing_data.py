"""A site's data changes all year, and whoever has withdrawn stays out."""

import shutil
import threading

import numpy as np
import pytest

from fedunlearn.cli import deploy
from fedunlearn.data import images
from fedunlearn.deployment.site import site_at
from fedunlearn.store.lock import is_locked
from tests.support.exports import Export, files_with
from tests.support.faults import Killed, kill_at
from tests.support.federations import id_file, model_of, snapshot
from tests.support.hospitals import RECORDS
from tests.support.pages import letter_of, report_of

HER, HER_SCANS = "secret-north-p3", ["secret-north-6", "secret-north-7"]
FIRST = "secret-north-0"


@pytest.fixture
def export(_deployed, tmp_path):
    return Export(_deployed / "north/scans.csv", tmp_path / "export")


def update(deployed, export, *flags, code=0):
    arguments = "client", "update", deployed.site("north"), "--dataset", export.save(), *flags
    return deployed.cli(*arguments, code=code)


def counts(deployed, export, *flags):
    outcome = update(deployed, export, "--json", *flags).json
    found = outcome["changes"]["This site"] | {"held_back": outcome["held_back"]}
    return {name: count for name, count in found.items() if count and name != "unchanged"}


def retained(deployed):
    site = site_at(deployed.site("north"))
    records = site.retained(retired=[])
    ids = [site.index.columns["ids"][row] for row in records.places]
    return dict(zip(ids, zip(records.labels, map(bytes, records.images), strict=True), strict=True))


def change(export):
    export.add("secret-new", "secret-north-p0", like=FIRST)
    export.rows["secret-north-1"]["label"] = "digit 0"
    export.rows["secret-north-2"]["patient"] = "secret-north-p9"
    del export.rows["secret-north-3"]


def test_an_update_trains_on_exactly_the_next_export(deployed, export, trained_images):
    dropped = export.pixels("secret-north-3")
    change(export)
    before = snapshot(deployed.site("north"))
    assert "is no request" in update(deployed, export, "--dry-run").out
    assert snapshot(deployed.site("north")) == before
    assert counts(deployed, export) == {"new": 1, "relabelled": 1, "changed": 1, "dropped": 1}
    assert retained(deployed) == {
        name: (int(row["label"][-1]), export.pixels(name)) for name, row in export.rows.items()
    }
    assert not counts(deployed, export)
    deployed.train(4)
    assert export.pixels("secret-new") in trained_images
    assert dropped not in trained_images
    deployed.run(2)
    assert list(deployed.state.revisions) == ["north"]
    assert not deployed.state.requests
    deployed.cli("verify", deployed.site("north"))


def test_only_new_files_are_decoded(deployed, export, monkeypatch):
    read, decoded = images._read, set()
    monkeypatch.setattr(images, "_read", lambda f, *own: decoded.add(f.name) or read(f, *own))
    change(export)
    update(deployed, export)
    assert decoded == {"secret-new.png"}


@pytest.mark.parametrize("step", range(1, 5))
def test_a_killed_update_is_done_wholly_or_not_at_all(step, deployed, export, monkeypatch):
    before = retained(deployed)
    change(export)
    with monkeypatch.context() as patch:
        kill_at(step, patch)
        with pytest.raises(Killed):
            update(deployed, export)
    after_kill = retained(deployed)
    deployed.run(2)
    assert len(np.load(deployed.site("north") / "records/images.npy")) in (RECORDS, RECORDS + 3)
    update(deployed, export)
    assert after_kill in (before, retained(deployed))
    assert retained(deployed).keys() == export.rows.keys()


@pytest.mark.parametrize("is_served", [False, True])
def test_a_withdrawn_patient_stays_out_by_patient_id_and_image(is_served, deployed, export):
    deployed.file("north", "--patient", HER)
    if is_served:
        deployed.serve()
    before = retained(deployed)
    export.add("her-new-scan", HER, like=FIRST)
    export.add("retyped", "SECRET-north-p03", like=FIRST)
    export.add("her-image", "someone", like=FIRST, image=f"{HER_SCANS[0]}.png")
    export.add(HER_SCANS[1], "someone", like=FIRST)
    (export.folder / f"{HER_SCANS[0]}.png").unlink()
    assert counts(deployed, export) == {"held_back": 5}
    assert retained(deployed) == before
    if not is_served:
        assert deployed.serve()[0]["status"] == "applied"
    assert not files_with(deployed.site("north"), HER, *HER_SCANS, "her-new-scan")


def test_a_request_for_records_keeps_only_those_out(deployed, export, tmp_path):
    deployed.file("north", "--records", id_file(tmp_path, HER_SCANS[:1]))
    deployed.serve()
    export.add("her-new-scan", HER, like=FIRST)
    assert counts(deployed, export) == {"new": 1, "held_back": 1}


def test_a_patient_whose_rows_were_dropped_can_still_withdraw(deployed, export):
    rows = {name: export.rows.pop(name) for name in HER_SCANS}
    update(deployed, export)
    request = deployed.file("north", "--patient", HER)
    deployed.serve()
    deployed.cli("retrain", deployed.directory)
    assert deployed.state.is_exact(request)
    export.rows |= {name: row | {"id": f"x{name}", "patient": "x"} for name, row in rows.items()}
    export.add("her-new-scan", "SECRET-north-p03", like=FIRST)
    assert counts(deployed, export) == {"held_back": 3}


def test_a_request_follows_a_patient_whose_id_was_changed(deployed, export):
    for name in HER_SCANS:
        export.rows[name]["patient"] = "merged"
    update(deployed, export)
    deployed.file("north", "--patient", HER)
    assert not retained(deployed).keys() & set(HER_SCANS)


def test_a_request_finds_her_new_scans_under_a_respelled_id(deployed, export):
    for name in HER_SCANS:
        export.rows[name]["patient"] = HER.upper()
    export.add("her-new-scan", HER.upper(), like=FIRST)
    update(deployed, export)
    deployed.file("north", "--patient", HER)
    assert export.rows.keys() - retained(deployed).keys() == {*HER_SCANS, "her-new-scan"}


def test_a_patient_who_was_merged_into_another_id_is_not_withdrawn_by_half(deployed, export):
    for name in HER_SCANS:
        export.rows[name]["patient"] = "secret-north-p0"
    update(deployed, export)
    request = "client", "request", deployed.site("north"), "--patient", HER
    assert "name both ids" in deployed.cli(*request, code=2).err
    deployed.cli(*request, "--patient=secret-north-p0")
    assert len(retained(deployed)) == RECORDS - 4


def test_an_export_that_has_lost_its_patients_is_refused(deployed, export):
    arguments = "client", "update", deployed.site("north"), "--dataset", export.save("patient")
    assert "names no patients" in deployed.cli(*arguments, code=2).err


def test_a_restored_site_finds_a_request_again_in_other_rows(deployed, export, tmp_path):
    site = deployed.site("north")
    backup = shutil.copytree(site, tmp_path / "backup")
    export.add("her-new-scan", HER, like=FIRST)
    update(deployed, export)
    deployed.file("north", "--patient", HER)
    deployed.serve()
    shutil.rmtree(site)
    shutil.copytree(backup, site)
    export.add("another", "someone", like=FIRST)
    export.rows["her-new-scan"] = export.rows.pop("her-new-scan")
    update(deployed, export)
    deployed.service.poll()
    assert export.rows.keys() - retained(deployed).keys() == {*HER_SCANS, "her-new-scan"}
    assert not files_with(site, HER, "her-new-scan")


def test_a_patient_is_let_back_in_on_purpose_and_her_letter_says_so(deployed, export):
    request = deployed.file("north", "--patient", HER)
    deployed.serve()
    assert "not exact yet" in update(deployed, export, "--readmit", HER, code=2).err
    assert "No request keeps" in update(deployed, export, "--readmit=nobody", code=2).err
    deployed.cli("retrain", deployed.directory)
    assert counts(deployed, export, "--readmit", HER) == {"new": 2}
    assert not counts(deployed, export)
    deployed.train(4)
    for directory in (deployed.directory, deployed.site("north")):
        letter = letter_of(deployed.cli, directory, request)
        assert "consented again" in letter
        assert "for good" not in letter
    assert deployed.file("north", "--patient", HER) != request
    assert counts(deployed, export) == {"held_back": 2}


def test_a_site_that_has_left_keeps_no_id_and_no_hash(deployed, export):
    deployed.file("north", "--patient", HER)
    site = site_at(deployed.site("north"))
    hashes = [site.index.key("patients", HER), site.index.key("ids", FIRST)]
    deployed.file("north", "--all")
    deployed.serve()
    assert not files_with(site.directory, HER, FIRST, *hashes)
    assert "takes no more data" in update(deployed, export, code=2).err
    deployed.cli("verify", site.directory)


def test_new_images_of_a_retired_class_are_held_back(deployed, export):
    deployed.cli.forget(deployed.directory, "south", "--class", "digit 2", "--method=retrain")
    export.add("secret-new", "someone", like=FIRST, label="digit 2")
    of_the_class = sum(row["label"] == "digit 2" for row in export.rows.values())
    assert counts(deployed, export) == {"held_back": of_the_class}
    del export.rows["secret-new"]
    for row in export.rows.values():
        row["label"] = row["label"].replace("2", "1")
    assert counts(deployed, export) == {"held_back": of_the_class - 1}


def test_a_late_site_is_told_the_rows_of_an_unknown_class_and_can_skip_them(deployed, export):
    export.add("odd-one", "someone", like=FIRST, label="letter A")
    invitation, data = deployed.directory / "invitation.json", export.save()
    join = "client", "join", deployed.root / "late", invitation, "--dataset", data
    assert 'Record "odd-one" has the class "letter A".' in deployed.cli(*join, code=2).err
    assert not (deployed.root / "late").exists()
    assert f"has {RECORDS} records" in deployed.cli(*join, "--skip-unknown-classes").out


def test_a_site_too_small_for_ridge_cannot_join(deployed_ridge, export):
    export.rows = dict(list(export.rows.items())[:98])
    files = deployed_ridge.directory / "invitation.json", "--dataset", export.save()
    error = deployed_ridge.cli("client", "join", deployed_ridge.root / "late", *files, code=2).err
    assert "49 patients; ridge needs 50" in error


def test_ridge_takes_a_change_up_with_that_site_alone_and_a_fresh_draw(deployed_ridge, export):
    def counted():
        return deployed_ridge.federation.sums.load(deployed_ridge.state.uploads["north"].file)

    before = counted()["gram"]
    export.rows["secret-north-1"]["label"] = "digit 0"
    update(deployed_ridge, export)
    deployed_ridge.run(2)
    deployed_ridge.grid.sent.clear()
    deployed_ridge.train(1)
    assert {c for c, kind in deployed_ridge.grid.sent if kind == "train.sums"} == {"north"}
    # The same draw would give the same sums of squares, and show the corrected record.
    assert (counted()["gram"] != before).any()
    deployed_ridge.file("south", "--patient", "secret-south-p1")
    deployed_ridge.start(audit=True)
    assert deployed_ridge.serve()[0]["audit"]["verdict"] == "exact"


@pytest.mark.parametrize("fixture", ["deployed", "deployed_ridge"])
def test_the_operators_own_patient_withdraws_and_stays_out(fixture, request, _deployed, tmp_path):
    deployed, her = request.getfixturevalue(fixture), "held-server-p1"
    cli, directory, before = deployed.cli, deployed.directory, model_of(deployed.directory)
    receipt = cli("forget", directory, "--patient", her, "--json").json
    assert (receipt["client"], receipt["verdict"]) == ("the server", "exact")
    assert (model_of(directory) != before) == (fixture == "deployed_ridge")
    assert not np.load(directory / "data/validation/images.npy")[2:4].any()
    assert not files_with(directory, her, "held-server-2")
    assert "it had erased them" in letter_of(cli, directory, receipt["request"])
    assert "does not depend on them" in report_of(cli, directory).text

    export = Export(_deployed / "server/scans.csv", tmp_path / "export")
    export.add("held-new", "someone", like="held-server-0")
    outcome = cli("update", directory, "--dataset", export.save(), "--json").json
    assert (outcome["held_back"], outcome["changes"]["the server"]["new"]) == (2, 1)
    deployed.file("north", "--patient", HER)
    assert deployed.serve()[0]["validation"]["records"] == 69
    cli("verify", directory)


@pytest.mark.parametrize("fixture", ["deployed", "deployed_ridge"])
def test_the_operators_patient_is_erased_again_after_a_restore(fixture, request, tmp_path):
    deployed = request.getfixturevalue(fixture)
    backup = shutil.copytree(directory := deployed.directory, tmp_path / "backup")
    receipt = deployed.cli("forget", directory, "--patient=held-server-p1", "--json").json
    shutil.rmtree(directory)
    shutil.copytree(backup, directory)
    deployed.start()
    deployed.run()
    assert deployed.state.is_exact(receipt["request"])
    assert model_of(directory) == receipt["model_after"]
    assert not np.load(directory / "data/validation/images.npy")[2:4].any()
    assert not files_with(directory, "held-server-p1")


def test_the_operators_patient_can_withdraw_whatever_client_its_manifest_names(
    _deployed, deployed, tmp_path
):
    export = Export(_deployed / "server/scans.csv", tmp_path / "checks")
    export.add("checked", "outpatient", like="held-server-0", client="our clinic")
    deployed.cli("update", deployed.directory, "--dataset", export.save())
    deployed.cli("forget", deployed.directory, "--patient=outpatient")
    deployed.cli("update", deployed.directory, "--dataset", export.save())
    assert not files_with(deployed.directory, "outpatient")


def test_the_operators_patient_is_not_exact_while_an_edit_may_rest_on_her(deployed):
    cli, directory = deployed.cli, deployed.directory
    cli.forget(directory, "north", "--class", "digit 2")
    receipt = cli("forget", directory, "--patient", "held-server-p40", "--json").json
    assert (receipt["status"], receipt["verdict"]) == ("applied", "inconclusive")
    cli("retrain", directory)
    assert deployed.state.is_exact(receipt["request"])


def test_a_sites_receipts_and_letters_name_no_other_site(deployed):
    deployed.site("west").joinpath("model.wanted").touch()
    deployed.serve()
    request = deployed.file("north", "--patient", HER)
    deployed.serve()
    deployed.cli("retrain", deployed.directory, "--without=south")
    site = deployed.site("north")
    assert "north, 2 other sites" in letter_of(deployed.cli, site, request)
    assert not [
        f for f in snapshot(site) if b"south" in f.read_bytes() or b"west" in f.read_bytes()
    ]
    assert "south" in deployed.state.receipts[request].to_json()
    deployed.cli("verify", deployed.directory, "--against", site / f"receipts/{request}.json")
    deployed.cli("verify", site)


def test_a_declined_proposal_keeps_the_class_and_forgets_the_sites_own_images(deployed):
    request = deployed.file("north", "--class", "digit 2")
    deployed.serve()
    deployed.cli("deploy", "decline", deployed.directory, request)
    deployed.cli("retrain", deployed.directory)
    receipt = deployed.state.receipts[request]
    assert (receipt.kind, receipt.verdict, deployed.state.retired) == ("records", "exact", [])
    assert "not retired" in receipt.reasons[-1]
    assert 2 not in np.load(deployed.site("north") / "records/labels.npy")
    assert 2 in np.load(deployed.site("south") / "records/labels.npy")


def test_a_declined_proposal_outlasts_a_restore_of_its_site(deployed, tmp_path):
    backup = shutil.copytree(site := deployed.site("north"), tmp_path / "backup")
    request = deployed.file("north", "--class", "digit 2")
    deployed.serve()
    deployed.cli("deploy", "decline", deployed.directory, request)
    shutil.rmtree(site)
    shutil.copytree(backup, site)
    deployed.cli("retrain", deployed.directory)
    assert deployed.state.is_exact(request)
    assert 2 not in np.load(site / "records/labels.npy")


def test_a_key_is_revoked_between_the_rounds_of_a_training(deployed):
    revoking = threading.Thread(target=deploy.revoke, args=(deployed.directory, "west"))

    def start_revoking(_, reply):
        if reply.metadata.message_type == "train" and not revoking.ident:
            revoking.start()
            while not is_locked(deployed.directory / "deploy/waiting"):
                assert revoking.is_alive()
        return reply

    deployed.grid.tamper = start_revoking
    deployed.train(5)
    revoking.join()
    assert [sorted(own.classes) for own in deployed.state.rounds[3:]] == [
        ["north", "south", "west"],
        ["north", "south"],
    ]
