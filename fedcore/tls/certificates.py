"""The federation's certificate authority. Keys are P-256, since gRPC's TLS does not take Ed25519."""

import hashlib
import ipaddress
import warnings
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Self

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

AUTHORITY_LIFETIME = timedelta(days=365 * 30)
LIFETIME = timedelta(days=365)
_RENEW_AFTER = timedelta(days=30)
_CLOCK_SKEW = timedelta(days=1)


@dataclass(frozen=True)
class Credentials:
    """In PEM."""

    authority: bytes
    key: bytes
    certificate: bytes


def ip_of(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


Key = ec.EllipticCurvePrivateKey
PublicKey = ec.EllipticCurvePublicKey


def new_key() -> Key:
    return ec.generate_private_key(ec.SECP256R1())


@dataclass(frozen=True)
class Authority:
    key: Key
    certificate: x509.Certificate

    @classmethod
    def create(cls) -> Self:
        key = new_key()
        name = _name(f"fedcore {key_id(key.public_key()).hex()[:12]}")
        builder = _builder(name, name, key.public_key(), AUTHORITY_LIFETIME)
        return cls(key, builder.add_extension(x509.BasicConstraints(True, 0), critical=True).sign(key, hashes.SHA256()))

    def for_client(self, key: PublicKey, lifetime: timedelta = LIFETIME) -> x509.Certificate:
        """It names nobody: the registry says whose key it is, which lets a revocation work at once."""
        return self._issue("a client", key, lifetime, ExtendedKeyUsageOID.CLIENT_AUTH).sign(self.key, hashes.SHA256())

    def for_server(self, key: PublicKey, *hosts: str) -> x509.Certificate:
        names = x509.SubjectAlternativeName(
            [x509.IPAddress(ip) if (ip := ip_of(host)) else x509.DNSName(host) for host in dict.fromkeys(hosts)]
        )
        builder = self._issue("the server", key, LIFETIME, ExtendedKeyUsageOID.SERVER_AUTH)
        return builder.add_extension(names, critical=False).sign(self.key, hashes.SHA256())

    def _issue(
        self, role: str, key: PublicKey, lifetime: timedelta, use: x509.ObjectIdentifier
    ) -> x509.CertificateBuilder:
        # A client keeps its certificate, so one dated by a clock that was fast would later lock it out.
        start = self.certificate.not_valid_before_utc if use == ExtendedKeyUsageOID.CLIENT_AUTH else None
        builder = _builder(_name(role), self.certificate.subject, key, lifetime, start)
        return builder.add_extension(x509.ExtendedKeyUsage([use]), critical=False)


def load(raw: bytes, *, der: bool = False) -> x509.Certificate:
    """Raises ValueError for any damage. The library parses most parts only when they are first used."""
    try:
        with warnings.catch_warnings(action="error", category=UserWarning):
            certificate = (x509.load_der_x509_certificate if der else x509.load_pem_x509_certificate)(raw)
            _ = key_of(certificate), certificate.subject, certificate.not_valid_after_utc
    except (x509.InvalidVersion, UnsupportedAlgorithm, UserWarning, TypeError, KeyError) as error:
        raise ValueError("a damaged certificate") from error
    return certificate


def signing_request(key: Key) -> bytes:
    request = x509.CertificateSigningRequestBuilder(_name("a client")).sign(key, hashes.SHA256())
    return request.public_bytes(serialization.Encoding.DER)


def requested_key(der: bytes) -> PublicKey:
    """Raises ValueError unless the request proves possession of a P-256 key."""
    request = x509.load_der_x509_csr(der)
    key = request.public_key()
    if not (isinstance(key, PublicKey) and isinstance(key.curve, ec.SECP256R1) and request.is_signature_valid):
        raise ValueError("not a valid request for a P-256 key")
    return key


def key_of(certificate: x509.Certificate) -> PublicKey:
    key = certificate.public_key()
    if not isinstance(key, PublicKey):
        raise ValueError("not an elliptic-curve certificate")
    return key


def key_id(key: PublicKey) -> bytes:
    point = key.public_bytes(serialization.Encoding.X962, serialization.PublicFormat.CompressedPoint)
    return hashlib.sha256(point).digest()


def is_issued_by(certificate: x509.Certificate, authority: x509.Certificate) -> bool:
    try:
        certificate.verify_directly_issued_by(authority)
    except (ValueError, TypeError, InvalidSignature, UnsupportedAlgorithm):
        return False
    return True


def is_due(certificate: x509.Certificate) -> bool:
    """Renewing early leaves most of a year in which a client may be switched off."""
    return is_early(certificate) or certificate.not_valid_after_utc - datetime.now(UTC) < LIFETIME - _RENEW_AFTER


def is_early(certificate: x509.Certificate) -> bool:
    return datetime.now(UTC) < certificate.not_valid_before_utc


def pem(item: x509.Certificate | Key | ed25519.Ed25519PrivateKey) -> bytes:
    if isinstance(item, x509.Certificate):
        return item.public_bytes(serialization.Encoding.PEM)
    return item.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _builder(
    subject: x509.Name, issuer: x509.Name, key: PublicKey, lifetime: timedelta, start: datetime | None = None
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    return x509.CertificateBuilder(
        issuer_name=issuer,
        subject_name=subject,
        public_key=key,
        serial_number=x509.random_serial_number(),
        not_valid_before=min(start or now, now - _CLOCK_SKEW),
        not_valid_after=now + lifetime,
    )
