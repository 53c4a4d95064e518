"""A deployment from end to end: real Flower and nginx, with every party on its own machine.

Each test is one federation's story, since a deployment takes a minute to set up.
"""

import json
import re
import shutil
import time

import numpy as np
import pytest

from fedunlearn.store.federation import StoredFederation
from tests.support.cli import Cli
from tests.support.hospitals import SITES
from tests.support.machines import PORT, SERVER, finish, network, wait_until
from tests.support.world import World

pytestmark = pytest.mark.slow
ASK = """
import http.client, json, ssl, sys
host, port, invitation, *targets = sys.argv[1:]
trust = ssl.create_default_context(cadata=json.load(open(invitation))["certificate"])
for target in targets:
    try:
        connection = http.client.HTTPSConnection(host, int(port), context=trust, timeout=10)
        connection.request("POST", target, b"", {"Content-Type": "application/protobuf"})
        reply = connection.getresponse()
        print("proxy" if b"<center>nginx" in reply.read() else f"flower-{reply.status}")
    except ConnectionRefusedError:
        print("closed")
"""


@pytest.fixture
def world(digits, tmp_path):
    with network(["server", *SITES]) as (home, machines):
        yield World(home, machines, digits, tmp_path)


@pytest.mark.xdist_group("life")
def test_a_federations_life(world):
    each_machine_sees_only_its_own_files(world)
    training_gives_the_model_that_a_simulation_does(world)
    a_site_reaches_the_fleet_api_and_nothing_else(world)
    an_unenrolled_key_and_a_wrong_ca_are_refused(world)
    two_sites_that_file_at_once_are_both_served_in_order(world)
    all_three_kinds_succeed_while_every_other_site_is_off(world)
    a_site_that_has_left_fetches_its_exact_receipts(world)
    a_revoked_key_is_refused_and_the_others_go_on(world)
    no_id_is_anywhere_on_the_servers_machine(world)


@pytest.mark.xdist_group("faults")
def test_a_federation_outlives_its_faults(world):
    a_site_that_sends_nan_is_named_and_the_model_is_unharmed(world)
    a_late_reply_is_ignored(world)
    a_site_killed_in_a_round_is_left_out_and_rejoins(world)
    a_requester_killed_while_unlearning_loses_no_request(world)
    a_server_killed_again_and_again_applies_a_withdrawal_once(world)


def each_machine_sees_only_its_own_files(world):
    for name in SITES:
        seen = world.machines[name].shell(f"find {world.home} -name '*.png' -o -name key")
        assert set(re.findall(r"secret-([a-z]+)|held", seen)) == {name}


def training_gives_the_model_that_a_simulation_does(world):
    finish(world.train(3))
    own = ["--dataset", world.home / "all.csv", "--config", world.home / "server/settings.yaml"]
    Cli()("train", world.scratch / "f", *own, "--rounds", 3)
    deployed, simulated = (
        f.checkpoints.load(f.state.model)
        for f in (world.federation, StoredFederation(world.scratch / "f"))
    )
    assert all(np.allclose(deployed[k], simulated[k], atol=1e-5) for k in simulated)


def a_site_reaches_the_fleet_api_and_nothing_else(world):
    def ask(machine, host, port, *targets):
        file = world.home / ("f/" if machine is world.server else "") / "invitation.json"
        return machine.python("-c", ASK, host, port, file, *targets).split()

    inner = re.search(
        r"127.0.0.1:(\d+)", (world.server.folder / "f/deploy/nginx.conf").read_text()
    )[1]
    private = ["control/list-nodes", "runtime/get-nodes"]
    exist = ask(world.server, "127.0.0.1", inner, *(f"/v1/{path}" for path in private))
    assert "flower-404" not in exist
    assert all(answer.startswith("flower") for answer in exist)

    tricks = [
        "/v1/",
        "/v1/fleet/../",
        "/v1/fleet/%2e%2e/",
        "/v1/fleet/..%2f",
        "/v1/fleet%2f..%2f",
    ]
    tricks += ["/v1/fleet/%252e%252e%252f", "/v1/fleet//../../", "//v1/", "/v1/fleet/..;/"]
    tricks += ["/v1/fleet/..\\", "/v1/fleet/get-run/../../", f"https://{SERVER}/v1/"]
    targets = [trick + path for trick in tricks for path in private]
    targets += [
        f"/v1/{path}{end}/v1/fleet/get-run" for path in private for end in ("?", "/../../..")
    ]
    north = world.machines["north"]
    assert ask(north, SERVER, PORT, *targets, "/", "/docs") == ["proxy"] * (len(targets) + 2)
    assert ask(north, SERVER, PORT, "/v1/fleet/get-run") == ["flower-401"]
    assert ask(north, SERVER, inner, "/v1/control/list-nodes") == ["closed"]


def an_unenrolled_key_and_a_wrong_ca_are_refused(world):
    west = world.machines["west"]
    world.join("west", "unenrolled")
    node = west.start("client", "start", world.home / "unenrolled")
    wait_until(lambda: "refuses this site's key" in node.log.read_text(), "the refusal")
    node.terminate()
    assert not (west.folder / "unenrolled/heard.json").exists()

    data = world.server.folder / "scans.csv"
    Cli()(
        "deploy",
        "create",
        world.scratch / "other",
        "--address",
        f"{SERVER}:{PORT}",
        "--dataset",
        data,
    )
    world.join("west", "misled", world.scratch / "other/invitation.json")
    finish(node := west.start("client", "start", world.home / "misled"), code=1)
    assert "certificate is refused" in node.log.read_text()


def two_sites_that_file_at_once_are_both_served_in_order(world):
    waiting = [world.request(n, "--patient", f"secret-{n}-p1", "--wait") for n in SITES[1:]]
    receipts = {r["request"]: r for r in (json.loads(finish(process)) for process in waiting)}
    first, second = (receipts[request] for request in world.state.requests)
    assert (first["status"], second["status"]) == ("applied", "applied")
    assert second["model_before"] == first["model_after"]


def all_three_kinds_succeed_while_every_other_site_is_off(world):
    world.switch_off("south", "west")
    north = world.machines["north"]
    (north.folder / "ids.csv").write_text("id\nsecret-north-5\nsecret-north-9\n")
    receipts = [
        json.loads(finish(world.request("north", "--records", world.home / "ids.csv", "--wait")))
    ]

    proposal = world.request("north", "--class", "digit 3", "--wait")
    (request,) = wait_until(lambda: world.state.proposals, "the proposal")
    world.server.run("forget", world.f, "--request", request.id)
    receipts += [json.loads(finish(proposal)), north.json("client", "leave", world.site)]

    assert [receipt["kind"] for receipt in receipts] == ["records", "class", "client"]
    assert {receipt["status"] for receipt in receipts} == {"applied"}
    assert all(receipt["traffic"]["contacted"] == ["north"] for receipt in receipts)
    assert "has withdrawn" in finish(world.nodes["north"])


def a_site_that_has_left_fetches_its_exact_receipts(world):
    world.switch_on("south", "west")
    world.server.run("retrain", world.f)
    north = world.machines["north"]
    north.run("client", "start", world.site)
    rows = north.json("client", "status", world.site)["requests"]
    assert [(row["verdict"], row["due"]) for row in rows] == [("exact", None)] * 3
    north.run("verify", world.site)


def a_revoked_key_is_refused_and_the_others_go_on(world):
    north = world.machines["north"]
    shutil.rmtree(north.folder / "site/receipts")  # or the site would not even try
    assert "has withdrawn" in finish(node := north.start("client", "start", world.site))
    assert "refuses this site's key" in node.log.read_text()
    assert "north" not in world.connected()
    finish(world.train(1))
    assert list(world.state.rounds[-1].classes) == ["south", "west"]
    assert world.server.json("status", world.f)["server"]["revoked"] == ["north"]


def no_id_is_anywhere_on_the_servers_machine(world):
    world.server.run("report", world.f)
    world.server.run("verify", world.f)
    files = [path for path in world.server.folder.rglob("*") if path.is_file()]
    assert {"ledger.sqlite", "server.log", "events.jsonl"} <= {path.name for path in files}
    assert not [path for path in files if re.search(rb"secret-[nsw]", path.read_bytes())]
    stored = sorted(path.parent.name for path in files if path.suffix in (".safetensors", ".db"))
    assert stored == ["models", "optimizer"]


def a_site_that_sends_nan_is_named_and_the_model_is_unharmed(world):
    (poison := world.machines["south"].folder / "nan").touch()
    finish(training := world.train(2))
    poison.unlink()
    assert "left out south: its update is not finite" in training.log.read_text()
    assert world.state.rounds[-1].val_accuracy > 0.5


def a_late_reply_is_ignored(world):
    finish(world.hang("west", lambda: world.train(1, "--set=runtime.timeout=90")))
    assert "within 90 s" in world.state.rounds[-1].dropped["west"]
    model = world.state.model
    world.release("west")
    log = world.machines["west"].folder / "site/node.log"
    wait_until(lambda: log.read_text().count("Sending: train") == 3, "the late reply")
    world.server.run("deploy", "serve", world.f)
    assert world.state.model == model


def a_site_killed_in_a_round_is_left_out_and_rejoins(world):
    training = world.hang("west", lambda: world.train(1))
    world.machines["west"].pull_the_plug()
    world.release("west")
    finish(training)
    assert "connection was lost" in world.state.rounds[-1].dropped["west"]
    world.switch_on("west")
    finish(world.train(1))
    assert list(world.state.rounds[-1].classes) == list(SITES)


def a_requester_killed_while_unlearning_loses_no_request(world):
    filing = world.hang("north", lambda: world.request("north", "--patient", "secret-north-p1"))
    request = json.loads(finish(filing))["request"]
    world.machines["north"].pull_the_plug()
    world.release("north")
    world.nodes["north"] = world.machines["north"].start("client", "start", world.site)
    receipt = finish(world.request("north", "--patient", "secret-north-p1", "--wait"))
    assert (json.loads(receipt)["request"], world.times_applied(request)) == (request, 1)


def a_server_killed_again_and_again_applies_a_withdrawal_once(world):
    def restart():
        world.server.pull_the_plug()
        world.start_server()

    training = world.hang("south", lambda: world.train(1))
    restart()
    assert training.returncode != 0
    world.release("south")
    world.switch_off("north", "west")

    leaving = world.hang("south", lambda: world.request("south", "--all", "--wait"))
    restart()
    world.release("south")
    (request,) = world.state.open_requests
    deadline = time.monotonic() + 300
    while not world.state.is_applied(request.id):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    restart()

    assert json.loads(finish(leaving))["request"] == request.id
    assert world.times_applied(request.id) == 1
    wait_until(lambda: "south" not in world.state.keys, "the revocation")
    world.server.run("verify", world.f)
