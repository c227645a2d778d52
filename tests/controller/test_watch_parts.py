"""The parts of `watch` that need no engine."""

import os
import random
import signal
import subprocess
import sys
import tempfile
from dataclasses import replace
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from exporter.consul.client import ConsulClient, ConsulConnection
from exporter.controller import launcher
from exporter.controller.caches import ApiSource
from exporter.controller.engine import Lock
from exporter.controller.informer import Store
from exporter.controller.leader import EngineRun, Handover, Presence, is_known_dead, parse_record
from exporter.controller.publisher import _known_statuses, deletions_due
from exporter.controller.watch import Batch
from exporter.controller.write_through import ConsulMirror, KeyWriter
from exporter.http_clients import Backoff
from exporter.model.kinds import decode
from exporter.model.objects import Snapshot
from exporter.model.published import Agent, Published, StackState
from exporter.planner.phases import Inputs, make_plan
from exporter.stack_config import config_from
from tests.builders import (
    NOW,
    endpoint_slice,
    ingress,
    key_of,
    node,
    plan_for,
    pod,
    pods_and_slice,
    published_by,
    running,
    service,
)
from tests.controller.helpers import EDGE
from tests.planner.routing import NODES, exported, plan_edge
from tests.sandbox import FaultProxy
from tests.sources.gateways import gateway, gateway_class, route
from tests.waiting import wait_for


def test_a_store_does_not_grow_with_events():
    store = Store()
    for number in range(5000):
        body = service(f"shop/s{number}", 30000)
        assert store.apply({"type": "ADDED", "object": body})
        assert not store.apply({"type": "MODIFIED", "object": body | {"status": {"conditions": [{"type": "Any"}]}}})
        assert number < 3 or store.apply({"type": "DELETED", "object": body})
    assert not store.apply({"type": "BOOKMARK", "object": {"metadata": {"resourceVersion": "9"}}})
    assert [each.name for each in store.objects()] == ["s0", "s1", "s2"]


def test_a_store_stays_in_order_and_never_alters_a_list_that_it_gave_out():
    chance, store, ports, given = random.Random(3), Store(), {}, []
    for port in range(30000, 30400):
        name, kind = f"s{chance.randrange(30)}", chance.choice(["ADDED", "MODIFIED", "DELETED"])
        store.apply({"type": kind, "object": service(f"shop/{name}", port)})
        ports[name] = None if kind == "DELETED" else port
        if chance.random() < 0.5:
            given.append((store.objects(), sorted(each for each in ports.items() if each[1])))
    for objects, expected in given:
        assert [(each.name, each.ports[0].node_port) for each in objects] == expected


def test_a_lone_change_is_quick_and_an_endless_burst_is_bounded():
    assert Batch(0, 0).due == 0.1
    assert Batch(0, 3, 200).due == 4
    assert Batch(0, 9.9, 1000).due == 10
    assert Batch(0, 0, least_quiet=1).due == Batch(0, 0, 200, least_quiet=1).due == 1


def test_a_few_deletions_are_quick_and_a_stream_of_them_reaches_the_guard_whole():
    assert deletions_due([0]) == 0.25
    assert deletions_due([0, 0.4]) == 0.5
    assert deletions_due([0] * 200) == 1
    stream = [number / 10 for number in range(100)]
    assert all(deletions_due(stream[:count]) > stream[count] for count in range(1, 100))
    assert deletions_due(stream) == 10


def leading(consul):
    """What a writer needs of a leader."""
    session = consul.request("PUT", "/v1/session/create", {})["ID"]
    assert consul.request("PUT", f"/v1/kv/lock-{session}?acquire={session}", "")
    return SimpleNamespace(held_lock=lambda: (f"lock-{session}", session))


def test_a_route_is_not_shown_as_accepted_while_a_deleted_one_may_answer_for_it(consul):
    def write(**hosts):
        routes = (route(f"shop/{name}", hostnames=[host]) for name, host in hosts.items())
        objects = [*NODES, service("shop/web", 30001, exported=False), gateway_class(), gateway(), *routes]
        published = replace(mirror.published, agents={"one": agent})
        plan = plan_for(objects, published, uid="uid", balancers={"edge": EDGE}, pools={"edge": ["198.51.100.8/29"]})
        writer.write(
            client, SimpleNamespace(plan=plan, inputs=SimpleNamespace(published=published, stack=StackState()))
        )
        return plan

    def accepted(plan, loading):
        owners = (change.owner for change in _known_statuses(plan, (), loading, writer.replacing))
        return {owner.rpartition("/")[2] for owner in owners if owner.startswith("HTTPRoute/")}

    agent = Agent(balancer="edge", host="one", version="1", formats=(1, 2, 3), index=1)
    client, mirror = ConsulClient(ConsulConnection(consul.url)), ConsulMirror(plan_for(NODES).settings)
    writer = KeyWriter(mirror, leading(consul))
    plan = write(old="a.test", kept="b.test")
    assert accepted(plan, plan.entries) == {"old", "kept"}
    plan = write(new="a.test", kept="b.test", beside="b.test")
    assert accepted(plan, plan.entries) == {"kept", "beside"}
    assert accepted(plan, ()) == {"new", "kept", "beside"}


def test_a_key_that_the_engine_is_about_to_write_is_deleted_only_afterwards(consul):
    def write(*names):
        objects = [node("n1", "127.0.0.2"), *(service(f"shop/{name}", 30000 + ord(name)) for name in names)]
        plan = plan_for(objects, mirror.published.entries, maxDeletePercent=100)
        inputs = SimpleNamespace(published=mirror.published, stack=StackState())
        writer.write(client, SimpleNamespace(plan=plan, inputs=inputs))
        return plan

    client, woken = ConsulClient(ConsulConnection(consul.url)), []
    mirror = ConsulMirror(plan_for([node("n1", "127.0.0.2")]).settings)
    writer = KeyWriter(mirror, leading(consul), lambda: woken.append(True))
    write("a", "b", "c")
    with writer.lending() as loan:
        assert loan.reserve(key_of("shop-a"))
        plan = write("c")
        assert writer.delete(client, plan) == [key_of("shop-b")]
        assert not loan.reserve(key_of("shop-b"))
        woken.clear()
        loan.give_back(key_of("shop-a"))
        assert woken and writer.delete(client, write("c")) == [key_of("shop-a")]


def test_back_off_is_capped():
    backoff = Backoff(1, 60)
    delays = [backoff.next_delay() for _ in range(2000)]
    assert delays[0] <= 1 < delays[1] and all(45 <= each <= 60 for each in delays[6:])


@pytest.mark.parametrize(
    ("host", "pid", "at", "is_ours"),
    [("pod-a", 41, 1000, True), ("pod-b", 41, 1000, False), ("pod-a", 42, 1000, False), ("pod-a", 41, 5000, False)],
)
def test_a_lock_is_a_leaders_only_if_host_process_and_time_agree(host, pid, at, is_ours):
    record = Handover((EngineRun("pod-a", 41, 1000.4),))
    assert record.explains([Lock("root", host, pid, datetime.fromtimestamp(at, UTC))]) == is_ours
    assert not record.explains([])


@pytest.mark.parametrize("junk", [b"", b"[]", b'{"engines": [[1]], "deleted": {}, "held": 0}', b"\xff"])
def test_a_junk_record_is_empty(junk):
    assert parse_record(junk) == Handover()


def test_deletions_age_out_of_the_window_and_a_return_cancels_one():
    objects = [node("n1", "127.0.0.2"), *(service(f"shop/s{n}", 30000 + n) for n in range(5))]
    before = plan_for(objects)
    smaller = plan_for(objects[:-2], before)
    record = Handover().after(smaller, published_by(before), now=100, window=60)
    assert [len(record.recently_deleted(now, 60)) for now in (159, 160)] == [2, 0]
    back = record.after(plan_for(objects[:-1], smaller), published_by(smaller), now=110, window=60)
    assert len(back.deleted) == 1


def test_routes_that_go_one_by_one_trip_the_guard_although_their_records_stay():
    def objects(routed):
        return [
            exported(f"shop/s{n}", 30000 + n, f"s{n}.test") if n < routed else service(f"shop/s{n}", 30000 + n)
            for n in range(10)
        ]

    plan, record = plan_edge(objects(10)), Handover()
    for routed in (9, 8, 7, 6):
        assert not plan.verdicts
        snapshot = Snapshot(tuple(decode(each["kind"], each) for each in objects(routed) + NODES))
        inputs = Inputs(plan.settings, snapshot, published_by(plan), NOW, recently_deleted=frozenset(record.deleted))
        plan = make_plan(inputs)
        record = record.after(plan, inputs.published, now=100, window=60)
    assert "4 of 10" in plan.verdicts[0].reason


def test_only_the_backends_that_routes_need_are_watched(kube, tmp_path):
    kube.apply(
        *(service(ref, exported=False, type="ClusterIP", selector={"app": "web"}) for ref in ("shop/web", "shop/db")),
        *(running(pod(ref, {"app": "web"}), "192.0.2.1") for ref in ("shop/web-1", "blog/web-1")),
        *(endpoint_slice(f"shop/{name}", 8080, "192.0.2.1") for name in ("web", "db")),
        ingress("shop/site", ("shop.example", "/", "web")),
    )
    with FaultProxy(kube) as proxy:
        values = {"exporter:clusterId": "prod", "exporter:balancers": {"edge": EDGE | {"backends": "pods"}}}
        config = config_from(values | {"kubernetes:kubeconfig": str(proxy.kubeconfig)}, tmp_path, None, None)
        source = ApiSource(config, lambda: None)

        def objects(cached):
            return sorted(source.snapshot(Published(), cached=cached).objects, key=lambda each: each.owner)

        try:
            backends = [each.owner for each in objects(True) if each.owner.startswith(("Pod", "Endpoint"))]
            assert backends == ["EndpointSlice/shop/web-8080", "Pod/shop/web-1"]
            kube.apply(*pods_and_slice("shop/web", 8080, "192.0.2.2"))
            direct = objects(False)
            wait_for(lambda: objects(True) == direct, 20)
            assert all("labelSelector" in path for path in proxy.requests if "slices" in path)
            assert all("/namespaces/shop/" in path for path in proxy.requests if "/pods" in path)
        finally:
            source.close()


@pytest.mark.parametrize("supervisor", ["never starts it", "dies", "freezes"])
def test_the_engine_does_not_outlive_its_supervisor(supervisor):
    stubborn = "import signal, time; signal.signal(signal.SIGINT, signal.SIG_IGN); print(flush=True); time.sleep(60)"
    silence = "1" if supervisor == "freezes" else "0"
    command = [sys.executable, launcher.__file__, silence, "0.2", sys.executable, "-c", stubborn]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as engine:
        if supervisor == "never starts it":
            assert engine.communicate(timeout=30)[0] == b"" and engine.returncode == 1
            return
        engine.stdin.write(b".")
        engine.stdout.readline()
        if supervisor == "dies":
            engine.stdin.close()
        assert engine.wait(30) < 0


def test_a_holder_is_known_dead_only_once_its_engine_has_ended_too(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    holder = Presence()
    holder.announce("expired")
    holder.announce("session")
    assert not is_known_dead("session")

    # It leaves a plugin behind, which must not keep the file.
    engine = "import subprocess, time; print(subprocess.Popen(['sleep', '60'], close_fds=False).pid); time.sleep(60)"
    command = [sys.executable, launcher.__file__, "0", "0.2", sys.executable, "-u", "-c", engine]
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(command, pass_fds=holder.descriptors, **streams) as process:
        process.stdin.write(b".")
        plugin = int(process.stdout.readline())
        try:
            os.close(*holder.descriptors)
            assert not is_known_dead("session")
            process.stdin.close()
            wait_for(lambda: is_known_dead("session"), 30)
        finally:
            os.kill(plugin, signal.SIGKILL)

    assert not is_known_dead("expired")
    (file,) = tmp_path.iterdir()
    file.write_text("another machine")
    assert not is_known_dead("session")
