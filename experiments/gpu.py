"""Checks training, each method, `ridge` and `predict` on a GPU against the CPU, and times them.

It needs neither Flower nor Ray. The CPU computes in float32, and the GPU in each precision that it
has. The exit code is 1 if any figure is outside its tolerance.
"""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self, TypeVar

import numpy as np
import torch

from experiments.lab import RESULTS, Row, points, print_table
from fedunlearn.api.prediction import Predictions, Predictor, predict
from fedunlearn.benchmark.provenance import commit, processor
from fedunlearn.data.npz import read_npz
from fedunlearn.data.records import Records
from fedunlearn.data.scenario import plant
from fedunlearn.errors import Failure
from fedunlearn.findings import decide
from fedunlearn.methods import BUILT_IN, CENTRAL_DEFAULT, DEFAULT, Method
from fedunlearn.methods.task import Task
from fedunlearn.models.classifier import Classifier, FrozenClassifier
from fedunlearn.models.hardware import Hardware
from fedunlearn.models.networks import build_network
from fedunlearn.models.ridge import Sums, solve
from fedunlearn.models.small_maps import unfolded_weights
from fedunlearn.models.training import train_locally
from fedunlearn.models.weights import WeightedMean, Weights, flatten, parameter_vector
from fedunlearn.models.weights_file import ModelCard, checked_start
from fedunlearn.randomness import stream
from fedunlearn.settings import (
    Architecture,
    Marker,
    ModelSpec,
    Ridge,
    Runtime,
    Training,
    TrainingHistory,
)

SEED, CLIENTS, RECORDS, ROUNDS = 0, 4, 4096, 12
TRAINING = Training(decay_after=8)
MARKER = Marker(share=0.4)
REMOVED_CLASS, ORDINARY_RECORDS = 3, 200
REPEATS = 3
CPU = Hardware()

# Tolerances. Rounding errors grow with every step, so only a single step is compared weight by
# weight. Longer work is compared by its results.
UPDATE_ERROR = {"float32": 0.1, "bfloat16": 0.3}
"""The distance between two updates, as a share of the length of the CPU's."""
LOGIT_ERROR = {"float32": 0.002, "bfloat16": 0.02}
CHANGED_PREDICTIONS = {"float32": 0.2, "bfloat16": 1.0}
ACCURACY_POINTS, FORGET_POINTS = 3.0, 5.0
"""A method also gets twice the gap between two seeds on the CPU: a GPU draws other numbers."""
LENGTH_FACTOR = 2.0
"""How much further, or less far, a method may move the parameters than it does on the CPU."""

T = TypeVar("T")
Rows = Iterator[tuple[str, Row]]


@dataclass(frozen=True)
class Simulation:
    """Equal clients, of which the first has a marker on some of its records."""

    model_spec: ModelSpec
    clients: list[Records]
    marked: np.ndarray
    reference: Records
    validation: Records

    @classmethod
    def read(cls, file: Path) -> Self:
        dataset, rng = read_npz(file), stream(SEED, "partition")
        train = dataset.part("train").records.sample(RECORDS, rng)
        clients = [train[client::CLIENTS] for client in range(CLIENTS)]
        clients[0], rows = plant(MARKER, clients[0], dataset.classes, rng)
        model_spec = ModelSpec(
            architecture=Architecture(),
            classes=len(dataset.classes),
            image_size=dataset.image_size,
            seed=SEED,
        )
        held_out = dataset.part("validation").records
        marked = np.isin(np.arange(len(clients[0])), rows)
        return cls(model_spec, clients, marked, held_out[::2], held_out[1::2])

    def model(self, hardware: Hardware, weights: Weights | None = None) -> Classifier:
        model = Classifier.build(self.model_spec, hardware)
        return model.load(weights) if weights else model

    def round(
        self, model: Classifier, weights: Weights, number: int, training: Training = TRAINING
    ) -> Weights:
        mean = WeightedMean()
        for client, records in enumerate(self.clients):
            rng = stream(SEED, "training", client, number)
            train_locally(model.load(weights), records, training, server_round=number, rng=rng)
            mean.add(model.weights(), len(records))
        return mean.result()

    def train(self, hardware: Hardware, rounds: int) -> tuple[Weights, float]:
        """Return the weights, and the median seconds of a round. The first round warms up."""
        model, seconds = self.model(hardware), []
        weights = model.weights()
        for number in range(1, rounds + 1):
            weights, took = timed(hardware, partial(self.round, model, weights, number))
            seconds.append(took)
        return weights, statistics.median(seconds[1:])

    def task(self, request: str, model: Classifier, seed: int) -> Task:
        own, gone = self.clients[0], [REMOVED_CLASS] if request == "class" else []
        forget = {
            "marker": self.marked,
            "class": own.having(gone),
            "records": ~self.marked & (np.cumsum(~self.marked) <= ORDINARY_RECORDS),
        }[request]
        history = TrainingHistory(clients=CLIENTS, rounds=ROUNDS, training=TRAINING)
        return Task(model, own[forget], own[~forget], self.reference, gone, seed, history)


def timed(hardware: Hardware, work: Callable[[], T]) -> tuple[T, float]:
    hardware.wait()
    started = time.perf_counter()
    result = work()
    hardware.wait()
    return result, time.perf_counter() - started


def precision(hardware: Hardware) -> str:
    return "bfloat16" if hardware.bfloat16 else "float32"


def accuracy(model: Classifier, records: Records) -> float:
    return points(model.predict(records) == records.labels)


def relative_error(found: np.ndarray, wanted: np.ndarray) -> float:
    return float(np.linalg.norm(found - wanted) / np.linalg.norm(wanted))


def judged(cpu: Row, gpu: Row, **gaps: tuple[float, float]) -> Row:
    """Make a row. Each gap comes with its tolerance, and one that is not a number fails."""
    return {
        "cpu": cpu,
        "gpu": gpu,
        "gaps": {name: [round(float(x), 5) for x in pair] for name, pair in gaps.items()},
        "failed": [name for name, (gap, tolerance) in gaps.items() if not gap <= tolerance],
    }


def check_training(
    simulation: Simulation, gpus: list[Hardware], cpu: tuple[Weights, float]
) -> Rows:
    def figures(weights: Weights, seconds: float) -> Row:
        # The CPU scores both, so that only the training differs.
        hits = accuracy(simulation.model(CPU, weights), simulation.validation)
        return {"accuracy": hits, "seconds": round(seconds, 4)}

    wanted = figures(*cpu)
    for gpu in gpus:
        found = figures(*simulation.train(gpu, ROUNDS))
        gap = abs(found["accuracy"] - wanted["accuracy"])
        yield f"training, {precision(gpu)}", judged(wanted, found, accuracy=(gap, ACCURACY_POINTS))


def check_step(simulation: Simulation, gpus: list[Hardware], weights: Weights) -> Rows:
    """A round in which each client takes one step."""
    training = TRAINING.model_copy(update={"batch_size": 64})
    small = replace(simulation, clients=[records[:64] for records in simulation.clients])

    def update(hardware: Hardware) -> tuple[np.ndarray, np.ndarray]:
        after = small.round(small.model(hardware), weights, ROUNDS + 1, training)
        running = [after[name] - weights[name] for name in weights if ".running_" in name]
        return parameter_vector(after) - parameter_vector(weights), np.concatenate(running)

    wanted = update(CPU)
    for gpu in gpus:
        parameters, running = map(relative_error, update(gpu), wanted)
        most = UPDATE_ERROR[precision(gpu)]
        row = judged({}, {}, parameters=(parameters, most), statistics=(running, most))
        yield f"one step, {precision(gpu)}", row


def check_repeatability(simulation: Simulation, gpus: list[Hardware]) -> Rows:
    """Exact retraining is tested by comparing weights, so one seed must give the same bits."""
    for gpu in gpus:
        first, second = (flatten(simulation.train(gpu, 2)[0]) for _ in range(2))
        row = judged({}, {}, differing_bytes=(int(np.sum(first != second)), 0))
        yield f"same seed twice, {precision(gpu)}", row


def check_prediction(simulation: Simulation, gpus: list[Hardware], weights: Weights) -> Rows:
    records = sum(simulation.clients, simulation.validation)

    def run(hardware: Hardware) -> tuple[np.ndarray, Row]:
        model = simulation.model(hardware, weights)
        logits = model.logits(records).cpu().numpy()
        runs = [timed(hardware, partial(model.predict, records))[1] for _ in range(REPEATS)]
        return logits, {"images": len(records), "seconds": round(statistics.median(runs), 4)}

    wanted, cpu = run(CPU)
    for gpu in gpus:
        (found, figures), name = run(gpu), precision(gpu)
        changed = points(found.argmax(axis=1) != wanted.argmax(axis=1))
        row = judged(
            cpu,
            figures,
            logits=(relative_error(found, wanted), LOGIT_ERROR[name]),
            changed_predictions=(changed, CHANGED_PREDICTIONS[name]),
        )
        yield f"prediction, {name}", row


def check_ridge(simulation: Simulation, gpus: list[Hardware]) -> Rows:
    """Features may differ by one step of their fixed point, which a site's cache allows for."""
    model_spec = simulation.model_spec.model_copy(update={"backbone_size": Ridge().input_size})
    backbone = checked_start(model_spec, None) or {}

    def solved(hardware: Hardware) -> tuple[np.ndarray, Row]:
        model = FrozenClassifier.of(model_spec, hardware, backbone)

        def with_features(records: Records) -> Records:
            cuts = range(model.batch_size, len(records), model.batch_size)
            features = np.concatenate([model.features(x) for x in np.split(records.images, cuts)])
            return replace(records.with_images(records.images), feature_store=features)

        validation = with_features(simulation.validation)
        own, seconds = timed(hardware, partial(with_features, simulation.clients[1]))
        head = solve(Sums.of(own, model_spec.classes), validation, [], Ridge().balance)
        hits = accuracy(model.load(head.weights), validation)
        return own.features.astype(int), {"accuracy": hits, "seconds": round(seconds, 4)}

    (wanted, cpu), (found, gpu) = solved(CPU), solved(gpus[0])
    gap = abs(gpu["accuracy"] - cpu["accuracy"])
    steps = np.abs(found - wanted).max()
    yield "ridge", judged(cpu, gpu, features=(steps, 1), accuracy=(gap, ACCURACY_POINTS))


def check_predict(simulation: Simulation, gpu: Hardware, weights: Weights, file: Path) -> Rows:
    """The work of `fedunlearn predict`, on the file's test split."""
    spec = simulation.model_spec
    classes = list(map(str, range(spec.classes)))
    card = ModelCard(architecture=spec.architecture, classes=classes, image_size=spec.image_size)

    def run(hardware: Hardware) -> tuple[np.ndarray, Row]:
        network = build_network(spec)
        network.load_state_dict(unfolded_weights(simulation.model(CPU, weights).network))
        given = {"runtime.device": hardware.kind}
        pieces = predict(Predictor(network, card).eval(), file, "test", given, lambda _: None)
        found, seconds = timed(hardware, lambda: Predictions.joining(list(pieces)))
        return found.probabilities, {"seconds": round(seconds, 4)}

    (wanted, cpu), (found, figures) = run(CPU), run(gpu)
    error = relative_error(found, wanted), LOGIT_ERROR["float32"]
    yield "the command predict", judged(cpu, figures, probabilities=error)


def check_method(
    simulation: Simulation, gpus: list[Hardware], weights: Weights, method: Method, request: str
) -> Rows:
    def solve(model: Classifier, seed: int) -> Row:
        task = simulation.task(request, model, seed)
        model.hardware.wait()
        candidate, seconds = task.solved_by(method, method.settings({}))
        change = parameter_vector(candidate.weights()) - parameter_vector(weights)
        row: Row = {
            "accuracy": accuracy(candidate, simulation.validation),
            "forget_accuracy": accuracy(candidate, task.forget),
            "length": float(f"{np.linalg.norm(change):.4g}"),
            "seconds": round(seconds, 4),
        }
        if seed == SEED:
            row["verdict"] = decide(task.assessed(candidate).conclusions).verdict
        return row

    def both_seeds(hardware: Hardware) -> tuple[Row, Row]:
        """The other seed comes first, and warms up."""
        model = simulation.model(hardware, weights)
        return solve(model, SEED + 1), solve(model, SEED)

    other, wanted = both_seeds(CPU)
    for gpu in gpus:
        name = f"{method.name}, {request}, {precision(gpu)}"
        try:
            _, found = both_seeds(gpu)
        except (Failure, RuntimeError, TypeError) as error:  # as torch reports a wrong device
            yield name, judged(wanted, {"error": repr(error)}, errors=(1, 0))
            continue
        gaps = {
            key: (abs(found[key] - wanted[key]), least + 2 * abs(other[key] - wanted[key]))
            for key, least in {
                "accuracy": ACCURACY_POINTS,
                "forget_accuracy": FORGET_POINTS,
            }.items()
        }
        shorter, longer = np.sort([found["length"], wanted["length"]]) + 1e-9
        gaps["length"] = longer / shorter, LENGTH_FACTOR
        gaps["verdict"] = found["verdict"] != wanted["verdict"], 0
        yield name, judged(wanted, found, **gaps)


def checks(simulation: Simulation, gpus: list[Hardware], file: Path) -> Rows:
    """Every check after the first starts from the model that the CPU trained."""
    weights, seconds = simulation.train(CPU, ROUNDS)
    yield from check_training(simulation, gpus, (weights, seconds))
    yield from check_step(simulation, gpus, weights)
    yield from check_repeatability(simulation, gpus)
    yield from check_prediction(simulation, gpus, weights)
    yield from check_predict(simulation, gpus[0], weights, file)
    yield from check_ridge(simulation, gpus)
    for method in (method for method in BUILT_IN if method.works_on_records):
        # The defaults treat each kind of request in a way of its own.
        more = ["class", "records"] if method.name in (DEFAULT, CENTRAL_DEFAULT) else []
        for request in ("marker", *more):
            yield from check_method(simulation, gpus, weights, method, request)


def summary(row: Row) -> Row:
    cpu, gpu = row["cpu"], row["gpu"]
    pairs = {key: [cpu[key], gpu[key]] for key in cpu.keys() & gpu.keys()}
    return pairs | {
        "milliseconds": [round(1000 * seconds) for seconds in pairs.get("seconds", [])],
        "failed": row["failed"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="folder with bloodmnist.npz")
    parser.add_argument("--out", type=Path, default=RESULTS / "gpu.json")
    given = parser.parse_args()
    try:
        runtimes = Runtime(device="cuda", precision="float32"), Runtime(device="cuda")
        gpus = list(dict.fromkeys(map(Hardware.choose, runtimes)))
        simulation = Simulation.read(given.data / "bloodmnist.npz")
    except Failure as error:
        sys.exit(str(error))
    source = {
        "hardware": f"{torch.cuda.get_device_name()}; {processor()}; torch {torch.__version__}",
        "commit": commit(),
    }
    rows: dict[str, Row] = {}
    for name, row in checks(simulation, gpus, given.data / "bloodmnist.npz"):
        rows[name] = row | source
        given.out.write_text(json.dumps(rows, indent=1) + "\n")
    print(f"CPU in float32 / GPU, on {source['hardware']}. Training is timed by the round.")
    columns = ["milliseconds", "accuracy", "forget_accuracy", "verdict", "failed"]
    print_table({name: summary(row) for name, row in rows.items()}, columns)
    if failed := sum(bool(row["failed"]) for row in rows.values()):
        sys.exit(f"{failed} of {len(rows)} checks failed; their figures are in {given.out}.")


if __name__ == "__main__":
    main()
