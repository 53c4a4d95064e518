"""The life of a request: who hears of it, what is stored, and what a crash leaves."""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from clients import work
from fedunlearn.store.federation import Federation
from fedunlearn.store.ledger import Ledger
from tests.conftest import id_file, model_of, sets, snapshot

PATIENT = ("--patient", "patient-3")


def silence(cli):
    cli.grid.tamper = lambda client, reply: None


def restore(cli):
    cli.grid.tamper = lambda client, reply: reply


def leave_open(cli, directory, client, *what):
    silence(cli)
    cli("forget", directory, "--client", client, *what, code=1)
    restore(cli)


@pytest.fixture
def trained_images(monkeypatch):
    seen, train_locally = set(), work.train_locally

    def spy(model, records, *arguments, **keywords):
        seen.update(image.tobytes() for image in records.images)
        train_locally(model, records, *arguments, **keywords)

    monkeypatch.setattr(work, "train_locally", spy)
    return seen


@pytest.mark.parametrize("what", [PATIENT, ("--class", "1"), ("--all",)])
def test_no_other_client_is_messaged(what, cli, tiny):
    receipt = cli.forget(tiny, "north", *what, code=None)
    assert cli.grid.sent == [("north", "train.unlearn")]
    assert receipt["traffic"]["contacted"] == ["north"]


def test_a_withdrawn_client_is_never_messaged_again(cli, marked):
    request = cli.forget(marked, "client-0", "--all")["request"]
    cli.grid.sent.clear()
    cli("train", marked, "--rounds", 9)
    cli.forget(marked, "client-1", "--class", "4")
    assert cli.forget(marked, "client-0", "--all")["request"] == request
    assert "withdrawn" in cli("forget", marked, "--client", "client-0", "--class", "2", code=2).err
    assert cli.grid.contacted == {"client-1", "client-2", "client-3"}


def test_excluded_records_never_reach_a_batch(cli, tiny, tiny_arrays, trained_images):
    leave_open(cli, tiny, "north", *PATIENT)
    leave_open(cli, tiny, "south", "--class", "2")
    leave_open(cli, tiny, "west", "--all")
    kept = (tiny_arrays["train_patients"] != "patient-3") & (tiny_arrays["train_clients"] != "west")
    kept &= tiny_arrays["train_labels"][:, 0] != 2
    expected = {image.tobytes() for image in tiny_arrays["train_images"][kept]}

    cli("train", tiny, "--rounds", 3)
    assert trained_images == expected
    trained_images.clear()
    cli.forget(tiny, "north", *PATIENT, "--method", "retrain")
    assert trained_images == expected
    assert {(r["status"], r["verdict"]) for r in cli.status(tiny)["requests"]} == {
        ("applied", "exact")
    }


def test_retraining_gives_the_model_that_never_saw_the_data(cli, tiny, tiny_arrays, tmp_path):
    kept = tiny_arrays["train_patients"] != "patient-3"
    without = {k: v[kept] if k.startswith("train") else v for k, v in tiny_arrays.items()}
    np.savez(tmp_path / "without.npz", **without)
    cli("train", tmp_path / "clean", "--dataset", tmp_path / "without.npz", "--rounds", 2)

    first = cli.forget(tiny, "north", *PATIENT)
    upgraded = cli(
        "forget", tiny, "--request", first["request"], "--method", "retrain", "--json"
    ).json
    assert (first["verdict"], upgraded["verdict"]) == ("inconclusive", "exact")
    assert model_of(tiny) == model_of(tmp_path / "clean") == upgraded["model_after"]


def test_retraining_withdraws_a_client_that_is_gone(cli, tiny):
    shutil.rmtree(tiny / "clients" / "west")
    receipt = cli.forget(tiny, "west", "--all", "--method", "retrain")
    assert (receipt["verdict"], receipt["forget_set"]) == ("exact", None)
    assert {"name": "west", "status": "withdrawn"} in cli.status(tiny)["clients"]


def test_repeating_an_applied_request_only_prints_its_receipt(cli, tiny, tmp_path):
    receipt = cli.forget(tiny, "north", *PATIENT)
    cli.grid.sent.clear()
    before = snapshot(tiny)
    assert (
        cli.forget(tiny, "north", "--records", id_file(tmp_path, ["scan-7", "scan-6"])) == receipt
    )
    assert (snapshot(tiny), cli.grid.sent) == (before, [])
    assert json.loads((tiny / "receipts" / f"{receipt['request']}.json").read_text()) == receipt


@pytest.mark.parametrize("method", ["maverick", "retrain"])
def test_a_dry_run_changes_nothing_and_foretells_the_real_one(method, cli, tiny):
    before = snapshot(tiny)
    foretold = cli.forget(tiny, "north", *PATIENT, "--method", method, "--dry-run")
    assert snapshot(tiny) == before
    assert (
        cli.forget(tiny, "north", *PATIENT, "--method", method)["candidate"]
        == foretold["candidate"]
    )


def test_the_server_stores_no_id_and_no_figure_about_a_few_records(cli, tiny):
    receipt = cli.forget(tiny, "north", *PATIENT)
    assert receipt["records"] is None
    assert {key for key, value in receipt["forget_set"].items() if value} == {"conclusions"}
    for path in snapshot(tiny):
        if not path.is_relative_to(tiny / "clients"):
            assert b"patient-3" not in path.read_bytes()
            assert b"scan-" not in path.read_bytes()


def test_a_patient_held_elsewhere_makes_the_receipt_partial(cli, tiny, tmp_path):
    cli.forget(tiny, "north", "--records", id_file(tmp_path, ["scan-0", "scan-1"]))
    first = cli.forget(tiny, "north", "--patient", "shared")
    assert (first["partial"], first["held_elsewhere"]) == (True, ["south"])
    assert not cli.forget(tiny, "south", "--patient", "shared")["partial"]


def test_an_open_request_comes_first_and_blocks_export(cli, tiny, tmp_path):
    cli.forget(tiny, "north", *PATIENT)
    leave_open(cli, tiny, "west", "--all")
    first = cli.status(tiny)["requests"][0]
    assert (first["client"], first["status"]) == ("west", "open")
    assert "did not answer" in first["error"]
    file = tmp_path / "model.safetensors"
    assert "--force" in cli("export", tiny, file, code=2).err
    cli("export", tiny, file, "--force")
    receipt = cli.forget(tiny, "west", "--all", "--method", "retrain")
    assert [export["file"] for export in receipt["earlier_exports"]] == [file.name]


def test_a_withdrawal_closes_the_clients_open_requests(cli, marked, tmp_path):
    leave_open(cli, marked, "client-0", "--records", marked / "clients/client-0/marked.txt")
    leave_open(cli, marked, "client-0", "--class", "5")
    cli.forget(marked, "client-0", "--all", *sets("guard.budget=5"))
    status = cli.status(marked)
    assert [request["status"] for request in status["requests"]] == ["applied"] * 3
    assert status["test"]["recall"]["5"] == 0


def test_a_candidate_that_is_not_finite_is_refused(cli, tiny):
    before = model_of(tiny)
    wild = sets("method.lr=1e38", "method.lipschitz=false", "method.epochs=3", "method.draws=1")
    receipt = cli.forget(tiny, "north", *PATIENT, "--method", "maverick-paper", *wild, code=3)
    assert "not finite" in receipt["refusals"][0]
    assert model_of(tiny) == before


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


def test_a_kill_at_each_step_of_a_request_loses_nothing(cli, tiny, tmp_path, trained_images):
    original = model_of(tiny)
    expected = cli.forget(shutil.copytree(tiny, tmp_path / "whole"), "north", *PATIENT)[
        "model_after"
    ]
    image = np.array(Federation(tiny).site("north").records.images[6]).tobytes()

    for step in itertools.count():
        directory = shutil.copytree(tiny, tmp_path / "killed")
        try:
            with pytest.MonkeyPatch.context() as patch:
                kill_at(step, patch)
                cli.forget(directory, "north", *PATIENT)
            break
        except Killed:
            pass
        federation = Federation(directory)
        assert federation.state.model.sha256 in (original, expected)
        assert federation.checkpoints.load(federation.state.model)
        if federation.state.open_requests:
            cli("train", shutil.copytree(directory, tmp_path / f"trained-{step}"), "--rounds", 3)
            assert trained_images
            assert image not in trained_images

        receipt = cli.forget(directory, "north", *PATIENT)
        assert (receipt["model_before"], receipt["model_after"]) == (original, expected)
        assert len(cli.status(directory)["requests"]) == 1
        assert len(federation.checkpoints.files()) == 1
        assert federation.receipt_path(receipt["request"]).exists()
        shutil.rmtree(directory)
    assert step >= 7


def test_a_candidate_that_the_requester_could_not_measure_is_not_applied(cli, tiny):
    before = model_of(tiny)
    cli.grid.tamper = lambda _, reply: (
        None if cli.grid.sent[-1][1].startswith("evaluate") else reply
    )
    for how in (["--recovery-rounds=1"], ["--audit", *sets("audit.relearning-rounds=1")]):
        assert "did not answer" in cli("forget", tiny, "--client=north", *PATIENT, *how, code=1).err
    assert model_of(tiny) == before


def test_a_class_does_not_go_while_an_unheard_client_may_hold_it(cli, tiny_file, tmp_path):
    one_client = sets("training.fraction=0.3", "guard.budget=100")
    cli("train", tmp_path / "f", "--dataset", tiny_file, "--rounds", 1, *one_client)
    (only,) = cli.grid.contacted
    assert cli.forget(tmp_path / "f", only, "--all", code=None)["classes_gone"] == []
