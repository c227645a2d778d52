import pytest

from exporter.consul.client import ConsulClient, ConsulDenied
from exporter.consul.connection import ConsulConnection
from exporter.consul.transactions import (
    batches,
    delete_if_unchanged,
    require_session,
    require_unchanged,
    set_if_unchanged,
    transact,
)
from tests.sandbox import ConsulServer


def test_a_failed_check_writes_nothing(consul):
    client = ConsulClient(ConsulConnection(consul.url))
    session = consul.request("PUT", "/v1/session/create", {})["ID"]
    consul.request("PUT", f"/v1/kv/leader?acquire={session}", "")
    fence = require_session("leader", session)
    made = transact(client, [fence, require_unchanged("p/b", 0), set_if_unchanged("p/a", b"1", 2**63 + 1, 0)])
    entry = consul.entries("p/")["p/a"]
    assert (made.committed, made.indexes["p/a"], entry.flags) == (True, entry.modify_index, 2**63 + 1)

    stale = transact(client, [set_if_unchanged("p/b", b"1", 0, 0), set_if_unchanged("p/a", b"2", 0, 0)])
    assert (stale.committed, list(stale.conflicts)) == (False, [1])
    consul.request("PUT", f"/v1/session/destroy/{session}")
    removal = delete_if_unchanged("p/a", entry.modify_index)
    assert list(transact(client, [fence, removal]).conflicts) == [0]
    assert consul.values("p/") == {"p/a": "1"}
    assert transact(client, [require_unchanged("p/a", entry.modify_index), removal]).committed
    assert consul.values("p/") == {}


def test_batches_fit_consuls_limits(consul):
    client = ConsulClient(ConsulConnection(consul.url))
    writes = [set_if_unchanged(f"p/{n}", b"x" * (150_000 if n < 6 else 10), 0, 0) for n in range(200)]
    checks = [require_unchanged("one", 0), require_unchanged("two", 0)]
    assert all(transact(client, checks + batch).committed for batch in batches(writes))
    assert len(consul.entries("p/")) == 200


def test_a_missing_permission_is_no_conflict(tmp_path):
    server = ConsulServer(tmp_path, acl=True).start()
    try:
        token = server.create_token('key_prefix "" { policy = "read" }')
        with pytest.raises(ConsulDenied, match="p/a"):
            transact(ConsulClient(ConsulConnection(server.url, token=token)), [set_if_unchanged("p/a", b"", 0, 0)])
    finally:
        server.stop()
