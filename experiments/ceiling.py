"""How near a client's training comes to the rate at which one core multiplies large matrices."""

import time
from collections.abc import Callable

import numpy as np
import torch
from torch.profiler import profile
from torch.utils.flop_counter import FlopCounterMode

from fedunlearn.benchmark.provenance import provenance
from fedunlearn.data.records import Records
from fedunlearn.models.classifier import Classifier
from fedunlearn.models.hardware import Hardware, threads
from fedunlearn.models.training import train_locally
from fedunlearn.settings import Architecture, ModelSpec, Runtime, Training

RECORDS, SIDE = 1196, 1024
PRODUCTS = ("aten::bmm", "aten::mm", "aten::addmm", "aten::mkldnn_conv", "aten::convolution_back")


def seconds(work: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times)


def main() -> None:
    hardware, rng = Hardware.choose(Runtime(device="cpu")), np.random.default_rng(0)
    model_spec = ModelSpec(architecture=Architecture(), classes=8, image_size=28, seed=0)
    model = Classifier.build(model_spec, hardware)
    images = rng.integers(256, size=(RECORDS, 28, 28, 3), dtype=np.uint8)
    records = Records.unrelated(images, rng.integers(8, size=RECORDS))
    matrix = torch.randn(SIDE, SIDE, dtype=torch.bfloat16 if hardware.bfloat16 else torch.float32)

    def train() -> None:
        train_locally(model, records, Training(), server_round=1, rng=rng)

    with threads(1):
        ceiling, taken = 2 * SIDE**3 / seconds(lambda: matrix @ matrix, 20), seconds(train, 3)
        with FlopCounterMode(display=False) as counter:
            train()
        with profile() as profiler:
            train()
    spent = {event.key: event.self_cpu_time_total for event in profiler.key_averages()}
    products = sum(micro for key, micro in spent.items() if key.startswith(PRODUCTS))
    work = counter.get_total_flops()
    print(f"One core multiplies matrices at {ceiling / 1e9:.0f} GFLOP/s.")
    print(f"Training takes {work / RECORDS / 1e6:.0f} MFLOP an image, so the ceiling is", end=" ")
    print(f"{ceiling / work * RECORDS:.0f} images a second and core.")
    print(f"It reaches {RECORDS / taken:.0f}, which is {work / taken / ceiling:.0%}.")
    print(f"Products and convolutions take {products / sum(spent.values()):.0%} of its time.")
    print(provenance(Runtime(device="cpu"))["hardware"])


if __name__ == "__main__":
    main()
