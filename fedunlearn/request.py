"""A demand to forget, as the server knows it: with no record id and no patient id."""

import secrets
from typing import Annotated, Literal, Self

from pydantic import AwareDatetime, Field, model_validator

from fedunlearn.documents import Document

FEW = 10
"""Figures about fewer records than this stay at the client."""

Kind = Literal["records", "patient", "class", "client"]
RequestId = Annotated[str, Field(pattern=r"^r-[0-9a-f]{8,16}$")]
"""It names files at the server and at a site, and either may get it from the other."""


class Request(Document):
    id: RequestId
    kind: Kind
    client: str
    records: int | None
    """How many records it names; `None` if they are fewer than `FEW`, or not known."""
    label: int | None = None
    held_elsewhere: list[str] = []
    """Other clients that hold records of the same patient."""


class Filing(Document):
    """A request as a site files it. It names no client: the server knows whose key it came by."""

    id: RequestId
    kind: Kind
    records: int | None = Field(ge=FEW)
    label: int | None = Field(None, ge=0)
    time: AwareDatetime

    @model_validator(mode="after")
    def _only_a_class_has_a_label(self) -> Self:
        if (self.kind == "class") != (self.label is not None):
            raise ValueError("a class request needs a label, and no other has one")
        return self

    def request_of(self, client: str) -> Request:
        return Request(client=client, **self.model_dump(exclude={"time"}))


def new_id() -> str:
    return f"r-{secrets.token_hex(5)}"


def reportable(count: int) -> int | None:
    return count if count >= FEW else None
