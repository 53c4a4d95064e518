"""Gathers an experiment's rows over their seeds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedunlearn.benchmark.experiment.rows import Row


@dataclass(frozen=True)
class Line:
    """One trial of one scenario, with a row for each seed."""

    name: str
    rows: list[Row]

    def values(self, metric: str) -> list[Any]:
        return [flat[metric] for row in self.rows if metric in (flat := row.flat_figures)]

    def mean(self, metric: str) -> float:
        return float(np.mean(self.values(metric) or np.nan))

    def deviation(self, metric: str) -> float:
        values = self.values(metric)
        return float(np.std(values, ddof=1)) if len(values) > 1 else 0.0


def sections(rows: Sequence[Row]) -> dict[str, list[Line]]:
    """Return the lines of each data set and scenario."""
    found: dict[str, dict[str, Line]] = {}
    for row in rows:
        lines = found.setdefault(", ".join(filter(None, [row.dataset, row.scenario])), {})
        lines.setdefault(row.name, Line(row.name, [])).rows.append(row)
    return {title: list(lines.values()) for title, lines in found.items()}


def metrics_of(lines: Sequence[Line], wanted: Sequence[str]) -> list[str]:
    """Return those of the wanted metrics that are numbers, and that some line has."""
    return [m for m in wanted if m != "attention" and any(line.values(m) for line in lines)]


def origin(lines: Sequence[Line]) -> str:
    """Say how a section's figures were made."""
    rows = [row for line in lines for row in line.rows]
    seeds, commits, hardware = (
        ", ".join(dict.fromkeys(str(getattr(row, part)) for row in rows))
        for part in ("seed", "commit", "hardware")
    )
    shown = {
        k: v
        for k, v in rows[0].settings.items()
        if not k.startswith(("seed", "columns.", "images.", "holdout."))
    }
    settings = ", ".join(f"{key}={value}" for key, value in shown.items())
    return f"Seeds {seeds}. Commit {commits}. {hardware}. Settings: {settings}."
