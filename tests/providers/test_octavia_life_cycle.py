"""The real engine, provider binary and Octavia API, and requests through the HAProxy file that Octavia renders."""

import subprocess

import pytest

from tests.builders import PREFIX, ingress, key_of, load_balancer, node, service
from tests.clouds.octavia_server import runnable
from tests.clouds.planned import NGINX, apps
from tests.clouds.world import isolated_world
from tests.rig.servers import App, eventually, fetch
from tests.sandbox import free_port
from tests.sandbox.processes import Child

pytestmark = [pytest.mark.root, pytest.mark.slow, pytest.mark.timeout(1500)]

NODES = ("10.0.0.1", "10.0.0.2")
NAMES = ("web", "api", "docs")
DNS_PORTS = [
    {"name": "tcp", "port": 53, "nodePort": 30053},
    {"name": "udp", "port": 53, "nodePort": 30053, "protocol": "UDP"},
]
KINDS = ("loadbalancers", "listeners", "pools", "healthmonitors", "l7policies", "floatingips")


def dns(ports, **spec):
    return load_balancer("shop/dns", None, {"load-balancer-proxy-protocol": "*"}, ports=ports, **spec)


class Amphorae:
    """Runs one rendered file at a time, on the balancer's own address."""

    def __init__(self, world, octavia):
        self.world, self.octavia, self.child = world, octavia, None
        world.closing.callback(self.stop)

    def balancer(self, word):
        return next(each for each in self.octavia.all("loadbalancers") if word in each["name"])

    def run(self, word, port, rendered=None):
        self.stop()
        balancer = self.balancer(word)
        file = self.world.dir / "haproxy.cfg"
        file.write_text(runnable(rendered or self.octavia.get(f"/rendered/{balancer['id']}")))
        self.child = Child(["haproxy", "-db", "-f", file], stdout=subprocess.DEVNULL)
        where = (balancer["vip_address"], port)
        eventually(lambda: fetch(where).status, 60)
        return where

    def stop(self):
        if self.child:
            self.child.end()


def files_of(word, history):
    """Each different file that a balancer has had."""
    return list(dict.fromkeys(text for state in history for name, text in state.items() if word in name))


@pytest.fixture
def world(tmp_path):
    with isolated_world(tmp_path, "octavia") as world:
        for network in ("10.0.0.0/24", "198.51.100.0/24"):
            world.namespace.ip(f"route add local {network} dev lo")
        for address in NODES:
            for port, name in enumerate(NAMES, 30000):
                world.closing.callback(App(f"{name}@{address[-1]}", address, port).start().stop)
            world.closing.callback(App("dns", address, 30053, proxy=True).start().stop)
        yield world


def test_life_cycle(world):
    kube = world.kube
    octavia, stack = world.octavia()
    amphorae = Amphorae(world, octavia)
    paths = [("shop.test", "/", "web"), ("shop.test", "/it's.api", "api")]
    restricted = {"loadBalancerSourceRanges": ["192.0.2.0/24", "2001:db8::/32"], "sessionAffinity": "ClientIP"}
    kube.apply(node("one", NODES[0]), *apps(NAMES), ingress("shop/web", *paths), dns(DNS_PORTS, **restricted))
    kube.apply(service("shop/exported", 30200))

    def reached(where, host, path):
        answer = fetch(where, host, path)
        return answer.name.partition("@")[0] if answer.name else answer.status

    assert "openstack:loadbalancer:Listener" in stack.preview().output and not octavia.all("loadbalancers")
    stack.up()
    addresses = {word: octavia.floating_address(word) for word in ("shared", "dns")}
    assert [each["ip"] for each in world.status("Ingress", "shop/web")] == [addresses["shared"]]
    assert [each["ip"] for each in world.status("Service", "shop/dns")] == [addresses["dns"]]
    assert key_of("shop-exported") in world.consul.values()
    assert "dummy-password" not in str(stack.state())
    listeners = {each["protocol"]: each["allowed_cidrs"] for each in octavia.all("listeners")}
    assert listeners == {"HTTP": None, "TCP": ["192.0.2.0/24"], "UDP": ["192.0.2.0/24"]}
    where = amphorae.run("shared", 80)
    wanted = {"/": "web", "/it's.api": "api", "/it's.api/x?y": "api", "/it's.apis": "web", "/it'sxapi": "web"}
    assert {path: reached(where, "Shop.test:80", path) for path in wanted} == wanted
    assert [reached(where, host, "/") for host in ("other.test", "shopxtest", "a.shop.test")] == [503] * 3
    assert fetch(amphorae.run("dns", 53), source="10.0.0.77").client == "10.0.0.77"  # by the PROXY protocol

    # No change.
    octavia.get("/history")
    stack.up("--expect-no-changes")
    assert "Nothing to do" in stack.cli("sync").output
    assert octavia.get("/history") == []

    # Add a node.
    kube.apply(node("two", NODES[1]))
    stack.cli("sync")
    where = amphorae.run("shared", 80)
    assert {fetch(where, "shop.test").name for _ in range(4)} == {"web@1", "web@2"}

    # Change a rule, remove a port, and give the Service another pool. No request goes astray at any step.
    octavia.get("/history")
    kube.apply(ingress("shop/web", paths[0], ("shop.test", "/docs", "docs")), dns(DNS_PORTS[:1]))
    # The cloud is down at first, which holds up neither a changed key nor a deleted one.
    kube.delete("Service", "exported", "shop")
    down = stack.cli("sync", check=False, env={"OS_AUTH_URL": f"http://127.0.0.1:{free_port()}/v3"})
    assert down.returncode and "connection refused" in down.output, down.output
    values = world.consul.values()
    assert "/docs" in values[f"{PREFIX}/balancers/edge/prod/routes/ingress/shop/web"]
    assert key_of("shop-exported") not in values
    stack.cli("sync")
    seen, history = [], octavia.get("/history")
    answers = [fetch(amphorae.run("dns", 53, rendered)).name for rendered in files_of("dns", history)]
    assert len(answers) > 1 and set(answers) == {"dns"}
    for rendered in files_of("shared", history):
        where = amphorae.run("shared", 80, rendered)
        seen.append([reached(where, "shop.test", path) for path in ("/", "/it's.api", "/docs")])
    assert len(seen) > 4 and seen[-1] == ["web", "web", "docs"]
    assert [set(each) for each in zip(*seen, strict=True)] == [{"web"}, {"api", "web"}, {"web", "docs"}]
    assert {each["protocol"]: each["allowed_cidrs"] for each in octavia.all("listeners")} == {"HTTP": None, "TCP": None}
    assert len(octavia.all("pools")) == 4  # web, docs, dns, and the one for unknown hosts
    assert {word: octavia.floating_address(word) for word in addresses} == addresses
    assert "Nothing to do" in stack.cli("sync").output

    # Close a path. Its other spellings close too, and no other request is lost at any step.
    octavia.get("/history")
    kube.apply(ingress("shop/admin", ("shop.test", "/admin", "web"), annotations={f"{NGINX}auth-type": "basic"}))
    kube.apply(ingress("shop/open", ("open.test", "/", "web")))
    stack.cli("sync")
    for rendered in files_of("shared", octavia.get("/history")):
        where = amphorae.run("shared", 80, rendered)
        assert [reached(where, "shop.test", path) for path in ("/", "/a/b%2Fc;d", "/docs")] == ["web", "web", "docs"]
    spelt = ["/admin", "//admin", "/./admin", "/ad%6din", "/admin;x", "/docs/../admin", "/a/%2e%2E/admin", "/\\admin"]
    assert {path: reached(where, "shop.test", path) for path in spelt} == dict.fromkeys(spelt, 503)
    assert {reached(where, host, "/") for host in ("shop.test..", "shop.test:", "shop.test.:8443")} == {"web"}
    listed = ("open.test", "shop.test:80,open.test", "open.test, shop.test")
    refused = reached(where, "a.test,b.test", "/")  # HAProxy 3 refuses such a header by itself.
    assert refused in (400, 503) and [reached(where, host, "/admin") for host in listed] == ["web", refused, refused]

    # Lost state stops a run, and a copy of the state is the way back.
    saved = world.dir / "state.json"
    stack.pulumi("stack", "export", "--file", saved)
    stack.pulumi("stack", "rm", "--force", "--yes", "--preserve-config")
    stack.pulumi("stack", "init")
    for stopped in (stack.up(check=False), stack.cli("sync", check=False)):
        assert stopped.returncode and "would build a second one on octavia" in stopped.output, stopped.output
    assert len(octavia.all("loadbalancers")) == 2
    stack.pulumi("stack", "import", "--file", saved)
    assert "Nothing to do" in stack.cli("sync").output

    stack.destroy()
    assert {kind: octavia.all(kind) for kind in KINDS} == {kind: [] for kind in KINDS}
    assert world.status("Service", "shop/dns") == []
