"""Machines on a private network: each is a network namespace that sees only its own folder."""

import contextlib
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
PATIENCE = 300
SERVER, PORT = "10.77.0.1", 9443


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.2)
    return result


def _holder(*prefix):
    process = subprocess.Popen([*prefix, "sleep", "infinity"])
    wait_until(lambda: psutil.Process(process.pid).name() == "sleep", "a namespace")
    return process


def _entering(holder, *namespaces):
    return ["nsenter", f"--target={holder.pid}", "--user", "--preserve-credentials", *namespaces]


class Machine:
    """Inside, its folder is `home`, and hides the others'. From outside it is `folder`."""

    def __init__(self, hub, home, name, number):
        self.home, self.folder, self.processes = home, home / name, []
        (self.folder / "tmp").mkdir(parents=True)
        self._holder = _holder(*_entering(hub, "--net"), "unshare", "--net", "--mount")
        cable = f"ip link add name v{number} type veth peer name eth0 netns {self._holder.pid}"
        plug = f"ip link set dev v{number} master br0 up"
        subprocess.run([*_entering(hub, "--net"), "sh", "-ec", f"{cable}; {plug}"], check=True)
        self.shell(
            f"ip link set lo up; ip addr add 10.77.0.{number}/24 dev eth0; ip link set eth0 up;"
            f"mount --bind {self.folder} {home}"
        )

    def _inside(self, *command):
        own = ["env", "-C", ROOT, f"MACHINE={self.home}", f"TMPDIR={self.home}/tmp"]
        return [
            str(part) for part in (*_entering(self._holder, "--net", "--mount"), *own, *command)
        ]

    def shell(self, script):
        return subprocess.check_output(self._inside("sh", "-ec", script), text=True)

    def python(self, *arguments):
        return subprocess.check_output(self._inside(sys.executable, *arguments), text=True)

    def start(self, *arguments):
        """Start a fedunlearn command. Its standard error goes to the file `process.log`."""
        log = self.folder / f"command-{len(self.processes)}.log"
        with log.open("w") as err:
            command = self._inside(sys.executable, "-m", "fedunlearn", *arguments)
            process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=err, text=True)
        process.log = log
        self.processes.append(process)
        return process

    def run(self, *arguments, code=0):
        return finish(self.start(*arguments), code)

    def json(self, *arguments, code=0):
        return json.loads(self.run(*arguments, "--json", code=code))

    def pull_the_plug(self):
        """Kill every process of this machine at once, so that none can tidy up."""
        network = Path(f"/proc/{self._holder.pid}/ns/net").readlink()
        for signal in ("suspend", "kill"):
            for process in psutil.process_iter():
                with contextlib.suppress(OSError, psutil.Error):
                    own = Path(f"/proc/{process.pid}/ns/net").readlink() == network
                    if own and process.pid != self._holder.pid:
                        getattr(process, signal)()
        for process in self.processes:
            process.wait()

    def scrap(self):
        self.pull_the_plug()
        self._holder.kill()
        self._holder.wait()


def finish(process, code=0):
    out, _ = process.communicate(timeout=PATIENCE)
    assert process.returncode == code, out + process.log.read_text()
    return out


@contextlib.contextmanager
def network(names):
    """The first machine has the server's address. Nothing outside can be reached from any."""
    home = Path(tempfile.mkdtemp(prefix="", dir="/tmp"))
    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, home)
        hub = _holder("unshare", "--map-root-user", "--net")
        stack.callback(hub.wait)
        stack.callback(hub.kill)
        bridge = "ip link add name br0 type bridge; ip link set dev br0 up"
        subprocess.run([*_entering(hub, "--net"), "sh", "-ec", bridge], check=True)
        machines = {}
        for number, name in enumerate(names, start=1):
            machines[name] = Machine(hub, home, name, number)
            stack.callback(machines[name].scrap)
        yield home, machines
