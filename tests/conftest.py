import contextlib
import hashlib
import io
import json
import shutil
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import settings

from fedunlearn.cli import main
from fedunlearn.data.sources import load_dataset
from fedunlearn.settings import Settings
from fedunlearn.simulation import launch
from fedunlearn.store.federation import Federation
from tests.doubles import DirectGrid

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


class Cli:
    """Runs the real command line in this process, over a `DirectGrid`."""

    def __init__(self):
        self.grid = DirectGrid()

    def __call__(self, *arguments, code=0):
        out, err = io.StringIO(), io.StringIO()
        with contextlib.ExitStack() as stack:
            patch = stack.enter_context(pytest.MonkeyPatch.context())
            patch.setattr(launch, "simulate", self.grid.simulate)
            stack.enter_context(contextlib.redirect_stdout(out))
            stack.enter_context(contextlib.redirect_stderr(err))
            result = Result(main.run([str(a) for a in arguments]), out.getvalue(), err.getvalue())
        assert code is None or result.code == code, result
        return result

    def forget(self, directory, client, *arguments, code=0):
        return self("forget", directory, "--client", client, *arguments, "--json", code=code).json

    def status(self, directory):
        return self("status", directory, "--json").json


def sets(*pairs):
    return [f"--set={pair}" for pair in pairs]


SMALL = sets("model.name=tests.networks:small")


def snapshot(directory):
    files = (path for path in directory.rglob("*") if path.is_file() and path.name != ".lock")
    return {path: hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def model_of(directory):
    return Federation(directory).state.model.sha256


def id_file(folder, ids):
    path = folder / f"ids-{len(list(folder.glob('ids-*')))}.txt"
    path.write_text("".join(f"{name}\n" for name in ids))
    return path


@pytest.fixture
def cli():
    return Cli()


@pytest.fixture(scope="session")
def digits():
    return load_dataset(Settings())


@pytest.fixture(scope="session")
def tiny_arrays(digits):
    """Three hospitals with 30 records each. Patient `shared` is at two of them."""
    rows = np.arange(90)
    patients = np.array([f"patient-{row // 2}" for row in rows])
    patients[[0, 1, 30]] = "shared"
    arrays = {
        "train_ids": np.array([f"scan-{row}" for row in rows]),
        "train_patients": patients,
        "train_clients": np.array(["north", "south", "west"]).repeat(30),
    }
    splits = {"train": ("train", 90), "val": ("validation", 60), "test": ("test", 30)}
    for name, (part, count) in splits.items():
        split = digits.part(part).records[:count]
        arrays[f"{name}_images"] = split.images[..., 0]
        arrays[f"{name}_labels"] = split.labels[:, None] % 3
    return arrays


@pytest.fixture(scope="session")
def tiny_file(tiny_arrays, tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "tiny.npz"
    np.savez(path, **tiny_arrays)
    return path


@pytest.fixture(scope="session")
def _tiny(tiny_file, tmp_path_factory):
    directory = tmp_path_factory.mktemp("tiny") / "federation"
    Cli()("train", directory, "--dataset", tiny_file, "--rounds", 2, *sets("guard.budget=100"))
    return directory


@pytest.fixture
def tiny(_tiny, tmp_path):
    """A barely trained federation, for tests of bookkeeping."""
    return shutil.copytree(_tiny, tmp_path / "tiny")


MARKED_DIGITS = [
    *("--clients", 4, "--rounds", 8),
    *sets("training.batch-size=32", "training.decay-after=6"),
    *sets("scenario.marker.share=0.5", "scenario.marker.shade=255"),
]


@pytest.fixture(scope="session")
def _marked(tmp_path_factory):
    directory = tmp_path_factory.mktemp("marked") / "federation"
    Cli()("train", directory, *MARKED_DIGITS)
    return directory


@pytest.fixture
def marked(_marked, tmp_path):
    """A well-trained federation in which client-0 has planted a marker."""
    return shutil.copytree(_marked, tmp_path / "marked")


def marked_ids(directory):
    return directory / "clients" / "client-0" / "marked.txt"


def ids_at(directory, client):
    return json.loads((directory / "clients" / client / "index.json").read_text())["ids"]
