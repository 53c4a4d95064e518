"""The federation's own certificate authority. It signs a new server certificate at each start."""

import ipaddress
import secrets
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat
from cryptography.x509.oid import ExtendedKeyUsageOID

from fedunlearn.store.atomic import write_atomically

CERTIFICATE, KEY = "ca.crt", "ca.key"
AUTHORITY_DAYS, SERVER_DAYS = 7300, 825


@dataclass(frozen=True)
class Credentials:
    authority: Path
    certificate: Path
    key: Path


def create_authority(folder: Path) -> str:
    """Return its certificate."""
    key, name = ec.generate_private_key(ec.SECP256R1()), _name(f"CA {secrets.token_hex(4)}")
    signing_only = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
    certificate = (
        _draft(name, name, key, AUTHORITY_DAYS)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(signing_only, critical=True)
        .sign(key, hashes.SHA256())
    )
    _save(certificate, key, folder / CERTIFICATE, folder / KEY)
    return certificate.public_bytes(Encoding.PEM).decode()


def issue_credentials(folder: Path, host: str, target: Path) -> Credentials:
    """They hold for the public host, and for loopback, where the proxy meets the SuperLink."""
    authority = x509.load_pem_x509_certificate((folder / CERTIFICATE).read_bytes())
    signer = serialization.load_pem_private_key((folder / KEY).read_bytes(), None)
    assert isinstance(signer, ec.EllipticCurvePrivateKey)
    key, hosts = ec.generate_private_key(ec.SECP256R1()), {host, "127.0.0.1", "localhost"}
    extensions: list[x509.ExtensionType] = [
        x509.SubjectAlternativeName(map(_host_name, sorted(hosts))),
        x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()),
    ]
    draft = _draft(_name("server"), authority.subject, key, SERVER_DAYS)
    for extension in extensions:
        draft = draft.add_extension(extension, critical=False)
    issued = Credentials(target / CERTIFICATE, target / "server.crt", target / "server.key")
    issued.authority.write_bytes(authority.public_bytes(Encoding.PEM))
    _save(draft.sign(signer, hashes.SHA256()), key, issued.certificate, issued.key)
    return issued


def _name(role: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, f"fedunlearn {role}")])


def _host_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _draft(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePrivateKey, days: int
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    return x509.CertificateBuilder(
        issuer_name=issuer,
        subject_name=subject,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - timedelta(days=1),
        not_valid_after=now + timedelta(days=days),
    ).add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)


def _save(
    certificate: x509.Certificate, key: ec.EllipticCurvePrivateKey, public: Path, private: Path
) -> None:
    content = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, serialization.NoEncryption())
    write_atomically(private, content)
    write_atomically(public, certificate.public_bytes(Encoding.PEM))
