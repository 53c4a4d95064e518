"""Federated unlearning that people can run, and check. docs/api.md describes these names."""

import importlib
from typing import TYPE_CHECKING, Any

from fedunlearn.errors import BadInput, Failure

if TYPE_CHECKING:
    from fedunlearn.api.modules import Evidence, audit, unlearn
    from fedunlearn.api.prediction import Predictor, load
    from fedunlearn.methods.adapter import Outcome

__all__ = ["BadInput", "Evidence", "Failure", "Outcome", "Predictor", "audit", "load", "unlearn"]


def __getattr__(name: str) -> Any:
    """Import the API on first use. It needs torch, which would cost every command seconds."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = "prediction" if name in ("Predictor", "load") else "modules"
    return getattr(importlib.import_module(f"{__name__}.api.{home}"), name)
