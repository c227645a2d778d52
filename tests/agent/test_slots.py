"""No one client or namespace can take all of a balancer's connections."""

import contextlib
import socket
import ssl

import pytest

from exporter.agent.nginx import UdpProxy
from exporter.haproxy.rendering import render_balancer
from exporter.haproxy.slots import StickyCounters, udp_limits
from exporter.haproxy.templating import Overrides
from tests.agent.routes import metric
from tests.builders import PREFIX
from tests.rig.balancer import NODE, ingress_route, route, rule, tcp, udp
from tests.rig.servers import Echo, UdpApp, ask_udp, eventually
from tests.sandbox import free_port

SLOTS = 100
PROXY = "127.0.5.5"
SMALL = f"{{% block global %}}maxconn {SLOTS}{{% endblock %}}"


def one_client(_number):
    return "127.0.7.1"


def many_clients(number):
    return f"127.0.7.{number % 200 + 1}"


def echoes(connection):
    connection.sendall(b"?")
    return connection.recv(1) == b"?"


def asking(host, pause=0):
    """The application sends its headers at once, and its body after the pause."""

    def is_answered(connection):
        connection.sendall(f"GET / HTTP/1.1\r\nHost: {host}\r\nX-Pause: {pause}\r\n\r\n".encode())
        return connection.recv(4096).startswith(b"HTTP/1.1 200")

    return is_answered


def hold(stack, places, client_of, is_served, most=SLOTS, tls_host=None):
    """Opens connections until one is refused. Gives their number."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    for number in range(most):
        try:
            connection = socket.create_connection(places[number % len(places)], 20, (client_of(number), 0))
            connection = context.wrap_socket(connection, server_hostname=tls_host) if tls_host else connection
            if not is_served(stack.enter_context(connection)):
                return number
        except (ConnectionError, ssl.SSLError):
            return number
    return most


def tenants(rig, **settings):
    """The namespace shop has two TCP ports and two hosts, and blog has one host. Gives the values, and the ports."""
    web, echo = rig.app("web"), rig.serve(Echo(NODE, free_port()))
    ports = [("127.0.0.1", free_port()) for _ in range(2)]
    values = rig.cluster(**settings)
    for name, place in zip(("db", "cache"), ports, strict=True):
        values |= route(name, echo.port, listener=tcp(place[1]))
    for namespace, name in (("shop", "one"), ("shop", "two"), ("blog", "blog")):
        fields = {"namespace": namespace, "backends": {name: web.port}, "protocols": ("http", "https")}
        values |= ingress_route(name, rule(name, f"{name}.test"), **fields)
    return values, ports


def test_a_namespace_gets_most_of_the_slots_and_never_all(rig):
    values, ports = tenants(rig)
    rig.haproxy(values, templates=rig.templates(small=SMALL))
    with contextlib.ExitStack() as held:
        assert hold(held, ports, many_clients, echoes) == 90
        assert hold(held, [rig.http], many_clients, asking("one.test", 60)) <= SLOTS // 32
        assert rig.get("blog.test").status == 200
    eventually(lambda: rig.get("one.test").status == 200)
    with contextlib.ExitStack() as held:
        assert hold(held, [rig.http], many_clients, asking("one.test", 60), most=50) == 50
        assert 40 <= hold(held, [rig.http], many_clients, asking("two.test", 60)) <= 44
        assert rig.get("blog.test").status == 200


def test_a_namespaces_services_and_ingresses_have_one_limit(rig):
    values, _ = tenants(rig)
    web = rig.app("plain")
    values |= route("plain", web.port) | route("listed", web.port, source_ranges=("127.0.0.0/8",))
    rig.haproxy(values, templates=rig.templates(small=SMALL))
    with contextlib.ExitStack() as held:
        assert hold(held, [rig.http], many_clients, asking("listed.test", 60), most=30) == 30
        assert hold(held, [rig.http], many_clients, asking("plain.test", 60)) == 60
        assert hold(held, [rig.http], many_clients, asking("one.test", 60)) <= SLOTS // 32
        assert rig.get("blog.test").status == 200


def test_a_client_leaves_room_for_the_others_unless_it_is_a_trusted_proxy(rig):
    values, ports = tenants(rig, trusted_proxies=(f"{PROXY}/32",))
    rig.haproxy(values, templates=rig.templates(small=SMALL))
    with contextlib.ExitStack() as held:
        assert hold(held, ports, one_client, echoes, most=30) == 30
        assert hold(held, [rig.http], one_client, asking("blog.test")) == 50
        assert rig.get("blog.test").status == 200 and hold(held, ports, lambda _: NODE, echoes, most=1) == 1
    with contextlib.ExitStack() as held:
        assert hold(held, [rig.http], lambda _: PROXY, asking("blog.test"), most=95) == 95


def test_a_connection_that_takes_two_slots_counts_twice(rig):
    values, _ = tenants(rig)
    passed = rule("raw", "raw.test", passthrough=True)
    values |= ingress_route("raw", passed, protocols=("https",), backends={"raw": free_port()})
    rig.haproxy(values, templates=rig.templates(small=SMALL), certificates=rig.certificates())
    with contextlib.ExitStack() as held:
        assert hold(held, [rig.https], one_client, asking("one.test"), tls_host="one.test") == 40
    with contextlib.ExitStack() as held:
        assert 35 <= hold(held, [rig.https], many_clients, asking("one.test", 60), tls_host="one.test") <= 48
        assert rig.get("blog.test", tls=True).status == 200


def test_the_agent_shares_out_what_the_others_leave_and_warns(live):
    values, ports = tenants(live)
    live.publish(values)
    agent = live.agent("--templates", live.templates(small=SMALL)).ready()
    with contextlib.ExitStack() as held:
        assert hold(held, [live.http], many_clients, asking("blog.test"), most=40) == 40
        eventually(lambda: metric(agent, "connections") == 40)
        assert (metric(agent, "connection_limit"), metric(agent, "connection_limits_reached")) == (SLOTS, 0)
        assert 40 <= (taken := hold(held, ports, many_clients, echoes)) <= 54
        assert live.get("blog.test").status == 200
        eventually(lambda: agent.warned("namespace shop has reached its share of the balancer's connections"))
        assert metric(agent, "connection_limits_reached") == 1 and agent.get("/healthz").status == 200
        assert metric(agent, "route_connections", namespace="shop") == taken
    with contextlib.ExitStack() as held:
        hold(held, [live.http], one_client, asking("blog.test"))
        eventually(lambda: agent.warned("client 127.0.7.1 has reached its share"))


def test_the_limits_follow_the_open_file_limit(live):
    values, ports = tenants(live)
    live.publish(values)
    agent = live.agent(wrapper=["prlimit", "--nofile=300:300"]).ready()
    eventually(lambda: 0 < metric(agent, "connection_limit") < 150)
    slots = int(metric(agent, "connection_limit"))
    with contextlib.ExitStack() as held:
        assert 0.6 * slots < hold(held, ports, many_clients, echoes, most=slots) <= 0.9 * slots
        assert live.get("blog.test").status == 200


def test_one_client_and_one_namespace_leave_udp_sessions_for_the_others(rig, monkeypatch):
    assert udp_limits(1000).per_client > 10_000
    monkeypatch.setattr("exporter.haproxy.slots.UDP_CONNECTIONS", 203)
    rig.serve(UdpApp("dns", NODE, app_port := free_port()))
    ports = [("127.0.0.1", free_port()) for _ in range(3)]
    values = rig.cluster() | route("a", app_port, listener=udp(ports[0][1]))
    values |= route("b", app_port, listener=udp(ports[1][1]))
    ((key, value),) = route("c", app_port, listener=udp(ports[2][1])).items()
    values[key.replace("/shop/", "/blog/")] = value.replace('"shop', '"blog')
    proxy = UdpProxy(rig.folder)
    rig.callback(proxy.stop)
    assert proxy.reserve(ports) == {}
    proxy.serve(render_balancer(PREFIX, "edge", values).udp)

    def sessions(client_of):
        for number in range(SLOTS):
            client = rig.enter_context(socket.socket(type=socket.SOCK_DGRAM))
            client.bind((client_of(number), 0))
            client.settimeout(2)
            client.sendto(b"?", ports[number % 2])
            try:
                client.recv(8)
            except TimeoutError:
                return number
        return SLOTS

    assert sessions(lambda _: "127.0.8.1") == 80
    assert sessions(many_clients) == 10
    assert ask_udp(ports[2], timeout=10) == "dns"
    proxy.tend()
    assert proxy.take_limited() == {"client 127.0.8.1", "namespace shop"} and not proxy.take_limited()


@pytest.mark.parametrize(
    ("taken", "left"),
    [("", (1, 2, 0)), ("0", (1, 2, None)), ("1", (0, 2, None)), ("2", (1, 0, 0)), ("01", (None, 2, None))],
)
def test_the_operators_sticky_counters_are_left_alone(rig, taken, left):
    lines = "".join(f"http-request track-sc{number} src table clients\n" for number in taken)
    block = f"{{% block backend %}}{{% if backend.mode == 'http' %}}{lines}{{% endif %}}{{% endblock %}}"
    assert Overrides({"own.j2": block}).sticky_counters == StickyCounters(*left)
    haproxy = rig.haproxy(tenants(rig)[0], templates=rig.templates(own=block))
    assert rig.get("one.test").status == 200
    assert any("track-sc0 and track-sc1" in warning for warning in haproxy.warnings) == (left[0] is None)
