"""A connection lasts as long as its own route and server do, and no longer."""

import configparser
import contextlib
import os
import signal
import socket
from pathlib import Path

import pytest

from exporter.model.route import Backend, Cookie, HealthCheck, Listener, Rule
from tests.agent.churn import NODES, Tenant, applied, endure, service_route
from tests.agent.routes import entries, ingress_to, metric, never_failing, on_pods
from tests.rig.balancer import NODE, Rig, group, route, running, tcp, udp
from tests.rig.namespaces import Namespace
from tests.rig.servers import eventually, fetch, throughout
from tests.rig.streams import Grpc, StreamServer, Tcp, Udp, WebSocket
from tests.sandbox import ConsulServer, free_port

UNIT = Path(__file__).parents[2] / "deploy/agent/service-exporter-agent.service"


@pytest.fixture
def steady(live):
    tenant = Tenant(live, "steady", live.serve(StreamServer(NODES, free_port())).port)
    live.publish(live.cluster(), *tenant.routes().values())
    return tenant


def start(live, *options):
    agent = live.agent("--grace", "0", *options).ready()
    eventually(lambda: agent.children("nginx"))
    return agent


def change(live, values):
    with applied(live):
        live.publish(values)


def leave_an_old_process(live, steady, agent):
    """From now on the agent does not reload for a route."""
    held = steady.connect_all()
    change(live, route("first", steady.node_port, listener=tcp(free_port())))
    eventually(lambda: (agent.status()["reloads"], metric(agent, "old_processes")) == (2, 1))
    return held


def working(connections):
    return [each.works(1) if isinstance(each, Udp) else each.works() for each in connections]


@pytest.mark.root
def test_connections_of_every_kind_outlive_every_kind_of_change(tmp_path):
    with Rig(tmp_path) as rig, Namespace(rig).entered(), ConsulServer(tmp_path / "consul") as rig.consul:
        result = endure(rig, connections=70, count=70)
    assert not result.cut
    # The start, the first change that finds no old process, and the operator's new defaults.
    assert result.reloads == 3
    assert result.processes <= 8


def test_a_new_service_takes_a_spare_backend(live):
    port = free_port()
    apps = {name: live.app(name, f"127.0.2.{number}", port) for number, name in enumerate(("old", "new"), 1)}
    check = HealthCheck(path="/healthz")
    live.publish(
        live.cluster(), ingress_to("old/web", on_pods("old/web", port, ["127.0.2.1"], check=check), "old.test")
    )
    agent = live.agent("--access-log", live.folder / "access.log").ready()
    change(live, ingress_to("new/web", on_pods("new/web", port, ["127.0.2.2"], check=check), "new.test"))
    assert live.count(3, "new.test") == {"new": 3}
    assert (agent.status()["reloads"], len(agent.children("haproxy"))) == (1, 1)
    assert metric(agent, "route_requests_total", namespace="new") == 3
    assert metric(agent, "route_healthy_servers", namespace="new") == 1
    eventually(lambda: "/healthz" in apps["new"].paths and agent.health()[f"127.0.2.2:{port}"] == "UP")
    assert apps["new"].hosts == {"new.test"}
    logged = eventually(lambda: entries(live.folder / "access.log"))
    assert {(each["object"], each["cluster"]) for each in logged} == {("Ingress/new/web", "a")}


def test_a_backend_in_an_annex_answers_as_one_in_the_main_process(live, steady):
    port = free_port()
    near, far = live.app("near", "127.0.2.1", port), live.app("far", "127.0.2.2", port)
    live.publish(live.cluster("b"))
    agent = start(live, "--access-log", live.folder / "access.log")
    leave_an_old_process(live, steady, agent)

    def web(address, cluster, timeout=7):
        options = {"cookie": Cookie(name="id"), "connect_timeout": timeout, "check": HealthCheck(path="/healthz")}
        backend = on_pods("shop/web", port, [address], **options)
        return ingress_to(
            "shop/web", backend, "web.test", cluster=cluster, shared=True, source_ranges=("127.0.0.1/32",)
        )

    change(live, web("127.0.2.1", "a"))
    answer = live.get(headers={"X-Relayed-Rule": "forged"})
    assert (answer.name, answer.headers["x-forwarded-for"]) == ("near", ["127.0.0.1"])
    assert answer.reply["Set-Cookie"].startswith("id=sx-")
    assert not [name for name in near.header_names if "relayed" in name.lower()]
    assert live.get(source="127.0.8.8").status == 403
    assert metric(agent, "route_requests_total", object="Ingress/shop/web") == 1
    logged = eventually(
        lambda: [each for each in entries(live.folder / "access.log") if each.get("host") == "web.test"]
    )
    assert (logged[0]["object"], logged[0]["cluster"]) == ("Ingress/shop/web", "a")

    with never_failing(live.get):
        change(live, web("127.0.2.2", "b"))
        for timeout in (8, 9):
            change(live, web("127.0.2.1", "a", timeout))
    near.health = 500
    eventually(lambda: agent.health()[f"127.0.2.1:{port}"] == "DOWN" and live.count(20) == {far.name: 20})
    assert agent.status()["reloads"] == 2

    # Streams pass through an annex too, and one that dies is replaced.
    late = Tenant(live, "late", steady.node_port)
    for values in late.routes(denied_ranges=("10.0.0.0/8",)).values():
        change(live, values)
    eventually(lambda: len(agent.children("nginx")) == 2)
    assert working(late.connect_all()) == [True] * 4
    os.kill(max(agent.children("haproxy"), key=lambda pid: os.stat(f"/proc/{pid}").st_ctime), signal.SIGKILL)
    eventually(lambda: "HAProxy has ended" in agent.log)
    eventually(lambda: fetch(live.http, late.host(WebSocket)).status == live.get().status == 200)


def test_a_port_moves_without_refusing_anyone_and_closes_with_its_route(live, steady):
    web, port = live.app("web"), free_port()
    listener = Listener(protocol="http", address="127.0.0.1", port=port, rules=(Rule(backend="http"),))
    live.publish(values := route("own", web.port, listener=listener))
    agent = start(live)
    leave_an_old_process(live, steady, agent)
    with never_failing(lambda: fetch(("127.0.0.1", port))):
        for seconds in range(4, 8):
            change(live, route("own", web.port, listener=listener, backend={"connect_timeout": seconds}))
    with applied(live):
        live.consul.delete(*values)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))
    change(live, values)
    assert (fetch(("127.0.0.1", port)).name, agent.status()["reloads"]) == ("web", 2)


def test_a_route_that_is_edited_again_and_again_loses_only_its_own_oldest_connections(live, steady):
    agent, port = start(live, "--max-old-processes", "2"), free_port()
    others, own = leave_an_old_process(live, steady, agent), []
    for seconds in range(100, 105):
        change(live, route("edited", steady.node_port, listener=tcp(port), backend={"read_timeout": seconds}))
        own.append(live.enter_context(contextlib.closing(Tcp(("127.0.0.1", port)))))
    eventually(lambda: metric(agent, "old_processes") == 3)
    assert (working(own), working(others)) == ([False, False, True, True, True], [True] * 4)


def test_a_services_websocket_ends_with_its_route_although_another_leads_to_the_same_servers(live, steady):
    gone, staying = (route(name, steady.node_port, backend={"service": "shop/chat"}) for name in ("gone", "staying"))
    live.publish(gone, staying)
    start(live, "--close-after", "2")
    connections = [live.enter_context(_websocket(live, host)) for host in ("gone.test", "staying.test")]
    assert working(connections) == [True, True]
    live.consul.delete(*gone)
    eventually(lambda: not connections[0].works())
    assert connections[1].works()


def test_a_client_that_loses_access_loses_its_connections_in_old_and_new_processes(live, steady):
    sibling = ingress_to("steady/twin", _backend_of(steady, "chat"), "twin.test")
    live.publish(sibling)
    agent = start(live, "--close-after", "2")
    shut_out, twin = steady.connect_all("127.0.8.8"), live.enter_context(_websocket(live, "twin.test"))
    admitted = leave_an_old_process(live, steady, agent)
    shut_out += steady.connect_all("127.0.8.8")

    # The two Ingresses share a backend, so only what each request asked for tells their streams apart.
    with applied(live):
        live.consul.delete(*sibling)
    assert twin.works()
    eventually(lambda: not twin.works())
    assert working(shut_out + admitted) == [True] * 12

    live.publish(*steady.routes(source_ranges=("127.0.0.1/32",)).values())
    eventually(lambda: not any(each.works() for each in shut_out if not isinstance(each, Udp)))
    assert working(shut_out + admitted) == [False] * 8 + [True] * 4

    admitted += steady.connect_all()
    routes = steady.routes()
    closed = {"host": steady.host(WebSocket), "blocked": True}
    live.publish(ingress_to("steady/chat", _backend_of(steady, "chat"), closed))
    for kind in routes.keys() - {WebSocket}:
        live.consul.delete(*routes[kind])
    eventually(lambda: not any(each.works() for each in admitted if not isinstance(each, Udp)))
    assert working(admitted) == [False] * 8
    for connection in (twin, *shut_out, *admitted):
        connection.close()
    eventually(lambda: metric(agent, "old_processes") == 0)


@pytest.mark.parametrize("change_of_route", ["narrowed", "closed", "guarded", "none"])
def test_an_http2_client_that_stays_with_an_old_process_gets_no_more_than_it_may(live, steady, change_of_route):
    agent = start(live, "--close-after", "0")
    client = steady.connect(Grpc, "127.0.8.8")
    leave_an_old_process(live, steady, agent)
    assert client.calls_again()
    host, backend = steady.host(Grpc), _backend_of(steady, "rpc", http2=True)
    changes = {
        "narrowed": steady.routes(source_ranges=("127.0.0.1/32",))[Grpc],
        "closed": ingress_to("steady/rpc", backend, {"host": host, "blocked": True}, "other.test"),
        "guarded": ingress_to("steady/rpc", backend, host, {"host": host, "path": "/echo.Echo", "blocked": True}),
        "none": ingress_to("steady/rpc", backend.model_copy(update={"connect_timeout": 9}), host),
    }
    change(live, changes[change_of_route])
    if change_of_route == "none":
        throughout(client.calls_again, 1)
    else:
        eventually(lambda: not client.calls_again())


def _backend_of(tenant, name, **fields):
    nodes = {"group": "all", "node_port": tenant.node_port, "read_timeout": 3600}
    return Backend(service=f"{tenant.namespace}/{name}", **nodes, **fields)


def _websocket(live, host):
    return contextlib.closing(WebSocket(live.http, host))


def test_a_udp_session_is_undisturbed_by_other_routes_and_ends_with_its_server(live):
    server = live.serve(StreamServer(NODES, free_port()))
    tenant = Tenant(live, "steady", server.port)
    live.publish(live.cluster(), tenant.routes()[Udp])
    agent = start(live)
    session = tenant.connect(Udp)
    change(live, service_route("other/game", udp(free_port()), on_pods("other/game", server.port, [NODE])))
    eventually(lambda: len(agent.children("nginx")) == 2)
    bound, peer = server.udp_peers[session.name]
    bound.sendto(b"unasked", peer)
    assert session.socket.recv(100) == b"unasked"

    for nodes, expected in ((NODES[:2], True), (NODES[:3], True), (NODES[1:], False)):
        before = set(agent.children("nginx"))
        change(live, group(*nodes))
        eventually(lambda before=before: set(agent.children("nginx")) - before)
        assert session.works() is expected


def test_a_restart_as_systemd_makes_it_cuts_nothing(live, steady):
    unit = configparser.ConfigParser(strict=False, interpolation=None)
    unit.read(UNIT)
    assert unit["Service"]["KillMode"] == "process"  # so only the agent gets the signal
    options = ["--close-after", "1", "--access-log", live.folder / "access.log"]
    agent = start(live, *options)
    held = leave_an_old_process(live, steady, agent)
    late = Tenant(live, "late", steady.node_port)
    for values in late.routes(denied_ranges=("10.0.0.0/8",)).values():
        change(live, values)
    eventually(lambda: len(agent.children("nginx")) == 2)
    doomed = late.connect_all()
    programs = {*agent.children("haproxy"), *agent.children("nginx")}

    with never_failing(lambda: live.get(late.host(WebSocket))):
        for number in (getattr(signal, unit["Service"]["RestartKillSignal"]), signal.SIGKILL):
            held += steady.connect_all()
            agent.process.send_signal(number)
            agent.process.wait(30)
            held += steady.connect_all()
            agent = live.agent("--grace", "0", *options).ready()
            throughout(lambda every=held + doomed: all(working(every)), 1.5)

    # The new agent closes what loses access in the first one's processes, logs it, and ends them when it is stopped.
    for values in late.routes().values():
        live.consul.delete(*values)
    eventually(lambda: not any(working(doomed)))
    assert all(working(held))
    eventually(lambda: [each for each in entries(live.folder / "access.log") if each["object"] == "Service/late/db"])
    for connection in held:
        connection.close()
    assert agent.stop() == 0
    assert programs.isdisjoint([*running("haproxy"), *running("nginx")])
    assert "Traceback" not in agent.log
