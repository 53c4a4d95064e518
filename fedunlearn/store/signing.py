"""Ed25519 signatures on what leaves a federation, and encryption of what others keep for us."""

import base64
import hashlib
import json
import re
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cryptography.exceptions import InvalidSignature, InvalidTag
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from safetensors import safe_open

PUBLIC_KEY = "federation.pub"
SIGNATURE = "signature"
SIGNED_PAGE = re.compile(r"(?P<page>.*)<!-- (?P<ledger_head>\w+) (?P<signature>[\w+/=]+) -->", re.S)
NONCE_BYTES, MIN_PADDED_BYTES = 12, 256


class Signer:
    """Signs JSON documents with a key that follows from a secret."""

    def __init__(self, secret: bytes) -> None:
        self.secret = secret
        self._key = Ed25519PrivateKey.from_private_bytes(_key_for("signing", secret))

    @property
    def public_key(self) -> str:
        form = serialization.PublicFormat.SubjectPublicKeyInfo
        return self._key.public_key().public_bytes(serialization.Encoding.PEM, form).decode()

    def sign(self, document: Mapping[str, Any]) -> str:
        return base64.b64encode(self._key.sign(_canonical(document))).decode()

    def sign_export(self, metadata: dict[str, str], tensors: Mapping[str, Any]) -> dict[str, str]:
        return metadata | {SIGNATURE: self.sign(export_document(metadata, tensors))}

    def sign_page(self, page: bytes, ledger_head: str) -> bytes:
        """End an HTML page with a comment that holds its signature."""
        signature = self.sign({"page": _lines(page.decode()), "ledger_head": ledger_head})
        return page + f"\n<!-- {ledger_head} {signature} -->\n".encode()


def is_signed(document: Mapping[str, Any], public_key: str) -> bool:
    """Check the document's `signature` field, which covers all of its other fields."""
    try:
        load_public_key(public_key).verify(
            base64.b64decode(document.get(SIGNATURE) or ""), _canonical(document)
        )
    except (InvalidSignature, TypeError, ValueError):
        return False
    return True


def load_public_key(text: str) -> Ed25519PublicKey:
    key = serialization.load_pem_public_key(text.strip().encode())
    if not isinstance(key, Ed25519PublicKey):
        raise ValueError("it is no Ed25519 key")
    return key


def export_document(metadata: Mapping[str, str], tensors: Mapping[str, Any]) -> dict[str, str]:
    """Return what an export's signature covers: its metadata, and a hash of its arrays."""
    digest = hashlib.sha256()
    for name, array in sorted(tensors.items()):
        digest.update(json.dumps([name, array.dtype.name, array.shape]).encode())
        digest.update(array.tobytes())
    return {**metadata, "tensors": digest.hexdigest()}


def read_export_document(file: Path) -> dict[str, str]:
    with safe_open(file, "numpy") as archive:
        tensors = {name: archive.get_tensor(name) for name in archive.offset_keys()}
        return export_document(archive.metadata(), tensors)


def page_document(text: str) -> dict[str, Any]:
    """Return what a page's signature covers, with that signature."""
    if not (found := SIGNED_PAGE.fullmatch(text.strip())):
        raise ValueError("it does not end with a signature")
    return found.groupdict() | {"page": _lines(found["page"])}


def _lines(page: str) -> list[str]:
    """Leave out the line ends, which mail may change."""
    return page.strip().splitlines()


def encrypt(text: str, secret: bytes, purpose: str) -> str:
    """Encrypt JSON. It is padded to a power of two, so that its length gives away no count."""
    content = text.encode()
    padded = content.ljust(max(MIN_PADDED_BYTES, 2 ** len(content).bit_length()))
    nonce = secrets.token_bytes(NONCE_BYTES)
    encrypted = AESGCM(_key_for(purpose, secret)).encrypt(nonce, padded, None)
    return base64.b64encode(nonce + encrypted).decode()


def decrypt(text: str, secret: bytes, purpose: str) -> bytes | None:
    """Undo `encrypt`. `None` if the secret or the purpose is another, or the text was altered."""
    try:
        content = base64.b64decode(text)
        nonce, encrypted = content[:NONCE_BYTES], content[NONCE_BYTES:]
        return AESGCM(_key_for(purpose, secret)).decrypt(nonce, encrypted, None)
    except (InvalidTag, ValueError):
        return None


def _key_for(purpose: str, secret: bytes) -> bytes:
    return hashlib.sha256(f"fedunlearn {purpose}\n".encode() + secret).digest()


def _canonical(document: Mapping[str, Any]) -> bytes:
    fields = {key: value for key, value in document.items() if key != SIGNATURE}
    return json.dumps(fields, sort_keys=True, separators=(",", ":")).encode()
