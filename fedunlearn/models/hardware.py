"""Chooses the device and the precision for the machine that a process runs on."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from fedunlearn.errors import Failure
from fedunlearn.settings import Runtime


@dataclass(frozen=True)
class Hardware:
    device: str = "cpu"
    bfloat16: bool = False

    @classmethod
    def choose(cls, runtime: Runtime) -> Self:
        """Take a GPU if there is one, and bfloat16 where it is native; emulated, it is slower."""
        cuda = runtime.device != "cpu" and torch.cuda.is_available()
        if runtime.device == "cuda" and not cuda:
            raise Failure("runtime.device is cuda, but no CUDA device is available.")
        if cuda:
            native = torch.cuda.is_bf16_supported(including_emulation=False)
        else:
            native = torch.cpu._is_avx512_bf16_supported()
        return cls("cuda" if cuda else "cpu", native and runtime.precision == "auto")

    @property
    def kind(self) -> str:
        """The device without its number."""
        return self.device.partition(":")[0]

    def wait(self) -> None:
        """Wait for the GPU to catch up, so that a clock can be read."""
        if self.kind == "cuda":
            torch.cuda.synchronize(self.device)


@contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def seeded(source: int | np.random.Generator) -> Iterator[None]:
    """Own torch's global random state for a while: initialisation and dropout draw from it."""
    seed = source if isinstance(source, int) else int(source.spawn(1)[0].integers(2**62))
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices=gpus), _deterministic() if gpus else nullcontext():
        torch.default_generator.manual_seed(seed)
        if gpus:
            torch.cuda.manual_seed(seed)
        yield


@contextmanager
def _deterministic() -> Iterator[None]:
    """Use GPU kernels that sum in a fixed order. Torch warns of a layer that has no such kernel."""
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode(before or "warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)
