"""Tells Python's garbage collector when to look. Going through torch's objects is slow."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache


@contextmanager
def importing() -> Iterator[None]:
    """Pause garbage collection, which takes a quarter of the time that torch needs to load."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def free_old_messages() -> None:
    """Collect the messages that Ray leaves in reference cycles."""
    _exempt_modules()
    gc.collect()


@cache
def _exempt_modules() -> None:
    """Exempt from collection the modules that were loaded by the first message."""
    gc.freeze()
