"""A demand to forget, as the server knows it: with no record id and no patient id."""

from typing import Literal

from fedunlearn.documents import Document

FEW = 10
"""Figures about fewer records than this stay at the client."""


class Request(Document):
    id: str
    kind: Literal["records", "patient", "class", "client"]
    client: str
    records: int | None
    """How many records it names; `None` if they are fewer than `FEW`."""
    label: int | None = None
    held_elsewhere: list[str] = []
    """Other clients that hold records of the same patient."""
