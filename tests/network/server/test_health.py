import json
from datetime import UTC, datetime, timedelta

from fedcore.network.server.health import FILE, health
from fedcore.tls import certificates
from tests.support.commands import fedcore
from tests.support.deployment import until


def by_name(federation):
    return {each.name: each for each in health(federation.home)}


def test_health_follows_each_client_and_outlasts_the_server(federation):
    began = datetime.now(UTC).replace(microsecond=0)
    a, _, _ = federation.enrol("a", "b", "c")
    federation.home.registry.revoke("c")
    server, [client] = federation.serve(), federation.attend("a")
    until(lambda: by_name(federation)["a"].connected)
    found = by_name(federation)
    assert [(each.connected, each.revoked) for each in found.values()] == [(True, False), (False, False), (False, True)]
    assert datetime.fromisoformat(found["a"].certificate_expires) == a.certificate().not_valid_after_utc
    assert (found["b"].version, found["a"].warning) == (None, None)
    client.stop()
    until(lambda: not by_name(federation)["a"].connected)
    server.stop()
    listed = json.loads(fedcore("server", "status", federation.home.path, "--json").out)["health"]
    assert all(began <= datetime.fromisoformat(each["last_contact"]) <= datetime.now(UTC) for each in listed)
    assert found["a"].certificate_expires[:10] in fedcore("server", "status", federation.home.path).out


def test_a_certificate_that_is_about_to_expire_is_pointed_out(federation, monkeypatch):
    monkeypatch.setattr(certificates.Authority.for_client, "__defaults__", (timedelta(days=10, hours=1),))
    federation.enrol("a")
    assert "a: Its certificate expires in 10 days" in fedcore("server", "status", federation.home.path).out


def test_damaged_notes_stop_nothing(federation):
    federation.enrol("a")
    (federation.home.path / FILE).write_text('{"format": 1, "clients": {"a": {"seen": 1e99, "expires": 0}}}')
    assert by_name(federation)["a"].last_contact is None
    federation.enrol("b")
    assert by_name(federation)["b"].last_contact
