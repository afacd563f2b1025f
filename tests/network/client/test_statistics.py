from tests.support.commands import fedcore

TABLE_ONE = {"task": "stats", "aggregation": {"method": "secure"}, "cohort": {}}


def test_statistics_are_approved_automatically_only_among_peers_whom_a_person_has_confirmed(server):
    server.edit(jobs={"without_dp": "statistics", "trust_roster": False})
    assert server.offer(**TABLE_ONE) == "unconfirmed"
    server.home.answer(server.home.pending().terms, True)
    assert server.tick() == server.offer(b"2", **TABLE_ONE) == "accepted"
    server.roster["d"] = b"d" * 32
    assert server.offer(b"3", **TABLE_ONE) == "unconfirmed"
    assert "allowed for statistics only" in fedcore("client", "status", server.folder).out


def test_a_default_client_tells_its_owner_the_narrowest_setting_that_would_do(server, caplog):
    server.edit(jobs={"without_dp": "never"})
    assert server.offer(**TABLE_ONE) == "needs_statistics"
    assert 'without_dp = "statistics"' in caplog.text and '"any"' not in caplog.text
