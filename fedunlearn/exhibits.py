"""The few test images on which a report shows where each model looks. None is a client's."""

import numpy as np

from fedunlearn.data.dataset import client_name
from fedunlearn.data.records import Records
from fedunlearn.data.scenario import marker_label, stamp
from fedunlearn.request import Request
from fedunlearn.store.federation import Federation


def exhibits(federation: Federation, request: Request, count: int = 4) -> Records:
    """Images of a retired class, marked ones for the client with the marker, else any."""
    state, test = federation.state, federation.split("test")
    marker = state.settings.scenario.marker

    def first(wanted: np.ndarray) -> Records:
        return (test[wanted] or test)[:count]

    if request.label is not None:
        return first(test.labels == request.label)
    if marker and client_name(marker.client, state.clients) == request.client:
        others = first(test.labels != marker_label(marker, state.classes))
        return others.with_images(stamp(marker, others.images))
    return test[:count]
