"""The server's own processes: who can reach them, and what they do after a fault."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from fedunlearn.runtime.channel import JOB, JobQueue
from fedunlearn.store.federation import StoredFederation
from tests.support.commands import PATIENCE, ROOT, is_alive, offline, run, started, wait_for
from tests.support.hospitals import lay_out
from tests.support.machines import wait_until

pytestmark = pytest.mark.slow
as_root = pytest.mark.skipif(os.geteuid() or not offline(), reason="needs root, to be two users")
OWNER, STRANGER, PORT = 0, 4242, 9443
CONTROL, RUNTIME, FLEET = (
    "/v1/control/list-runs",
    "/v1/runtime/get-nodes",
    "/v1/fleet/pull-messages",
)


def answers(process, user):
    """Call every port in the command's own network namespace, where nothing else runs."""
    inside = ["nsenter", "--net", f"--target={process.pid}"]
    listed = subprocess.check_output([*inside, "ss", "-Hlntu"], text=True)
    ports = sorted({int(line.split()[4].rpartition(":")[2]) for line in listed.splitlines()})
    command = [*inside, sys.executable, "-m", "tests.support.stranger", *map(str, [user, *ports])]
    return dict(zip(ports, json.loads(subprocess.check_output(command, cwd=ROOT)), strict=True))


def descendant(process, name):
    for child in psutil.Process(process.pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if child.name() == name:
                return child
    return None


@as_root
def test_another_user_is_refused_at_every_port_of_a_simulation(tiny):
    with started("train", tiny, "--rounds", 1000) as process:
        wait_for("Training 3/", process)
        own, others = answers(process, OWNER), answers(process, STRANGER)
        process.terminate()
        process.wait(PATIENCE)
    (link,) = (port for port, found in own.items() if found.get(CONTROL) == 200)
    assert set(others.pop(link).values()) == {403}
    assert len(others) >= 6
    for found in others.values():
        assert set(found.values()) in ({"UNAUTHENTICATED"}, {401}), others


@pytest.mark.parametrize("part", ["gcs_server", "raylet"])
def test_a_ray_that_dies_while_starting_fails_the_command_in_one_line(tiny, part):
    with started("train", tiny, "--rounds", 3) as process:
        wait_until(lambda: descendant(process, part), part).kill()
        children = psutil.Process(process.pid).children(recursive=True)
        _, err = process.communicate(timeout=60)
    (line,) = (line for line in err.splitlines() if not line.startswith("Starting Flower"))
    assert (process.returncode, line[:4]) == (1, "Ray "), err
    assert not [child for child in children if is_alive(child)]


@as_root
def test_a_deployed_server(cli, digits, tmp_path):
    lay_out(tmp_path, digits)
    directory, site = tmp_path / "server/f", tmp_path / "north/site"
    own = [f"--dataset={tmp_path}/server/scans.csv", f"--config={tmp_path}/server/settings.yaml"]
    cli("deploy", "create", directory, "--address", f"127.0.0.1:{PORT}", *own)
    invitation = directory / "invitation.json"
    cli("client", "join", site, invitation, "--dataset", tmp_path / "north/scans.csv")
    cli("deploy", "enrol", directory, "north", site / "key.pub")
    with started("deploy", "start", directory) as server:
        wait_for("Serving", server)
        another_user_gets_no_more_than_the_network_does(server)
        a_traceback_reaches_the_log(JobQueue(directory))
        with started("client", "start", site, beside=server):
            a_pause_of_70_seconds_does_not_end_it(server, directory)


def another_user_gets_no_more_than_the_network_does(server):
    own, others = answers(server, OWNER), answers(server, STRANGER)
    (link,) = (port for port, found in own.items() if found.get(CONTROL) == 200)
    assert [others[link][path] for path in (CONTROL, RUNTIME, FLEET)] == [403, 403, 401]
    assert others[PORT][FLEET] == 401
    for found in others.values():
        assert found
        assert set(found.values()) <= {401, 403, 404, 501}, others


def a_traceback_reaches_the_log(jobs):
    (folder := jobs.folder / "jobs/1").mkdir()
    (folder / "events.jsonl").touch()
    (folder / "draft").write_text("no job")
    (folder / "draft").rename(folder / JOB)
    wait_until(lambda: "Invalid JSON" in jobs.log.read_text(), "the error")
    assert "Traceback" in jobs.log.read_text()


def a_pause_of_70_seconds_does_not_end_it(server, directory):
    parts = [psutil.Process(server.pid), *wait_for("Connected: north", server)]
    try:
        for part in parts:
            part.suspend()
        time.sleep(70)
    finally:
        for part in parts:
            part.resume()
    run("train", directory, "--rounds", 1)
    assert list(StoredFederation(directory).state.rounds[-1].classes) == ["north"]
    assert all(map(is_alive, parts))
