"""What the operator gives each site. It holds no secret, but must reach the site unaltered."""

from pathlib import Path
from typing import Literal

from fedunlearn.errors import BadInput
from fedunlearn.files import read_text
from fedunlearn.runtime.address import Address
from fedunlearn.schema import Document
from fedunlearn.settings import Range

INVITATION_FILE = "invitation.json"


class Invitation(Document):
    format: Literal[1] = 1
    address: str
    classes: list[str]
    image_size: int
    bits: int | None = None
    float_range: Range | None = None
    window: Range | None = None
    """The scales of files with more than 8 bits, so that every site gives a value the same grey."""
    certificate: str
    """The federation's CA. The site trusts, and runs the code of, any server that it has signed."""
    signing_key: str | None = None
    """It signs receipts and exports. A site without it takes the first that its server names."""
    due_days: int = 30

    def to_bytes(self) -> bytes:
        return self.model_dump_json(indent=2).encode() + b"\n"


def read_invitation(file: Path) -> Invitation:
    from cryptography import x509

    try:
        invitation = Invitation.model_validate_json(read_text(file))
        x509.load_pem_x509_certificate(invitation.certificate.encode())
    except ValueError:
        raise BadInput(
            f"{file} is no invitation that this release can read; ask the operator for its own."
        ) from None
    Address.of(invitation.address)
    return invitation
