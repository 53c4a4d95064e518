"""Drives the real CLI, caches what it trains, and scores exports with plain torchvision."""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from multiprocessing import get_context
from pathlib import Path
from typing import Any, Self

import numpy as np
from filelock import FileLock
from safetensors import safe_open

from fedunlearn.benchmark.provenance import provenance
from fedunlearn.data.npz import read_npz
from fedunlearn.data.records import Images, Integers, Records
from fedunlearn.federation.export import export_model
from fedunlearn.files import write_atomically
from fedunlearn.receipt import Receipt
from fedunlearn.runtime.job import Job, Step
from fedunlearn.settings import Runtime
from fedunlearn.store.federation import StoredFederation

RESULTS = Path(__file__).parent / "results"
CLI = Path(sys.executable).with_name("fedunlearn")
Row = dict[str, Any]
Predictor = Callable[[Images], Integers]


def fedunlearn(*arguments: object, **variables: str) -> str:
    """Run a command. A refused candidate, exit code 3, is a result and not an error."""
    command, environment = [str(CLI), *map(str, arguments)], os.environ | variables
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, env=environment)
    if done.returncode not in (0, 3):
        sys.exit(f"fedunlearn {arguments[0]} failed with exit code {done.returncode}")
    return done.stdout


def forget(directory: Path, *arguments: object) -> Row:
    receipt: Row = json.loads(fedunlearn("forget", directory, *arguments, "--json"))
    return receipt


def run_steps(federation: StoredFederation, *steps: Step) -> list[Receipt]:
    """Run the real ServerApp and ClientApp in this process, which spares each case their start."""
    from clients.app import app
    from fedunlearn.flower.local import LocalGrid
    from server.steps import carry_out_simulated

    federation.reload()
    grid = LocalGrid(app, len(federation.state.clients), {})
    return carry_out_simulated(
        Job(runtime=Runtime(), steps=steps), federation, grid, lambda _: None
    )


def exported(directory: Path) -> Predictor:
    """Load the current model as a user would, with none of this project's model code."""
    # Not at the top: loaded here, torch would take a share of the memory that speed.py measures.
    import torch
    from torchvision.models import resnet18

    file = directory / "export.safetensors"
    export_model(StoredFederation(directory), file, force=True)
    with safe_open(file, "pt") as archive:
        mean, std, classes = (json.loads(archive.metadata()[k]) for k in ("mean", "std", "classes"))
        network = resnet18(num_classes=len(classes)).eval()
        network.load_state_dict({name: archive.get_tensor(name) for name in archive.offset_keys()})
    file.unlink()

    @torch.no_grad()
    def predict(images: Images) -> Integers:
        pixels = (torch.tensor(images) / 255 - torch.tensor(mean)) / torch.tensor(std)
        batches = pixels.permute(0, 3, 1, 2).split(256)
        return np.concatenate([network(batch).argmax(dim=1).numpy() for batch in batches])

    return predict


@cache
def machine() -> dict[str, str]:
    """Name the commit, the processor and the precision, with torch loaded in another process."""
    with get_context("spawn").Pool(1) as pool:
        return pool.apply(provenance, [Runtime()])


def points(hits: Iterable[bool]) -> float:
    return round(100 * float(np.mean(list(hits))), 2)


@dataclass(frozen=True)
class Lab:
    """One experiment. Finished rows are kept in its results file, so that it can be resumed."""

    name: str
    data: Path
    work: Path
    only: str

    @classmethod
    def from_arguments(cls, name: str, description: str | None) -> Self:
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument("data", type=Path, help="folder with bloodmnist.npz and dermamnist.npz")
        parser.add_argument("--work", type=Path, default=Path("runs/experiments"))
        parser.add_argument("--only", default="", help="run only rows whose name matches this")
        given = parser.parse_args()
        given.work.mkdir(parents=True, exist_ok=True)
        return cls(name, given.data.resolve(), given.work.resolve(), given.only)

    def test_split(self, dataset: str) -> Records:
        return read_npz(self.data / f"{dataset}.npz").part("test").records

    def trained(self, name: str, dataset: Path, *arguments: object) -> Path:
        return self.prepared(
            name, lambda path: fedunlearn("train", path, "--dataset", dataset, *arguments)
        )

    def prepared(self, name: str, prepare: Callable[[Path], object]) -> Path:
        """Return a federation that cases share. `prepare` must be able to resume."""
        with FileLock(self.work / f"{name}.lock"):
            if not (done := self.work / f"{name}.done").exists():
                prepare(self.work / name)
                done.touch()
        return self.work / name

    @contextmanager
    def scratch(self, federation: Path) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self.work) as folder:
            yield clone(federation, Path(folder))

    def run(self, cases: Mapping[str, Callable[[], Row]]) -> dict[str, Row]:
        """Run the cases that have no row yet."""
        file = RESULTS / f"{self.name}.json"

        def finished() -> dict[str, Row]:
            rows = json.loads(file.read_text()) if file.exists() else {}
            return {name: rows[name] for name in cases if name in rows}

        for name, case in cases.items():
            if name not in finished() and re.search(self.only, name):
                row = case() | machine()
                with FileLock(self.work / f"{self.name}.json.lock"):  # several may run at once
                    write_atomically(
                        file, (json.dumps(finished() | {name: row}, indent=1) + "\n").encode()
                    )
        return finished()


def clone(federation: Path, target: Path) -> Path:
    """Copy a federation. Its models never change, so they are linked."""

    def copy(source: str, destination: str) -> None:
        if not source.endswith(".safetensors"):
            shutil.copy(source, destination)
        elif not Path(destination).exists():
            Path(destination).hardlink_to(source)

    return shutil.copytree(federation, target, copy_function=copy, dirs_exist_ok=True)


def print_table(rows: dict[str, Row], columns: list[str]) -> None:
    def cell(value: object) -> str:
        if isinstance(value, list):
            return " / ".join(map(cell, value))
        return f"{value:.1f}" if isinstance(value, float) else "" if value is None else str(value)

    print(f"\n| Case | {' | '.join(c.replace('_', ' ').capitalize() for c in columns)} |")
    print("|---" * (len(columns) + 1) + "|")
    for name, row in rows.items():
        print(f"| {name} | {' | '.join(cell(row.get(column)) for column in columns)} |")
