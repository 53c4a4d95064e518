"""Chooses the device and the precision for the machine that a process runs on."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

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


@contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
