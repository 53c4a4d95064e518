"""A site's key pair. The private half never leaves the site."""

from functools import lru_cache
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import PublicKeyTypes
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat

from fedunlearn.errors import BadInput, reading
from fedunlearn.files import make_private, read_text, write_atomically
from fedunlearn.store.site import PRIVATE_KEY

PRIVATE, PUBLIC = PRIVATE_KEY, "key.pub"


def ensure_key(directory: Path) -> Path:
    """Make a key unless there is one, and return the file of its public half."""
    make_private(directory)
    if not (directory / PRIVATE).exists():
        content = ec.generate_private_key(ec.SECP384R1()).private_bytes(
            Encoding.PEM, PrivateFormat.OpenSSH, serialization.NoEncryption()
        )
        write_atomically(directory / PRIVATE, content)
    key = read_private_key(directory)
    write_atomically(directory / PUBLIC, f"{public_text(key.public_key())}\n".encode())
    return directory / PUBLIC


def read_private_key(directory: Path) -> ec.EllipticCurvePrivateKey:
    with reading(directory / PRIVATE):
        key = serialization.load_ssh_private_key((directory / PRIVATE).read_bytes(), None)
    assert isinstance(key, ec.EllipticCurvePrivateKey)
    return key


def read_public_key(file: Path) -> str:
    text = read_text(file)
    if "PRIVATE KEY" in text:
        raise BadInput(f"{file} is a private key, which must stay at its site; enrol {PUBLIC}.")
    try:
        key = serialization.load_ssh_public_key(text.strip().encode())
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise BadInput(f"{file} is no ECDSA public key; `fedunlearn client key` makes one.")
    return public_text(key)


@lru_cache(maxsize=4096)
def key_text(pem: bytes) -> str:
    """Turn a key as Flower gives it into the form that the ledger has."""
    return public_text(serialization.load_pem_public_key(pem))


def public_text(key: PublicKeyTypes) -> str:
    return key.public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH).decode()
