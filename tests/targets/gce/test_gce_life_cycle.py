"""The real engine and provider binary, against a stand-in that holds them to Google's discovery document."""

import json

import pytest

from tests.builders import PREFIX, endpoint_slice, ingress, key_of, pod, service
from tests.clouds.compute_api import ComputeApi
from tests.clouds.installed import installed, provider_binary
from tests.clouds.planned import NGINX, apps, cloud_node, example
from tests.clouds.world import isolated_world
from tests.sync.helpers import Replica

pytestmark = [pytest.mark.root, pytest.mark.slow, pytest.mark.timeout(1500)]

CERTIFICATE = "projects/example-project/global/sslCertificates/example-net"
TLS = [{"hosts": ["shop.test"]}]


@pytest.fixture
def world(tmp_path):
    installed("discovery"), installed("providers")
    with isolated_world(tmp_path) as world:
        yield world


def served_ports(resources, endpoints):
    """The ports behind each path of the HTTPS map that forwards."""

    def at(link):
        return link[link.index("projects/") :]

    url_map = next(each for path, each in resources.items() if "/urlMaps/" in path and "https" in path)
    rules = (rule for matcher in url_map["pathMatchers"] for rule in matcher["routeRules"] if "service" in rule)
    return {
        rule["matchRules"][-1]["prefixMatch"]: {
            endpoint["port"]
            for backend in resources[at(rule["service"])].get("backends", ())
            for endpoint in endpoints.get(at(backend["group"]), ())
        }
        for rule in rules
    }


def open_ports(resources):
    rules = (each for path, each in resources.items() if "/firewalls/" in path)
    return {int(port) for rule in rules for port in rule["allowed"][0]["ports"]}


def test_life_cycle(world):
    kube = world.kube
    api = world.closing.enter_context(ComputeApi(installed("discovery") / "compute.v1.json"))
    api.resources[CERTIFICATE] = {"name": "example-net"}
    variables = {
        "GOOGLE_COMPUTE_CUSTOM_ENDPOINT": f"{api.url}/compute/v1/",
        "GOOGLE_OAUTH_ACCESS_TOKEN": "dummy-token",
        "HTTPS_PROXY": api.url,
    }
    stack = world.stack(example("gce") | {"gcp:pollInterval": "20ms"}, "gcp", provider_binary("google"), variables)
    host = {"load-balancer-class": "edge", "load-balancer-dns-name": "admin.test", "load-balancer-listen-port": "8080"}
    notes = {f"{NGINX}ssl-redirect": "true", f"{NGINX}affinity": "cookie"}
    paths = [("shop.test", "/", "web"), ("shop.test", "/api", "api")]
    pods = service("shop/api", exported=False, type="ClusterIP", selector={"app": "api"})
    pods["spec"]["ports"][0]["targetPort"] = 8080
    kube.apply(
        cloud_node("gce", "one", "10.0.0.1"),
        *apps(["web", "docs"]),
        pods,
        pod("shop/api", {"app": "api"}, {"path": "/ready", "port": 8080}),
        endpoint_slice("shop/api", 8080, ("10.8.0.5", "one")),
        ingress("shop/web", *paths, annotations=notes, tls=TLS),
        service("shop/admin", 30100, host, type="LoadBalancer", loadBalancerSourceRanges=["192.0.2.0/24"]),
    )

    def in_zone(letter):
        listed = (each for path, group in list(api.endpoints.items()) if f"west1-{letter}" in path for each in group)
        return sorted((each["instance"], each["port"]) for each in listed)

    assert "gcp:compute:URLMap" in stack.preview().output and not api.writes
    assert "unset it" in stack.up(check=False, env={"PULUMI_SKIP_CHECKPOINTS": "true"}).output and not api.writes
    stack.up()
    (address,) = (each["address"] for each in api.all("addresses").values())
    assert [each["ip"] for each in world.status("Ingress", "shop/web")] == [address]
    assert {each["portRange"] for each in api.all("forwardingRules").values()} == {"80-80", "443-443", "8080-8080"}
    assert served_ports(api.resources, api.endpoints) == {"/": {30000}, "/api/": {8080}}
    assert open_ports(api.resources) == {30000, 8080, 30100}
    assert [each["name"] for each in api.all("backendServices").values() if "admin" in each.get("securityPolicy", "")]
    assert "dummy-token" not in json.dumps(stack.state())

    # No change.
    api.writes.clear()
    stack.up("--expect-no-changes")
    assert "Nothing to do" in stack.cli("sync").output
    assert api.writes == []

    # `watch` adds a node, in another zone. While the cloud hangs, new keys still reach Consul.
    api.answering.clear()
    watch = Replica(stack, "--write-through")
    kube.apply(cloud_node("gce", "two", "10.0.0.2", zone="c"))
    watch.until(api.kept_waiting.is_set, 300)
    kube.apply(service("shop/late", 30200))
    watch.until(lambda: key_of("shop-late") in world.consul.values())
    api.answering.set()
    watch.until(lambda: len(in_zone("c")) == 2, 300)
    watch.stop()
    assert in_zone("c") == [("two", 30000), ("two", 30100)]

    # A cloud that refuses does not hold up Consul.
    api.history.clear()
    api.refuse = "/healthChecks/.*docs"
    kube.apply(ingress("shop/web", paths[0], ("shop.test", "/api", "docs"), annotations=notes, tls=TLS))
    assert stack.up(check=False).returncode
    assert "docs" in world.consul.values()[f"{PREFIX}/balancers/edge/prod/routes/ingress/shop/web"]
    assert all("is refused for this test" in each for each in api.refusals)
    api.refuse, api.refusals = None, []

    # Change a rule, and remove a port. At every step each path has servers, and the firewall is open to them.
    kube.delete("Service", "admin", "shop")
    stack.cli("sync")
    for resources, endpoints in api.history:
        served = served_ports(resources, endpoints)
        assert served.keys() == {"/", "/api/"} and all(
            ports and ports <= open_ports(resources) for ports in served.values()
        )
    assert served_ports(api.resources, api.endpoints) == {"/": {30000}, "/api/": {30001}}
    assert open_ports(api.resources) == {30000, 30001}
    assert len(api.all("forwardingRules")) == 2 and not api.all("securityPolicies")
    assert [each["address"] for each in api.all("addresses").values()] == [address]
    assert "Nothing to do" in stack.cli("sync").output

    stack.destroy()
    assert list(api.resources) == [CERTIFICATE] and api.refusals == []
