"""Two hosts behind a BIRD router, and what the agent accepts as its BGP options."""

import contextlib
import itertools
import os
import re
import signal
import socket
import subprocess
import time
from types import SimpleNamespace

import pytest

from exporter.agent.bgp import bgp_options, bird_config, check_bgp, read_password
from exporter.agent.host import PeerPath, holding_back_connections, path_to
from exporter.agent.runtime_api import serving_pid
from exporter.errors import ExporterError
from tests.agent.routes import metric, never_failing
from tests.rig.balancer import Rig, route, route_key, running, tcp, udp
from tests.rig.namespaces import Lan, Namespace
from tests.rig.routers import NODE_PORT, OFFERED, PASSWORD, ROUTER, ROUTER6, Host, Router
from tests.rig.servers import UdpApp, ask_udp, eventually, throughout
from tests.sandbox import ConsulServer

VIP, LEASE6 = "198.51.100.10", "2001:db8:1::10"
ABSENT = "192.0.2.2"
BOTH = {11, 12}


@pytest.fixture(scope="module")
def _network(tmp_path_factory):
    """The first host has one session for both IP versions. The second has one for each, and a peer that is absent."""
    folder = tmp_path_factory.mktemp("bgp")
    with ConsulServer(folder / "consul") as consul, Rig(folder, consul) as rig:
        rig.http = (VIP, 80)
        rig.publish(rig.cluster(nodes=[ROUTER]), route("web", NODE_PORT))
        rig.publish(route("lease", NODE_PORT, listener=tcp(80, LEASE6)))
        # A busy machine must not pass for a cut link, so the router asks for a slow BFD.
        router = Router(rig, {"192.0.2.11": 64501, "192.0.2.12": 64501, "2001:db8::12": 64501}, bfd_milliseconds=700)
        first = Host(rig, router, 11, "--bgp-asn", "64501", "--bgp-peer", f"{ROUTER},64500")
        peers = (f"--bgp-peer={address},64500" for address in (ROUTER, ROUTER6, ABSENT))
        second = Host(rig, router, 12, "--bgp-asn", "64501", *peers)
        yield SimpleNamespace(rig=rig, router=router, first=first, second=second)


@pytest.fixture
def network(_network):
    for host in (_network.first, _network.second):
        host.ready()
    routed_to(_network, BOTH)
    return _network


def routed_to(network, hosts, seconds=20):
    eventually(lambda: network.router.next_hops(VIP) == network.router.next_hops(LEASE6) == hosts, seconds)


def carried_by(network, hosts):
    routed_to(network, hosts)
    assert network.router.carriers(VIP) == network.router.carriers(LEASE6) == hosts


def bird_of(host):
    return [pid for pid in running("bird") if host.folder.samefile(f"/proc/{pid}/cwd")]


@pytest.mark.root
def test_both_hosts_carry_requests_and_take_no_route(network):
    carried_by(network, BOTH)
    assert OFFERED not in network.first.network.ip("route show table all")
    command = ["birdc", "-s", "bird.ctl", "show protocols all peer_192_0_2_1"]
    shown = subprocess.run(command, cwd=network.first.folder, capture_output=True, text=True).stdout
    assert re.search(r"Routes: +0 imported, 1 exported", shown), shown
    assert re.search(r"Import updates: +1 +0 +1 ", shown), shown  # one was received, and one was filtered


@pytest.mark.root
def test_the_page_and_the_metrics_show_each_session_and_nothing_holds_the_password(network):
    host = network.second
    eventually(lambda: host.bgp()["announced"] == [VIP, LEASE6])
    with host.network.entered():
        for name in ("bgp_session_up", "bgp_bfd_up"):
            assert [metric(host.agent, name, peer=peer) for peer in (ROUTER, ROUTER6, ABSENT)] == [1, 1, 0]
        assert metric(host.agent, "bgp_announced_addresses") == 2
    problems, _, rest = host.get("/").text.partition("<h2>BGP")
    assert (f"BGP peer {ABSENT}" in problems, f"BGP peer {ROUTER}<" in problems) == (True, False)
    assert "established, with BFD" in rest

    texts = [host.agent.log, *(host.get(path).text for path in ("/", "/status", "/health.json", "/metrics"))]
    texts += [path.read_text(errors="replace") for path in host.folder.rglob("*") if path.is_file()]
    assert not any("s3cret" in text for text in texts)


@pytest.mark.root
def test_an_address_is_announced_only_while_it_has_a_port_that_the_host_can_bind(network):
    rig, router, first = network.rig, network.router, network.first
    lease, dns, dns6 = "198.51.100.11", "198.51.100.12", "2001:db8:1::12"
    with router.entered():
        server = UdpApp("dns", ROUTER, NODE_PORT)
    rig.serve(server)
    with first.network.entered():
        squatter = socket.socket()
    # On every address it would be the host's own daemon, which keeps its port after it has closed.
    squatter.setsockopt(socket.SOL_IP, socket.IP_TRANSPARENT, 1)
    squatter.bind((lease, 81))
    squatter.listen()
    new = {"new": tcp(81, lease), "dns": udp(53, dns), "dns6": udp(53, dns6)}
    with squatter:
        rig.publish(*(route(name, NODE_PORT, listener=listener) for name, listener in new.items()))
        eventually(lambda: [router.next_hops(address) for address in (lease, dns, dns6)] == [{12}, BOTH, BOTH])
        assert lease not in first.local_addresses()
    with router.entered():
        assert {ask_udp((address, 53), timeout=5) for address in (dns, dns6) * 5} == {"dns"}
    eventually(lambda: router.next_hops(lease) == BOTH)

    for name in new:
        rig.consul.delete(route_key(name))
    eventually(lambda: not any(map(router.next_hops, (lease, dns, dns6))))
    eventually(lambda: first.local_addresses() == {VIP, LEASE6})


@pytest.mark.root
@pytest.mark.parametrize("fault", [Host.haproxy_killed, Host.link_cut])
def test_the_other_host_takes_all_the_traffic(network, fault):
    with fault(network.first):
        routed_to(network, {12}, seconds=15)  # half of BGP's own hold time
        carried_by(network, {12})
        eventually(lambda: network.first.get("/healthz").status == 503)
    carried_by(network, BOTH)


@pytest.mark.root
def test_a_drain_fails_no_request(network):
    router, first = network.router, network.first
    addresses = itertools.cycle([VIP, LEASE6])

    def late_body():
        """Only what the client sends goes through the router, so the request must be slow, and not the answer."""
        time.sleep(0.8)  # longer than a drain waits for an idle connection
        yield b"late"

    def slow_request():
        return router.get(next(addresses), method="POST", body=late_body(), headers={"Content-Length": "4"}, timeout=20)

    with never_failing(slow_request, clients=12) as answers:
        eventually(lambda: {answer.client for answer in answers} == {"192.0.2.11", "192.0.2.12"})
        with first.agent_stopped():
            carried_by(network, {12})
            assert first.agent.process.wait(30) == 0
            assert (first.local_addresses(), bird_of(first)) == (set(), [])
        routed_to(network, {12})
    assert "withdrawing at once" not in first.agent.log


@pytest.mark.root
def test_a_connection_that_never_ends_does_not_keep_a_draining_host_announced(network):
    clients = [network.router.connect(LEASE6) for _ in range(30)]
    time.sleep(5)  # Until then they may be requests, which get more time.
    with network.first.agent_stopped():
        routed_to(network, {12})
        assert network.first.agent.process.poll() is None
        assert "only connections that are idle or last long are left" in network.first.agent.log
        os.kill(network.first.agent.children("haproxy")[0], signal.SIGTERM)  # to spare the wait
    for client in clients:
        client.close()


@contextlib.contextmanager
def undisturbed(network):
    """The first host keeps its BIRD, and no request or open connection fails."""
    router, before = network.router, bird_of(network.first)
    with contextlib.ExitStack() as held:
        clients = [held.enter_context(router.connect(LEASE6)) for _ in range(30)]
        with never_failing(lambda: router.get(VIP)):
            yield
        for client in clients:
            client.sendall(b"GET / HTTP/1.0\r\nHost: web.test\r\n\r\n")
            assert b" 200 " in client.recv(100)
    assert bird_of(network.first) == before


@pytest.mark.root
def test_a_restart_as_systemd_makes_it_moves_no_connection_even_if_the_new_haproxy_cannot_start(network):
    first = network.first
    with undisturbed(network):
        first.restart()
        first.ready()
        with first.haproxy_broken():
            first.restart()
            eventually(lambda: "haproxy -c refuses" in first.agent.log)
            throughout(lambda: network.router.next_hops(VIP) == BOTH, 1)
        first.ready()


@pytest.mark.root
def test_a_reload_that_fails_after_it_has_taken_the_admin_socket_withdraws_nothing(network):
    admin, kept = network.first.folder / "admin.sock", network.first.folder / "kept.sock"
    with undisturbed(network):
        admin.rename(kept)
        time.sleep(0.4)
        kept.rename(admin)
        throughout(lambda: network.router.next_hops(VIP) == BOTH, 0.5)


@pytest.mark.root
def test_a_restarted_agent_keeps_the_sessions_and_a_killed_one_attracts_nothing(network):
    first = network.first
    before = bird_of(first)
    first.agent.process.kill()
    first.agent.process.wait()
    first.start()
    first.ready()
    throughout(lambda: network.router.next_hops(VIP) == BOTH, 1)
    assert bird_of(first) == before

    first.agent.process.kill()
    first.agent.process.wait()
    os.kill(serving_pid(first.folder), signal.SIGKILL)
    routed_to(network, {12}, seconds=8)  # before the agent's absence would do it
    eventually(lambda: not first.local_addresses())
    first.start()
    first.ready()

    first.agent.process.kill()
    first.agent.process.wait()
    carried_by(network, {12})
    assert serving_pid(first.folder)
    first.start()


@pytest.mark.root
def test_bird_ends_with_its_guard_and_is_started_again(network):
    [before] = bird_of(network.second)
    with open(f"/proc/{before}/stat") as stat:
        os.kill(int(stat.read().split()[3]), signal.SIGKILL)
    eventually(lambda: before not in running("bird"))
    eventually(lambda: bird_of(network.second))
    carried_by(network, BOTH)


@pytest.mark.root
def test_a_new_password_takes_effect(network):
    network.first.password_file.write_text("another")
    routed_to(network, {12})
    eventually(lambda: network.first.get("/healthz").text == "no BGP session is established\n")
    network.first.password_file.write_text(PASSWORD)
    routed_to(network, BOTH)


@pytest.mark.root
def test_a_peer_behind_a_gateway_gets_a_multihop_session(rig):
    host, far = Lan(rig).host(11), "203.0.113.1"
    with host.entered():
        assert (path_to(far), path_to("192.0.2.11")) == (None, None)
    host.ip(f"route add default via {ROUTER}")
    with host.entered():
        paths = {peer: path_to(peer) for peer in (far, ROUTER6)}
    assert paths == {far: PeerPath("192.0.2.11", False), ROUTER6: PeerPath("2001:db8::11", True)}
    for peers in ([f"{far},64500", f"{ROUTER6},4200000000"], [f"{ROUTER6},64501"]):
        config = bird_config(bgp_options("64501", peers, None, True).settings, paths, [VIP, LEASE6], None)
        assert ("multihop;" in config) == (len(peers) == 2)
        subprocess.run(["bird", "-p", "-c", "/dev/stdin"], input=config, text=True, check=True)


@pytest.mark.parametrize(
    ("asn", "peers", "message"),
    [
        (None, ["192.0.2.1,64500"], "needs --bgp-asn"),
        ("64501", [], "a --bgp-peer for each router"),
        ("0", ["192.0.2.1,64500"], "--bgp-asn: cannot use '0'"),
        ("1.10", ["192.0.2.1,64500"], "in digits alone"),
        ("64501", ["192.0.2.1"], "write ADDRESS,ASN"),
        ("64501", ["192.0.2.1,4294967295"], "from 1 to 4294967294"),
        ("64501", ["router.test,64500"], "one IPv4 or IPv6 address"),
        ("64501", ["fe80::1,64500"], "link-local"),
        ("64501", ["2001:db8::1,64500", "2001:DB8:0::1, 64502"], "2001:db8::1 is listed twice"),
    ],
)
def test_bad_options_are_named(asn, peers, message):
    with pytest.raises(ExporterError, match=message):
        bgp_options(asn, peers, None, False)


def test_bgp_goes_with_neither_vrrp_nor_another_haproxy():
    options = bgp_options("64501", ["192.0.2.1,64500"], None, False)
    with pytest.raises(ExporterError, match="choose one"):
        check_bgp(options, uses_vrrp=True, runs_programs=True)
    with pytest.raises(ExporterError, match="leave out --once"):
        check_bgp(options, uses_vrrp=False, runs_programs=False)


def test_a_password_is_read_as_editors_save_it_and_a_bad_one_is_not_quoted(tmp_path):
    file = tmp_path / "password"
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        file.write_bytes("s3cret wörd\r\n".encode(encoding))
        assert read_password(file) == "s3cret wörd"
    for bad in (b"\n", b's3cret"; import all; #', b"s3cret\nmore", b"s3cret" * 14, b"s3cret\xff"):
        file.write_bytes(bad)
        with pytest.raises(ExporterError, match="--bgp-password-file") as raised:
            read_password(file)
        assert "s3cret" not in str(raised.value)


@pytest.mark.root
def test_every_port_of_a_large_balancer_holds_new_connections_back(rig):
    """HAProxy needs three messages to hand over so many sockets."""
    ports = range(1000, 1600)
    routes = [route(f"s{port}", 30000 + port, listener=tcp(port)) for port in ports]
    with Namespace(rig).entered():
        rig.haproxy(rig.cluster(), *routes, runtime=rig.folder)
        eventually(lambda: serving_pid(rig.folder))
        with holding_back_connections([rig.folder]):
            assert serving_pid(rig.folder)
            for port in (ports[0], ports[300], ports[-1]):
                with pytest.raises(TimeoutError):
                    socket.create_connection(("127.0.0.1", port), timeout=0.1)
