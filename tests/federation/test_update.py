"""`fedunlearn update` on a simulation."""

import pytest

from fedunlearn.federation.held_out import HeldOut
from fedunlearn.store.federation import StoredFederation
from tests.support.exports import Export, files_with
from tests.support.federations import RIDGE, SMALL, TINY, id_file, snapshot
from tests.support.pages import letter_of

HER, FIRST = "secret-north-p3", "secret-north-0"


@pytest.fixture
def export(_deployed, tmp_path):
    return Export(_deployed / "all.csv", tmp_path / "export")


def places(directory):
    """Return the holder and the split of each record in use, by its id."""
    federation = StoredFederation(directory)
    stores = {"server": HeldOut(federation)} | {s.name: s.store for s in federation.local_sites}
    return {
        store.index.columns["ids"][row]: (holder, store.index.columns["splits"][row])
        for holder, store in stores.items()
        for row, _, _ in store.live()
    }


def test_a_changed_manifest_is_taken_up_and_the_withdrawn_stay_out(
    cli, export, tmp_path, trained_images
):
    cli("train", directory := tmp_path / "f", "--dataset", export.save(), *TINY)
    cli.forget(directory, "north", "--patient", HER)
    cli.forget(directory, "west", "--all", "--method=retrain")
    export.add("hers", HER, like=FIRST)
    export.add("new", "someone", like=FIRST)
    export.add("late", "someone else", like=FIRST, client="east")
    export.add("checked", "a third", like="held-server-0")
    assert "`fedunlearn update`" in cli("train", directory, "--dataset", export.save()).err

    before = snapshot(directory)
    planned = cli("update", directory, "--dataset", export.save(), "--dry-run", "--json").json
    assert snapshot(directory) == before
    outcome = cli("update", directory, "--dataset", export.save(), "--json").json
    assert outcome == planned | {"dry_run": False}
    assert outcome["held_back"] == 3 + 160
    new = {holder: own["new"] for holder, own in outcome["changes"].items()}
    assert new == {"the server": 1, "north": 1, "south": 0, "east": 1}

    trained_images.clear()
    cli("train", directory, "--rounds=3")
    assert {export.pixels("new"), export.pixels("late")} <= trained_images
    assert not {export.pixels(n) for n in ("hers", "secret-north-6")} & trained_images
    assert not files_with(directory, HER, "secret-west-0")
    cli("verify", directory)


def test_records_that_were_dealt_at_random_stay_where_they_are(cli, export, tmp_path):
    directory, bare = tmp_path / "f", ("client", "split")
    cli("train", directory, "--dataset", export.save(*bare), "--clients=3", *TINY)
    before = places(directory)
    leaving = [name for name, (holder, _) in before.items() if holder == "client-2"]
    cli.forget(directory, "client-2", "--all", "--method=retrain")
    staying = next(name for name, (holder, _) in before.items() if holder == "client-1")
    export.add("same patient", export.rows[staying]["patient"], like=FIRST)
    export.add("left", export.rows[leaving[0]]["patient"], like=FIRST)
    for number in range(30):
        export.add(f"new-{number}", f"a-{number}", like=FIRST)
    cli("update", directory, "--dataset", export.save(*bare))
    after = places(directory)
    assert {n: p for n, p in after.items() if n in before} == {
        n: p for n, p in before.items() if n not in leaving
    }
    assert after["same patient"] == ("client-1", "train")
    assert "left" not in after
    assert {after[f"new-{n}"][0] for n in range(30)} == {"client-0", "client-1", "server"}


def test_a_restore_to_before_an_update_keeps_a_later_request(cli, export, tmp_path):
    cli("train", directory := tmp_path / "f", "--dataset", export.save(), *TINY)
    cli("backup", directory, tmp_path / "backup.tar")
    export.add("hers", "late patient", like=FIRST)
    cli("update", directory, "--dataset", export.save())
    cli.forget(directory, "north", "--patient", "late patient")
    cli("restore", directory, tmp_path / "backup.tar")
    export.add("another", "someone", like=FIRST)
    assert cli("update", directory, "--dataset", export.save(), "--json").json["held_back"] == 1
    cli("retrain", directory)
    assert {"hers", "another"} & places(directory).keys() == {"another"}


def test_a_client_under_a_new_name_brings_nothing_back(cli, export, tmp_path):
    cli("train", directory := tmp_path / "f", "--dataset", export.save(), *TINY)
    cli.forget(directory, "north", "--patient", HER)
    cli.forget(directory, "west", "--all", "--method=retrain")
    export.add("hers", HER, like=FIRST)
    for row in export.rows.values():
        row["client"] = row["client"].replace("north", "Nord").replace("west", "Ouest")
    outcome = cli("update", directory, "--dataset", export.save(), "--json").json
    assert (outcome["held_back"], outcome["changes"]["Nord"]["new"]) == (3 + 160, 158)


def test_ridge_replaces_the_sums_of_a_client_that_records_were_moved_from(cli, export, tmp_path):
    cli("train", directory := tmp_path / "f", "--dataset", export.save(), *RIDGE, *SMALL)
    before = StoredFederation(directory).state.uploads["north"].hash
    for name in ("secret-north-6", "secret-north-7"):
        export.rows[name]["client"] = "south"
    cli("update", directory, "--dataset", export.save())
    assert cli.forget(directory, "south", "--patient", HER)["verdict"] == "exact"
    assert StoredFederation(directory).state.uploads["north"].hash != before


def test_a_planted_scenario_is_not_updated(cli, marked):
    assert "planted scenario" in cli("update", marked, "--dataset=digits", code=2).err


def test_a_patient_whose_records_went_by_a_list_is_kept_out_once_she_withdraws(
    cli, export, tmp_path
):
    cli("train", directory := tmp_path / "f", "--dataset", export.save(), *TINY)
    hers = id_file(tmp_path, ["secret-north-6", "secret-north-7"])
    by_list = cli.forget(directory, "north", "--records", hers)["request"]
    assert cli.forget(directory, "north", "--patient", HER)["request"] != by_list
    export.add("hers", HER, like=FIRST)
    cli("update", directory, "--dataset", export.save())
    assert "hers" not in places(directory)


def test_a_restore_keeps_the_clients_and_the_requests_that_the_backup_lacks(cli, export, tmp_path):
    cli("train", directory := tmp_path / "f", "--dataset", export.save(), *TINY)
    cli("backup", directory, tmp_path / "backup.tar")
    for name in ("leaves", "stays"):
        export.add(name, name, like=FIRST, client="east")
    cli("update", directory, "--dataset", export.save())
    cli.forget(directory, "east", "--patient", "leaves", "--method=retrain")
    cli("forget", directory, "--patient", "held-server-p0")
    cli("restore", directory, tmp_path / "backup.tar")
    cli("update", directory, "--dataset", export.save())
    cli("retrain", directory)
    assert {"leaves", "stays", "held-server-0"} & places(directory).keys() == {"stays"}
    cli("verify", directory)


def test_a_restore_keeps_a_patients_new_consent(cli, export, tmp_path):
    cli("train", directory := tmp_path / "f", "--dataset", export.save(), *TINY)
    cli("backup", directory, tmp_path / "backup.tar")
    request = cli.forget(directory, "north", "--patient", HER, "--method=retrain")["request"]
    cli("update", directory, "--dataset", export.save(), "--readmit", HER)
    cli("restore", directory, tmp_path / "backup.tar")
    cli("retrain", directory)
    letter = letter_of(cli, directory, request)
    assert "has consented again" in letter
    assert "for good" not in letter
