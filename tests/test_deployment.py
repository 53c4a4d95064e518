"""A deployment's rules, over a `DirectGrid`. tests/test_machines.py has the real processes."""

import json
import shutil
import stat
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest

from fedunlearn.deployment.post import Post
from fedunlearn.flower import messages
from fedunlearn.flower.discretion import cleaned
from fedunlearn.job import Plan, Serve
from fedunlearn.settings import Forgetting, Runtime
from fedunlearn.store.federation import Federation
from server import service
from server.service import Service
from strategies.roster import Roster
from tests.conftest import Cli, id_file, model_of, snapshot
from tests.hospitals import RECORDS, SITES, lay_out
from tests.test_requests import Killed, kill_at


class Deployment:
    """The operator's federation is `server/f`, and each site's directory is `NAME/site`."""

    def __init__(self, root, patch):
        self.root, self.directory, self.cli = root, root / "server" / "f", Cli()
        self.grid = self.cli.grid
        self.nodes = {name: self.grid.add_site(self.site(name)) for name in SITES}
        self.notices = []
        self.start()
        patch.setattr(service, "CONNECT_SECONDS", 0)
        patch.setattr(Post, "send", self._send)

    def start(self):
        Post(self.directory).clear()
        federation = Federation(self.directory)
        step = Serve(
            plan=Plan(options=Forgetting(guard=federation.state.settings.guard)), interval=1
        )
        self.service = Service(federation, self.grid, step, Runtime(), self.notices.append)
        self.federation = federation

    def _send(self, job, report):
        news = []
        self.service.do(job, lambda item: news.append(item) or report(item))
        return [item.receipt for item in news if item.news == "issued"]

    def site(self, name):
        return self.root / name / "site"

    def file(self, name, *what):
        return self.cli("client", "request", self.site(name), *what, "--json").json["request"]

    def at_site(self, name):
        return self.cli("client", "status", self.site(name), "--json").json

    def serve(self, code=0):
        return self.cli("deploy", "serve", self.directory, "--json", code=code).json["receipts"]

    def train(self, rounds, code=0):
        return self.cli("train", self.directory, "--rounds", rounds, code=code)

    @property
    def state(self):
        return Federation(self.directory).state


@pytest.fixture(scope="module")
def _deployed(digits, tmp_path_factory):
    lay_out(root := tmp_path_factory.mktemp("deployed"), digits)
    cli, directory = Cli(), root / "server" / "f"
    own = ["--dataset", root / "server/scans.csv", "--config", root / "server/settings.yaml"]
    cli("deploy", "create", directory, "--address", "fl.example.org:9443", *own)
    for name in SITES[::-1]:
        site, data = root / name / "site", root / name / "scans.csv"
        cli("client", "key", site)
        cli("deploy", "enrol", directory, name, site / "key.pub")
        cli("client", "join", site, directory / "invitation.json", "--dataset", data)
    with pytest.MonkeyPatch.context() as patch:
        Deployment(root, patch).train(3)
    return root


@pytest.fixture
def deployed(_deployed, tmp_path, monkeypatch):
    ignored = shutil.ignore_patterns("*.png")
    return Deployment(shutil.copytree(_deployed, tmp_path / "d", ignore=ignored), monkeypatch)


def test_a_deployment_and_a_simulation_give_the_same_model(_deployed, cli, tmp_path):
    own = ["--dataset", _deployed / "all.csv", "--config", _deployed / "server/settings.yaml"]
    cli("train", tmp_path / "f", *own, "--rounds", 3)
    assert model_of(tmp_path / "f") == model_of(_deployed / "server/f")


def test_a_filed_request_leaves_training_at_once_and_is_served_between_rounds(deployed):
    request, counts = deployed.file("north", "--patient", "secret-north-p3"), []
    assert deployed.file("north", "--patient", "secret-north-p3") == request

    def watch(client, reply):
        assert "secret" not in str(reply.content.config_records)
        if (client, reply.metadata.message_type) == ("north", "train"):
            counts.append(messages.unpack(reply.content, messages.TrainReply).records)
        return reply

    deployed.grid.tamper = watch
    deployed.train(5)
    assert counts == [RECORDS - 2] * 2
    receipt = deployed.state.receipts[request]
    assert (receipt.status, receipt.round, receipt.client) == ("applied", 4, "north")
    copy = Path(deployed.at_site("north")["requests"][0]["receipt"])
    deployed.cli("verify", deployed.directory, "--against", copy)
    assert not np.load(deployed.site("north") / "records/images.npy")[6:8].any()
    assert not any(b"secret" in path.read_bytes() for path in snapshot(deployed.directory))
    deployed.cli("report", deployed.directory)


def test_the_question_for_requests_carries_no_model(deployed, monkeypatch):
    push, sizes = deployed.grid.push_messages, []
    monkeypatch.setattr(
        deployed.grid,
        "push_messages",
        lambda batch: sizes.extend(len(m.content.array_records) for m in batch) or push(batch),
    )
    assert deployed.serve() == []
    assert sizes == [0, 0, 0]


def test_requests_are_served_in_the_order_of_their_filing(deployed):
    filed = [deployed.file(name, "--patient", f"secret-{name}-p1") for name in ("west", "north")]
    first, second = deployed.serve()
    assert [first["request"], second["request"]] == filed
    assert second["model_before"] == first["model_after"]


def test_retiring_a_class_waits_for_the_operator(deployed):
    request = deployed.file("south", "--class", "digit 3")
    assert (deployed.serve(), deployed.state.retired) == ([], [])
    assert request in deployed.cli("status", deployed.directory).out

    assert deployed.cli("forget", deployed.directory, "--request", request).code == 0
    assert deployed.at_site("south")["requests"][0]["verdict"] == "suppressed"
    deployed.train(4)
    assert not any(3 in classes for classes in deployed.state.rounds[-1].classes.values())


@pytest.mark.parametrize("by_site", [True, False])
def test_a_withdrawn_site_gets_its_receipt_and_then_loses_its_key(by_site, deployed):
    for other in ("south", "west"):
        deployed.nodes[other].status = "offline"
    if by_site:
        deployed.file("north", "--all")
        deployed.serve()
    else:
        deployed.cli.forget(deployed.directory, "north", "--all")
    assert deployed.at_site("north")["withdrawn"]
    assert not np.load(deployed.site("north") / "records/images.npy").any()
    events = [json.loads(entry.body)["event"] for entry in deployed.federation.ledger.entries()]
    assert [e for e in events if e != "scored"][-3:] == ["answered", "delivered", "revoked"]

    deployed.grid.sent.clear()
    deployed.serve()
    assert not deployed.grid.sent
    key = deployed.site("north") / "key.pub"
    assert "revoked" in deployed.cli("deploy", "enrol", deployed.directory, "new", key, code=2).err


def test_a_site_that_is_gone_is_withdrawn_by_retraining(deployed):
    deployed.nodes["west"].status = "offline"
    assert (
        "not connected"
        in deployed.cli("forget", deployed.directory, "--client=west", "--all", code=1).err
    )
    assert (
        deployed.cli.forget(deployed.directory, "west", "--all", "--method=retrain")["verdict"]
        == "exact"
    )
    assert sorted(deployed.state.keys) == ["north", "south"]


@pytest.mark.parametrize(
    "claim",
    [
        {"id": "../../ledger"},
        {"kind": "class", "label": 99},
        {"kind": "records", "label": 1},
        {"id": "taken"},
        {"client": "south"},
    ],
)
def test_a_site_can_ask_only_about_itself(claim, deployed):
    taken = deployed.file("south", "--class", "digit 1")
    deployed.serve()
    filing = {"id": "r-0123456789", "kind": "client", "records": None} | claim
    filing |= {"time": str(datetime.now(UTC))} | (
        {"id": taken} if claim.get("id") == "taken" else {}
    )

    def forge(client, reply):
        if (client, reply.metadata.message_type) == ("north", "query.requests"):
            reply.content["document"]["json"] = json.dumps({"filings": [filing]})
        return reply

    deployed.grid.tamper = forge
    deployed.serve(code=None)
    expected = ["north"] if "client" in claim else []
    assert [request.client for request in deployed.state.requests.values()] == expected
    assert [request.id for request in deployed.state.proposals] == [taken]


def test_a_node_is_known_by_its_key_alone(deployed, tmp_path):
    deployed.cli("client", "key", tmp_path / "stranger")
    deployed.grid.add_site(tmp_path / "stranger").name = "north"
    deployed.nodes["north"].status = "offline"
    assert "left out north: it did not answer: it is not connected" in deployed.train(4).err
    assert deployed.grid.contacted == {"south", "west"}


def test_a_late_reply_or_one_to_an_older_model_is_ignored(deployed, monkeypatch):
    held, pull = [], deployed.grid.pull_messages

    def delay(client, reply):
        if (client, reply.metadata.message_type) != ("west", "train"):
            return reply
        held.append(reply)
        return held[-2] if len(held) > 1 else None

    deployed.grid.tamper = delay
    deployed.train(4)
    monkeypatch.setattr(deployed.grid, "pull_messages", lambda names: [*pull(names), held[0]])
    deployed.cli("train", deployed.directory, "--rounds", 5, "--set=runtime.timeout=0.5")
    assert [list(trained.classes) for trained in deployed.state.rounds[3:]] == [
        ["north", "south"]
    ] * 2


@pytest.mark.parametrize("junk", [0, 1e6, -1])
def test_finite_junk_is_named_and_kept_out_of_the_model(junk, deployed, tmp_path):
    def spoil(client, reply):
        if (client, reply.metadata.message_type) == ("west", "train"):
            flat = reply.content["model"]["flat"]
            flat.data = (np.frombuffer(flat.data, np.float32) * np.float32(junk)).tobytes()
        return reply

    deployed.grid.tamper = spoil
    assert "left out west: its update is no result of training" in deployed.train(4).err
    assert deployed.state.rounds[-1].val_accuracy > 0.8


def test_a_server_killed_at_each_step_loses_no_request_and_applies_none_twice(
    _deployed, tmp_path, monkeypatch
):
    for step in range(100):
        root = shutil.copytree(
            _deployed, tmp_path / str(step), ignore=shutil.ignore_patterns("*.png")
        )
        deployed = Deployment(root, monkeypatch)
        request, survived = deployed.file("north", "--all"), True
        try:
            with pytest.MonkeyPatch.context() as patch:
                kill_at(step, patch)
                deployed.service.attend()
        except Killed:
            survived = False
        deployed.start()
        deployed.service.recover()
        deployed.service.attend()
        assert len(deployed.state.models) == 4
        assert deployed.at_site("north")["requests"][0]["status"] == "applied"
        assert (list(deployed.state.requests), "north" in deployed.state.keys) == ([request], False)
        deployed.cli("verify", deployed.directory)
        if survived:
            break
    assert 10 < step < 99


def test_a_failure_at_the_requester_is_cleaned_reported_and_tried_again(deployed):
    request, records = (
        deployed.file("north", "--patient", "secret-north-p1"),
        deployed.site("north") / "records",
    )
    records.rename(records.with_name("moved"))
    deployed.serve(code=3)
    error = deployed.state.errors[request]
    assert "No such file" in error
    assert "/" not in error

    records.with_name("moved").rename(records)
    assert deployed.at_site("north")["requests"][0]["error"] == error
    assert [receipt["status"] for receipt in deployed.serve()] == ["applied"]


@pytest.mark.parametrize(
    "text",
    [
        "OSError: [Errno 5] I/O error: '/scans/Jane Doe/007.png'",
        "Cannot read /scans/Jane Doe/x.png: it is cut off.",
        "Cannot read C:\\\\scans\\\\Jane Doe\\\\x.png",
        "KeyError: 'Jane Doe'",
        "record 007 of Jane Doe is damaged",
        "Doe_007.dcm is damaged",
    ],
)
def test_an_error_leaves_without_paths_and_ids(text):
    left = cleaned(text, ["007", "Jane Doe", ""])
    assert not any(word in left for word in ("scans", "Doe", "007"))
    assert cleaned("CUDA out of memory; 1007 MB wanted", ["007"]).endswith("1007 MB wanted")


def test_keys_are_private(_deployed):
    for file in (_deployed / "server/f/deploy/ca.key", _deployed / "north/site/key"):
        assert stat.S_IMODE(file.stat().st_mode) == 0o600


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("forget server/f --client north --patient secret-north-p1", "fedunlearn client request"),
        ("forget server/f --client north --all --method sbs-sbc", "--at requester, or on data"),
        ("deploy start server/f --method scrub", "`fedunlearn central`"),
        ("deploy create server/f --address h:1 --dataset digits", "already holds"),
        ("deploy create new --address https://h --dataset digits", "HOST:PORT"),
        ("deploy enrol server/f east north/site/key", "private key"),
        ("deploy enrol server/f east north/site/key.pub", "already, as north"),
        ("deploy enrol server/f North spare/key.pub", "is taken"),
        ("deploy enrol server/f east north/scans.csv", "no ECDSA public key"),
        ("client join new north/scans.csv --dataset digits", "no invitation"),
        ("client join new server/f/invitation.json --dataset digits", 'Unknown class "0"'),
        ("client join north/site server/f/invitation.json --dataset digits", "joined already"),
        ("client join north server/f/invitation.json --dataset digits", "is no site"),
        ("client request north/site --patient secret-south-p1", "has no patient"),
        ("client request north/site --records ids-0.txt", 'no record "7"'),
        ("client request north/site", "exactly one of"),
        ("client start spare", "is no site"),
    ],
)
def test_a_bad_command_changes_nothing(command, cause, deployed, monkeypatch):
    monkeypatch.chdir(deployed.root)
    deployed.cli("client", "key", "spare")
    id_file(deployed.root, ["7"])
    before = snapshot(deployed.root)
    err = deployed.cli(*command.split(), code=2).err
    assert (cause in err, err.count("\n")) == (True, 1), err
    assert snapshot(deployed.root) == before


def test_without_a_server_a_command_says_how_to_start_one(_deployed, cli, tmp_path):
    directory = shutil.copytree(_deployed / "server/f", tmp_path / "f")
    assert "deploy start" in cli("train", directory, "--rounds", 4, code=1).err
    assert "not running" in cli("deploy", "health", directory, code=1).err


def test_an_operators_own_npz_gives_the_sites_no_images(cli, tiny_file, tmp_path):
    done = cli("deploy", "create", tmp_path / "f", "--address=h:1", "--dataset", tiny_file)
    assert "no reference set" in done.err
    assert not len(Federation(tmp_path / "f").split("reference"))


def test_a_revoked_site_breaks_no_quorum_and_returns_with_a_new_key(deployed):
    for name in ("south", "west"):
        deployed.cli("deploy", "revoke", deployed.directory, name)
    deployed.train(4)
    deployed.cli("client", "key", deployed.site("west"), "--new")
    deployed.cli("deploy", "enrol", deployed.directory, "west", deployed.site("west") / "key.pub")
    deployed.grid.add_site(deployed.site("west"))
    deployed.train(5)
    assert [list(r.classes) for r in deployed.state.rounds[3:]] == [["north"], ["north", "west"]]


def test_a_site_that_has_never_answered_keeps_no_class_in_the_model(deployed, tmp_path):
    deployed.cli("client", "key", tmp_path / "typo")
    deployed.cli("deploy", "enrol", deployed.directory, "typo", tmp_path / "typo/key.pub")
    deployed.train(4)
    assert Roster(None, deployed.state, Runtime()).classes_of(["typo"]) == set()
