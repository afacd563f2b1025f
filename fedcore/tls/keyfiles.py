"""Keys and certificates in a server's or client's folder."""

from typing import TypeVar

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from fedcore.api.errors import InputError
from fedcore.disk.homes import Home
from fedcore.tls import certificates

K = TypeVar("K")


def read_key(home: Home, name: str, kind: type[K], cure: str) -> K:
    try:
        key = load_pem_private_key(home.read(name, cure), password=None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, kind):
        raise InputError(f"{home.path / name}: this key is damaged.\n{cure}")
    return key


def read_certificate(home: Home, name: str, cure: str) -> x509.Certificate:
    try:
        return certificates.load(home.read(name, cure))
    except ValueError:
        raise InputError(f"{home.path / name}: this certificate is damaged.\n{cure}") from None
