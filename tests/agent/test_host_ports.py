"""A daemon of the host that listens on every address keeps its port."""

import socket

import pytest

from exporter.agent.host import FORGET_SECONDS, HostPorts, unbindable
from exporter.haproxy.rendering import render_balancer
from tests.builders import PREFIX
from tests.rig.balancer import NODE, route, tcp, udp
from tests.rig.servers import Echo, eventually
from tests.sandbox import free_port


def daemon_on(port, kind=socket.SOCK_STREAM, address="0.0.0.0"):
    """It takes nothing that does not come over loopback."""
    daemon = socket.socket(socket.AF_INET, kind)
    daemon.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
    daemon.bind((address, port))
    if kind == socket.SOCK_STREAM:
        daemon.listen()
    return daemon


def test_it_can_restart_and_so_can_the_agent(live):
    echo, port, probe = live.serve(Echo(NODE, free_port())), free_port(), live.app("probe")
    asked = route("db", echo.port, listener=tcp(port)), route("dns", echo.port, listener=udp(port))
    live.publish(live.cluster(), *asked)
    with daemon_on(port), daemon_on(port, socket.SOCK_DGRAM):
        agent = live.agent().ready()
        for place in (f"127.0.0.1:{port} is not served for Service/shop/db", f"UDP 127.0.0.1:{port} is not served"):
            eventually(lambda place=place: agent.warned(place))
    live.publish(route("probe", probe.port))
    live.until(lambda: live.get("probe.test").name == "probe")
    assert agent.warned("another program of that host listens on this port")
    assert agent.stop() == 0
    agent = live.agent().ready()
    daemon_on(port).close()
    daemon_on(port, socket.SOCK_DGRAM).close()

    (live.folder / f"agent/host-ports/tcp4-{port}").unlink()
    live.publish(route("again", probe.port))
    eventually(lambda: f"127.0.0.1:{port}" in agent.status()["listeners"])


@pytest.fixture
def blocked_at(rig):
    """Gives the ports that are blocked at some time, if a tenant asks for `port`."""
    clock = [0]
    ports = HostPorts(rig.folder, lambda: clock[0])

    def look(seconds, port):
        clock[0] = seconds
        values = rig.cluster() | route("web", 30000) | route("db", 30001, listener=tcp(port))
        frontends = render_balancer(PREFIX, "edge", values).merged.frontends
        return {place[1] for place in ports.blocked(frontends, lambda places: unbindable(places, True))}

    return look


def test_the_port_is_free_again_once_it_has_been_unused_for_a_day(blocked_at):
    port, half = free_port(), FORGET_SECONDS // 2
    with daemon_on(port):
        assert blocked_at(0, port) == blocked_at(half, port) == {port}
    assert blocked_at(2 * half, port) == {port}
    assert blocked_at(3 * half, port) == set()


def test_a_program_that_the_balancer_replaces_keeps_nothing(rig, blocked_at):
    port = free_port()
    with daemon_on(rig.http[1]), daemon_on(port, address="127.0.0.1"):
        assert blocked_at(0, port) == {rig.http[1], port}
    assert blocked_at(1, port) == set()
