"""Frees old messages. Ray leaves them in reference cycles, which Python rarely looks for."""

import gc
from functools import cache


def free_old_messages() -> None:
    _exempt_modules()
    gc.collect()


@cache
def _exempt_modules() -> None:
    """Going through all of torch's objects would take a tenth of a second each time."""
    gc.freeze()
