"""Tells Python's garbage collector when to look. Going through torch's objects is slow."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache


@contextmanager
def importing() -> Iterator[None]:
    """Collections would take a quarter of the time that torch takes to load."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def free_old_messages() -> None:
    """Ray leaves them in reference cycles, which Python rarely looks for."""
    _exempt_modules()
    gc.collect()


@cache
def _exempt_modules() -> None:
    """More of them have been loaded by the time of the first message."""
    gc.freeze()
