"""A host and a port."""

from typing import NamedTuple, Self
from urllib.parse import urlsplit

from fedunlearn.errors import BadInput


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def of(cls, text: str) -> Self:
        try:
            parts = urlsplit(f"//{text.strip()}")
            address = cls(parts.hostname or "", parts.port or 0)
        except ValueError:
            address = cls("", 0)
        is_plain = all(c.isascii() and (c.isalnum() or c in ".-_:") for c in address.host)
        if not (address.host and address.port and is_plain) or str(address) != text.strip().lower():
            raise BadInput(f'"{text}" is no address; write HOST:PORT, as in fl.example.org:9443.')
        return address

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        return self.host in ("localhost", "::1") or self.host.startswith("127.")

    @property
    def listening(self) -> "Address":
        """Where a server that is reached under this address listens, unless it is told."""
        if self.is_loopback:
            return self
        return Address("::" if ":" in self.host else "0.0.0.0", self.port)
