"""Shares this machine's cores and GPUs among simulated clients."""

import ctypes
import math
from dataclasses import dataclass
from functools import cache

from fedunlearn.errors import BadInput
from fedunlearn.settings import Runtime

MOST_CLIENTS_A_GPU = 8


@dataclass(frozen=True)
class Machine:
    cores: int
    gpus: int


@cache
def this_machine() -> Machine:
    import joblib

    try:
        ctypes.CDLL("libcuda.so.1")  # without a driver, spare the seconds that torch takes to load
    except OSError:
        return Machine(joblib.cpu_count(), gpus=0)
    import torch

    return Machine(joblib.cpu_count(), torch.cuda.device_count())


def check_fit(runtime: Runtime) -> None:
    """Refuse, before any work, resources that Ray could never give."""
    machine = this_machine()
    if runtime.cpus_per_client > machine.cores:
        raise BadInput(
            f"runtime.cpus-per-client is {runtime.cpus_per_client}, "
            f"but this machine has {machine.cores} cores."
        )
    if not machine.gpus and (runtime.device == "cuda" or runtime.gpus_per_client):
        raise BadInput("The runtime settings ask for a GPU, but no CUDA device is available.")


def federation_config(runtime: Runtime, machine: Machine, *, clients: int, busy: int) -> str:
    """Return Flower's `--federation-config`, for a run in which `busy` clients work at once."""
    gpus = 0 if runtime.device == "cpu" else machine.gpus
    actors = max(1, min(busy, machine.cores // runtime.cpus_per_client))
    share = 0.0
    if gpus:
        sharing = min(MOST_CLIENTS_A_GPU, math.ceil(actors / gpus))
        share = runtime.gpus_per_client or math.floor(1000 / sharing) / 1000
    return (
        f"num-supernodes={clients} init-args-num-cpus={actors * runtime.cpus_per_client} "
        f"client-resources-num-cpus={runtime.cpus_per_client} client-resources-num-gpus={share}"
    )
