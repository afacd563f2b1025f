from dataclasses import replace
from datetime import timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from fedcore.api import InputError
from fedcore.disk.homes import Home
from fedcore.network.server.home import ServerHome, init
from fedcore.network.tokens import Invitation
from fedcore.tls import certificates, keyfiles
from fedcore.trusted.owner.home import Trust


@pytest.fixture
def invitation(tmp_path):
    init(tmp_path / "server", "127.0.0.1:1", None)
    return ServerHome(tmp_path / "server").invite("a", timedelta(days=1))


@pytest.mark.parametrize("part", ["point", "algorithm"])
def test_a_certificate_with_a_damaged_key_is_refused_when_it_is_read(invitation, tmp_path, part):
    der = bytearray(invitation.authority.public_bytes(Encoding.DER))
    der[der.index(bytes.fromhex("2a8648ce3d0201")) + {"algorithm": 6, "point": 30}[part]] ^= 4
    damaged = x509.load_der_x509_certificate(bytes(der))
    with pytest.raises(InputError, match="mangled"):
        Invitation.from_token(replace(invitation, authority=damaged).to_token())
    (tmp_path / "ca.crt").write_bytes(certificates.pem(damaged))
    with pytest.raises(InputError, match="damaged"):
        keyfiles.read_certificate(Home(tmp_path), "ca.crt", "Restore it.")


def test_a_token_that_expired_before_any_calendar_is_mangled(invitation):
    with pytest.raises(InputError, match="mangled"):
        Invitation.from_token(replace(invitation, expires=-(2**63)).to_token())


@pytest.mark.parametrize("fields", ['"peers": {"a": "no key"}', '"roster": ["a"]'])
def test_a_roster_with_a_peer_who_has_no_key_is_damaged(tmp_path, fields):
    (tmp_path / "roster.json").write_text(f'{{"format": 1, {fields}}}')
    with pytest.raises(InputError, match="damaged"):
        Home(tmp_path).read_record("roster.json", Trust, "Restore it.")
