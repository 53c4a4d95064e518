"""Computes the metrics that a grid names as `package.module:function`."""

from collections.abc import Sequence

from fedunlearn.configuration import find_factory
from fedunlearn.errors import Failure, one_line
from fedunlearn.evidence.outputs import Outputs
from fedunlearn.schema import Metrics


def own_figures(names: Sequence[str], *, test: Outputs, forget: Outputs) -> Metrics:
    figures = {}
    for name in names:
        try:
            figures[name] = float(find_factory(name)(test, forget))
        except Exception as error:  # the user's own code
            raise Failure(f"The metric {name} failed: {one_line(error)}.") from None
    return figures
