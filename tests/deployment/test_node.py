"""What a deployed site refuses, over a `DirectGrid`. tests/e2e/test_node.py has the processes."""

import gc
import json
import shutil
import subprocess
import sys
import time
import weakref
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy
from flwr.app import ConfigRecord, Message, RecordDict

from clients import handlers
from clients.app import app
from fedunlearn.deployment import node
from fedunlearn.deployment.invitation import pin_factory
from fedunlearn.deployment.node_state import NodeState, Work, read_node_state
from fedunlearn.deployment.site import open_site
from fedunlearn.errors import BadInput
from fedunlearn.flower import memory, messages
from fedunlearn.flower.messages import ModelIns, SumsIns, TrainIns, UnlearnIns
from fedunlearn.flower.transport import error_of
from fedunlearn.methods import methods
from fedunlearn.models.classifier import Classifier
from fedunlearn.models.hardware import Hardware
from fedunlearn.models.weights_file import serialize_model
from fedunlearn.request import Request
from fedunlearn.settings import Architecture, Runtime, TrainingHistory
from fedunlearn.store.checkpoints import Checkpoints
from fedunlearn.store.federation import START
from fedunlearn.store.lock import locked
from fedunlearn.store.mailbox import Mailbox
from strategies.context import ClientManager
from tests.support.cli import Cli
from tests.support.deployment import Deployment
from tests.support.federations import id_file
from tests.support.hospitals import RECORDS, lay_out
from tests.support.machines import ROOT

FACTORY = "tests.support.networks:faulty"


def send(deployed, kind, *, config=None, parts=None, **fields):
    """Hand north a message as the server would make it, but for `fields`."""
    state, north = deployed.state, deployed.nodes["north"]
    own = {TrainIns: {"server_round": 4, "training": state.settings.training}}.get(kind, {})
    if kind is SumsIns:
        own = {"draw": state.settings.ridge.draw, "recompute_from": None}
    if kind is UnlearnIns:
        history = TrainingHistory(clients=3, rounds=3, training=state.settings.training)
        own = {"classes_elsewhere": [], "history": history, "settings": {}, "method": "neggrad"}
        own["request"] = fields["request"]
        config = messages.pack_reference(deployed.federation.split("reference"))
    ins = ClientManager(None, state, Runtime()).instruction(kind, "north", **own)
    parts = parts or messages.pack_models(
        {"original": deployed.federation.checkpoints.load(state.model)}
    )
    content = messages.pack(ins.model_copy(update=fields), config, **parts)
    return app(Message(content, north.node_id, kind.message_type), north.context)


def spec_with(deployed, **fields):
    return deployed.state.model_spec.model_copy(update=fields)


def unpin(deployed, name="north"):
    """Make a site's invitation one of release 0.1."""
    document = json.loads((file := deployed.site(name) / "invitation.json").read_text())
    del document["architecture"], document["ridge"]
    file.write_text(json.dumps(document))


def class_request(label):
    return Request(id=f"r-{label:010}", kind="class", client="north", records=None, label=label)


def make_rare(deployed, label):
    """Leave north three records of a class."""
    labels = np.load(file := deployed.site("north") / "records/labels.npy")
    labels[np.flatnonzero(labels == label)[3:]] = label - 1
    np.save(file, labels)


@pytest.fixture
def planted(tmp_path, monkeypatch):
    """A factory that the site could import, and has not agreed to."""
    (tmp_path / "planted.py").write_text("from tests.support.networks import small")
    monkeypatch.syspath_prepend(tmp_path)
    yield Architecture(name="planted:small")
    sys.modules.pop("planted", None)


@pytest.fixture(scope="module")
def _ridge(digits, tmp_path_factory):
    lay_out(root := tmp_path_factory.mktemp("ridge"), digits)
    cli, directory, site = Cli(), root / "server/f", root / "north/site"
    own = ["--dataset", root / "server/scans.csv", "--config", root / "server/settings.yaml"]
    own += ["--strategy=ridge", "--set=ridge.input-size=16", "--set=ridge.draw=0.7"]
    cli("deploy", "create", directory, "--address", "fl.example.org:9443", *own)
    data = root / "north/scans.csv"
    cli("client", "join", site, directory / "invitation.json", "--dataset", data)
    cli("deploy", "enrol", directory, "north", site / "key.pub")
    with pytest.MonkeyPatch.context() as patch:
        Deployment(root, patch, ["north"]).cli("train", directory)
    return root


@pytest.fixture
def ridge(_ridge, tmp_path, monkeypatch):
    root = shutil.copytree(_ridge, tmp_path / "r", ignore=shutil.ignore_patterns("*.png"))
    return Deployment(root, monkeypatch, ["north"])


@pytest.mark.parametrize("is_pinned", [True, False])
def test_a_factory_that_the_site_has_not_agreed_to_is_never_imported(is_pinned, deployed, planted):
    if not is_pinned:
        unpin(deployed)
    reply = send(deployed, TrainIns, model_spec=spec_with(deployed, architecture=planted))
    assert "planted:small" in error_of(reply)
    assert "planted" not in sys.modules


@pytest.mark.parametrize(
    "change", [{"architecture": Architecture()}, {"classes": 6}, {"image_size": 9}]
)
def test_a_site_builds_only_the_invitations_model(change, deployed):
    reply = send(deployed, TrainIns, model_spec=spec_with(deployed, **change))
    assert "the invitation" in error_of(reply)


def test_an_invitation_of_the_first_release_allows_torchvision_and_an_agreed_factory(deployed):
    unpin(deployed)
    assert open_site(deployed.site("north"))[1].allows(Architecture(name="resnet50"))
    request = deployed.file("north", "--patient", "secret-north-p1")
    assert "--factory NAME" in deployed.train(4).err
    assert request in deployed.state.requests

    pin_factory(deployed.site("north"), FACTORY)
    deployed.train(5)
    assert "north" in deployed.state.rounds[-1].classes
    for name, cause in [("other:net", "another model"), ("resnet18", "no factory")]:
        with pytest.raises(BadInput, match=cause):
            pin_factory(deployed.site("north"), name)


def test_a_ridge_site_serves_all_that_its_server_asks(ridge):
    ridge.start("ridge")
    request = ridge.file("north", "--patient", "secret-north-p1")
    Mailbox(open_site(ridge.site("north"))[0]).wants_model.touch()
    ridge.run(2)
    assert ridge.state.is_exact(request)
    assert (ridge.site("north") / "model.safetensors").exists()


@pytest.mark.parametrize("draw", [1.0, 0.71, 0.69])
def test_a_site_sends_sums_only_of_the_agreed_draw(draw, ridge):
    assert messages.num_examples(send(ridge, SumsIns).content)
    reply = send(ridge, SumsIns, draw=draw)
    assert error_of(reply) == f"ridge's draw is {draw} in the message, and 0.7 in the invitation"


@pytest.mark.parametrize("change", [{"seed": 1}, {"backbone_size": 8}, {"backbone_size": None}])
def test_a_ridge_site_takes_no_other_seed_or_input_size(change, ridge):
    reply = send(ridge, SumsIns, model_spec=spec_with(ridge, **change))
    assert f"ridge's {next(iter(change))} is" in error_of(reply)


def test_a_site_computes_features_only_with_the_agreed_backbone(ridge):
    features = (file := ridge.site("north") / "records/features.npy").read_bytes()
    agreed = Checkpoints(ridge.directory / START).load(ridge.state.start)
    for factor, is_taken in [(1, True), (2, False)]:
        backbone = safetensors.numpy.save({n: np.asarray(a * factor) for n, a in agreed.items()})
        parts = {messages.BACKBONE: messages.pack_file(backbone)}
        assert send(ridge, SumsIns, parts=parts, recompute_from=0).has_content() == is_taken
    assert file.read_bytes() == features


def test_a_ridge_site_sends_no_update(ridge):
    for kind, fields in [(TrainIns, {}), (UnlearnIns, {"request": class_request(1)})]:
        assert f"has no {kind.message_type} message" in error_of(send(ridge, kind, **fields))


@pytest.mark.parametrize("is_pinned", [True, False])
def test_any_other_site_sends_no_sums(is_pinned, deployed):
    if not is_pinned:
        unpin(deployed)
        pin_factory(deployed.site("north"), FACTORY)
    frozen = spec_with(deployed, backbone_size=16)
    for reply in (send(deployed, SumsIns), send(deployed, TrainIns, model_spec=frozen)):
        assert "for the strategy ridge, and the invitation is not" in error_of(reply)


def test_each_message_finds_the_sites_files_as_they_are_now(deployed, trained_images):
    send(deployed, TrainIns)
    trained_images.clear()
    images = 255 - np.load(file := deployed.site("north") / "records/images.npy")
    np.save(draft := file.with_name("new.npy"), images)
    draft.replace(file)
    send(deployed, TrainIns)
    assert trained_images == {image.tobytes() for image in images}


def test_a_site_keeps_no_signed_model_of_another_architecture(deployed, planted):
    model, classes = Classifier.build(deployed.state.model_spec, Hardware()), deployed.state.classes
    sign = deployed.federation.signer.sign_export
    for architecture, is_kept in [(planted, False), (Architecture(name=FACTORY), True)]:
        spec = spec_with(deployed, architecture=architecture)
        file = messages.pack_file(serialize_model(model, spec, classes, sign=sign))
        assert send(deployed, ModelIns, parts={"file": file}).has_content() == is_kept
        assert (deployed.site("north") / "model.safetensors").exists() == is_kept


@pytest.mark.parametrize("method", ["planted:small", "retrain"])
def test_a_site_runs_only_a_method_that_it_has_installed(method, deployed):
    assert (method in methods()) == (method == "retrain")
    reply = send(deployed, UnlearnIns, request=class_request(1), method=method)
    assert f"has installed no method '{method}'" in error_of(reply)


@pytest.mark.parametrize(
    "fields",
    [
        {"retired": [0, 1, 2, 3]},
        {"retired": [0, 1, 2], "trial": class_request(3)},
        {"excluded": [class_request(label) for label in range(4)]},
    ],
)
def test_no_message_narrows_training_to_under_ten_records(fields, deployed, trained_images):
    make_rare(deployed, 4)
    content = send(deployed, TrainIns, **fields).content
    assert (messages.num_examples(content), list(content.array_records)) == (0, [])
    assert not trained_images


def test_under_ten_records_are_unlearned_only_at_the_sites_own_request(deployed):
    make_rare(deployed, 4)
    chosen = class_request(4)
    disguised = chosen.model_copy(update={"kind": "records", "label": None})
    for fields in ({"request": chosen}, {"request": disguised, "excluded": [chosen]}):
        assert "fewer than 10 records" in error_of(send(deployed, UnlearnIns, **fields))

    filed = deployed.file("north", "--patient", "secret-north-p1")
    own = Request(id=filed, kind="patient", client="north", records=None)
    assert send(deployed, UnlearnIns, request=own).has_content()
    alone = send(deployed, UnlearnIns, request=own, retired=list(range(5)))
    assert "fewer than 10 records" in error_of(alone)


def test_a_site_left_with_under_ten_records_holds_up_nothing(deployed, trained_images):
    ids = id_file(deployed.root, [f"secret-north-{row}" for row in range(9, RECORDS)])
    first = deployed.file("north", "--records", ids)
    deployed.train(4)
    second = deployed.file("north", "--patient", "secret-north-p1")
    deployed.serve(code=3)
    deployed.cli("retrain", deployed.directory)
    assert [deployed.state.is_exact(request) for request in (first, second)] == [True, True]
    assert not any(trained.dropped for trained in deployed.state.rounds)
    left = open_site(deployed.site("north"))[0].retained(retired=[])
    assert len(left) == 7
    assert not trained_images & {image.tobytes() for image in left.images}


def test_a_site_keeps_no_model_between_messages(deployed, monkeypatch):
    built, build = [], handlers._model

    def spy(*arguments):
        built.append(weakref.ref((model := build(*arguments)).network))
        return model

    monkeypatch.setattr(handlers, "_model", spy)
    deployed.file("north", "--all")
    deployed.train(4)
    gc.collect()
    assert len(built) >= 3
    assert not any(network() for network in built)


def test_a_message_from_before_torch_was_loaded_is_freed_too():
    with memory.importing():
        record = messages.pack_file(b"a model")
        (cycle := [record]).append(cycle)
    held = weakref.ref(record)
    del record, cycle
    memory.release_memory()
    assert held() is None


def test_a_server_of_the_first_release_is_told_to_upgrade(deployed):
    north, content = deployed.nodes["north"], RecordDict({"document": ConfigRecord({"json": "{}"})})
    for kind in ("query.requests", "train"):
        reply = app(Message(content, north.node_id, kind), north.context)
        assert error_of(reply).endswith("so the operator must upgrade fedunlearn")


def test_the_server_shows_that_a_site_must_upgrade(deployed, monkeypatch):
    monkeypatch.setattr(messages, "PROTOCOL", messages.PROTOCOL + 1)
    said = deployed.cli("deploy", "serve", deployed.directory).err
    assert "north failed (the server speaks protocol" in said
    assert "so the site must upgrade fedunlearn" in said


def test_a_site_of_the_first_release_needs_no_new_package_to_say_so():
    """It imports this release's ClientApp from the bundle."""
    code = "import sys, clients.app; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert not {"bs4", "huggingface_hub", "imagecodecs", "tifffile", "torch"} & set(loaded)


@pytest.mark.parametrize(
    ("fields", "code", "words"),
    [
        ({}, 0, "is connected"),
        ({"connection": "starting"}, 1, "is starting"),
        ({"connection": "lost", "trouble": "Cannot reach it."}, 1, "Cannot reach it."),
        ({"beat": -60}, 1, "is blocked"),
        ({"work": 60}, 0, "at work on a train message"),
        ({"work": -1}, 1, "is blocked"),
    ],
)
def test_health_tells_a_working_node_from_a_blocked_one(fields, code, words, cli, tmp_path):
    now = time.monotonic()
    given = {"connection": "connected"} | fields | {"beat": now + fields.get("beat", 0)}
    if "work" in fields:
        given["work"] = Work(message_type="train", deadline=now + fields["work"])
    NodeState(**given).write(tmp_path)
    with locked(tmp_path):
        result = cli("client", "health", tmp_path, code=code)
    assert words in result.out + result.err
    assert "not running" in cli("client", "health", tmp_path, code=1).err


@pytest.mark.parametrize("fault", ["is overdue", "is silent"])
def test_a_blocked_worker_is_ended_and_another_started(fault, deployed, monkeypatch):
    directory, workers, notices = deployed.site("north"), [], []
    work = Work(message_type="train", deadline=0) if fault == "is overdue" else None

    @contextmanager
    def blocked_worker(*_, **__):
        workers.append(read_node_state(directory).node_id)
        if len(workers) == 2:
            raise KeyboardInterrupt
        NodeState(connection="connected", node_id=7, work=work).write(directory)
        polls = iter([None] * 50)
        yield SimpleNamespace(poll=lambda: next(polls, 1))

    monkeypatch.setattr(node, "isolated", blocked_worker)
    pauses = {"LOOK_SECONDS": 0.01, "RESTART_SECONDS": 0, "SILENT_SECONDS": 60 if work else 0.1}
    for name, seconds in pauses.items():
        monkeypatch.setattr(node, name, seconds)
    with pytest.raises(KeyboardInterrupt):
        node.run_node(directory, Runtime(), notices.append)
    assert workers == [0, 7]
    assert "worker is blocked" in notices[-1].text
