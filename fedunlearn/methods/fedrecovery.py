"""FedRecovery (Zhang et al., IEEE TIFS 2023): subtract a client's residuals, and add noise.

Its authors published no code. The paper derives the noise from smoothness bounds that a ResNet
does not have, so here it is a setting, and no differential privacy is claimed.
"""

from collections.abc import Iterable, Mapping

import numpy as np
import torch
from pydantic import Field

from fedunlearn.configuration import Section
from fedunlearn.data.records import Floats
from fedunlearn.models.weights import Weights, parameter_vector, with_parameters

Round = Mapping[str, tuple[Floats, int]]
"""Each client's update, as a parameter vector, with its number of records."""


class Settings(Section):
    noise: float = Field(1e-3, ge=0)
    scale: float = Field(1.0, ge=0)
    """Multiplies the correction. The paper has no such factor; other implementations do."""


def correction(rounds: Iterable[Round], client: str) -> Floats | float:
    """Sum the client's residuals, each weighted by its round's share of the squared norms."""
    total: Floats | float = 0.0
    norms = 0.0
    for updates in rounds:
        others = {name: update for name, update in updates.items() if name != client}
        mean = _mean(updates)
        norm = float(np.sum(mean**2))
        total = total + norm * (mean - _mean(others))
        norms += norm
    return total / norms if norms else 0.0


def recover(
    weights: Weights,
    rounds: Iterable[Round],
    client: str,
    settings: Settings,
    rng: np.random.Generator,
) -> Weights:
    """Subtract the correction and add noise, but not to BatchNorm's variances or means."""
    vector = parameter_vector(weights) - settings.scale * correction(rounds, client)
    noise = settings.noise * rng.standard_normal(len(vector), np.float32)
    return with_parameters(weights, vector + noise)


def _mean(updates: Round) -> Floats:
    records = sum(count for _, count in updates.values())
    parts = (
        torch.tensor(update).float().numpy() * (count / records)
        for update, count in updates.values()
    )
    return np.asarray(sum(parts), np.float32)
