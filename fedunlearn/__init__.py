"""Federated unlearning that people can run, and check. docs/api.md describes these names."""

import importlib
from typing import TYPE_CHECKING, Any

from fedunlearn.errors import BadInput, Failure

if TYPE_CHECKING:
    from fedunlearn.api.auditing import Evidence, audit
    from fedunlearn.api.unlearning import Outcome, unlearn

__all__ = ["BadInput", "Evidence", "Failure", "Outcome", "audit", "unlearn"]
_HOMES = {
    "Evidence": "auditing",
    "audit": "auditing",
    "Outcome": "unlearning",
    "unlearn": "unlearning",
}


def __getattr__(name: str) -> Any:
    """These names need torch, which would cost every command seconds."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.api.{_HOMES[name]}"), name)
