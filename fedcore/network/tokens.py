"""An invitation as one word that survives email.

It holds the CA's whole certificate, not just its fingerprint, and a certificate good for enrolling only. So the first
connection is mutual TLS like every other, and the server answers no anonymous call at all.
"""

import base64
import hashlib
import re
import zlib
from dataclasses import dataclass
from typing import Self

import msgpack
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding

from fedcore.api.errors import InputError
from fedcore.tls.certificates import Credentials, Key, load, pem

_PREFIX = "fedcore1-"
_LONGEST = 4096
_CHECKSUM = 6


@dataclass(frozen=True)
class Invitation:
    address: str
    name: str
    expires: int
    authority: x509.Certificate
    certificate: x509.Certificate
    key: Key
    many_use: bool = False
    """Whether the server gives each client a name of its own: `name` and a number."""

    @property
    def credentials(self) -> Credentials:
        return Credentials(pem(self.authority), pem(self.key), pem(self.certificate))

    def is_for(self, name: str) -> bool:
        return bool(re.fullmatch(re.escape(self.name) + "-[0-9]{1,7}" * self.many_use, name))

    def to_token(self) -> str:
        certificates = [item.public_bytes(Encoding.DER) for item in (self.authority, self.certificate)]
        secret = self.key.private_numbers().private_value.to_bytes(32)
        fields = [self.address, self.name, self.expires, *certificates, secret, self.many_use]
        body = zlib.compress(msgpack.packb(fields), 9)
        return _PREFIX + _to_text(body + _checksum(body))

    @classmethod
    def from_token(cls, token: str) -> Self:
        word = re.sub(r"[\s\u200b\ufeff]", "", token[: 2 * _LONGEST]).strip("\"'<>\u201c\u201d")
        if re.match(r"fedcore\d+-", word) and not word.startswith(_PREFIX):
            raise InputError("TOKEN: this invitation is from a later release.\nUpgrade fedcore.")
        try:
            text = word.removeprefix(_PREFIX)
            raw = base64.urlsafe_b64decode(text + "==")
            body = raw[:-_CHECKSUM]
            if word != _PREFIX + _to_text(body + _checksum(body)):
                raise ValueError("wrong checksum")
            fields = msgpack.unpackb(zlib.decompressobj().decompress(body, _LONGEST))
            match fields:
                case [str(address), str(name), int(expires), bytes(authority), bytes(own), bytes(secret), bool(many)]:
                    key = ec.derive_private_key(int.from_bytes(secret), ec.SECP256R1())
                    if expires >= 0:
                        return cls(address, name, expires, load(authority, der=True), load(own, der=True), key, many)
            raise ValueError("wrong fields")
        except (ValueError, zlib.error):
            cure = f'Copy all of it again; it starts with "{_PREFIX}". Put it in quotes if it has line breaks.'
            raise InputError(f"TOKEN: this invitation is cut off or mangled.\n{cure}") from None


def _to_text(raw: bytes) -> str:
    return base64.urlsafe_b64encode(raw).decode().rstrip("=")


def _checksum(body: bytes) -> bytes:
    return hashlib.sha256(body).digest()[:_CHECKSUM]
