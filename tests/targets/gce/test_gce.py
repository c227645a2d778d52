"""GCE's resources, from the planner alone."""

import pytest

from tests.builders import endpoint_slice, ingress, load_balancer, node, pod, service
from tests.clouds.compute_api import Discovery, Refused
from tests.clouds.installed import installed
from tests.clouds.planned import NGINX, apps, cloud_node, planned
from tests.clouds.readers import gce, gce_route_rule

APPS = apps(["web", "api"])
SHOP = ingress("shop/web", ("shop.test", "/", "web"))


def test_pods_are_grouped_by_their_nodes_zones_and_checked_like_their_probe():
    web = service("shop/web", exported=False, type="ClusterIP", selector={"app": "web"})
    web["spec"]["ports"][0]["targetPort"] = 8080
    probed = pod("shop/web", {"app": "web"}, {"path": "/ready", "port": 8080})
    probed["spec"]["containers"][0]["readinessProbe"] |= {"periodSeconds": 4, "timeoutSeconds": 9}
    slices = endpoint_slice("shop/web", 8080, ("10.8.0.1", "one"), ("10.8.1.1", "two"))
    nodes = [cloud_node("gce", "one", "10.0.0.1"), cloud_node("gce", "two", "10.0.0.2", "c")]
    result = planned("gce", [SHOP, web, probed, slices], nodes=nodes)
    assert {each.inputs["zone"]: each.inputs["networkEndpoints"] for each in result.all("NetworkEndpointList")} == {
        "europe-west1-b": [{"instance": "one", "ipAddress": "10.8.0.1", "port": 8080}],
        "europe-west1-c": [{"instance": "two", "ipAddress": "10.8.1.1", "port": 8080}],
    }
    check = result.one("HealthCheck").inputs
    assert check["httpHealthCheck"] == {"portSpecification": "USE_SERVING_PORT", "requestPath": "/ready"}
    assert check["timeoutSec"] <= check["checkIntervalSec"]


def test_a_move_from_nodes_to_pods_fills_a_new_group_behind_the_same_backend_service():
    objects = [SHOP, service("shop/web", 30500, exported=False), endpoint_slice("shop/web", 8080, ("10.8.0.1", "one"))]
    nodes, pods = planned("gce", objects), planned("gce", objects, backends="pods")
    assert nodes.one("NetworkEndpointGroup").id != pods.one("NetworkEndpointGroup").id
    (before,), (after,) = ([each for each in it.all("BackendService") if "web" in each.name] for it in (nodes, pods))
    assert before.id == after.id and pods.one("NetworkEndpointList").id in pods.before(after)


def test_the_firewall_opens_exactly_the_ports_in_use():
    local = service(
        "shop/web", 30500, exported=False, type="LoadBalancer", externalTrafficPolicy="Local", healthCheckNodePort=30999
    )
    login = ingress("shop/login", ("login.test", "/", "api"), annotations={f"{NGINX}auth-type": "basic"})
    firewall = planned("gce", [SHOP, login, local, APPS[1]]).one("Firewall").inputs
    assert firewall["allows"] == [{"protocol": "tcp", "ports": ["30500", "30999"]}]
    assert (firewall["sourceRanges"], firewall["targetTags"]) == (["130.211.0.0/22", "35.191.0.0/16"], ["prod-node"])
    assert not planned("gce", []).all("Firewall")  # with no ports, a rule would open them all


def test_a_node_that_is_no_instance_is_left_out_with_a_finding():
    stranger = node("two", "10.0.0.2", providerID="aws:///eu-west-1a/i-1")
    some = planned("gce", [SHOP, *APPS], nodes=[cloud_node("gce", "one", "10.0.0.1"), stranger])
    assert "gets no traffic at two" in some.warnings["Ingress/shop/web"] and gce(some, "shop.test", "/") == 30000
    assert "providerID" in planned("gce", [SHOP, *APPS], nodes=[stranger]).errors["Ingress/shop/web"]


def test_a_tenant_gets_only_the_certificates_that_the_balancer_lists():
    notes = {"ingress.gcp.kubernetes.io/pre-shared-cert": "example-net,other-teams"}
    result = planned("gce", [ingress("shop/web", ("shop.test", "/", "web"), annotations=notes), *APPS])
    assert result.one("TargetHttpsProxy").inputs["sslCertificates"] == [
        "projects/example-project/global/sslCertificates/example-net"
    ]
    assert "other-teams is not served" in result.warnings["Ingress/shop/web"]
    assert gce(result, "shop.test", "/", 443) == 30000


def test_a_canary_takes_its_share_but_is_no_way_around_an_allow_list():
    canary = ingress(
        "shop/next", ("shop.test", "/", "api"), annotations={f"{NGINX}canary": "true", f"{NGINX}canary-weight": "10"}
    )
    shares = gce_route_rule(planned("gce", [SHOP, canary, *APPS]), "shop.test", "/")["routeAction"]
    assert {each["backendService"].resource.name: each["weight"] for each in shares["weightedBackendServices"]} == {
        "edge/ingress/shop/web/web.80": 90,
        "edge/ingress/shop/next/api.80": 10,
    }
    listed = ingress(
        "shop/web", ("shop.test", "/", "web"), annotations={f"{NGINX}allowlist-source-range": "192.0.2.0/24"}
    )
    result = planned("gce", [listed, canary, *APPS])
    assert gce(result, "shop.test", "/") == 403 and "gets no requests" in result.errors["Ingress/shop/next"]


def test_many_ranges_are_split_among_cloud_armors_rules():
    ranges = ",".join(f"192.0.2.{number}/32" for number in range(25))
    listed = ingress("shop/web", ("shop.test", "/", "web"), annotations={f"{NGINX}allowlist-source-range": ranges})
    result = planned("gce", [listed, *APPS])
    assert [len(each["match"]["config"]["srcIpRanges"]) for each in result.one("SecurityPolicy").inputs["rules"]] == [
        10,
        10,
        5,
        1,
    ]
    assert [gce(result, "shop.test", "/", client=f"192.0.2.{number}") for number in (0, 24, 25)] == [30000, 30000, 403]


def test_a_reserved_address_is_used_and_not_owned():
    result = planned("gce", [SHOP, *APPS], address="203.0.113.7")
    assert not result.all("GlobalAddress") and result.one("GlobalForwardingRule").inputs["ipAddress"] == "203.0.113.7"
    assert result.built.allocated["Ingress/shop/web"].address == result.one("GlobalForwardingRule").output("ipAddress")


def test_what_google_would_refuse_is_a_finding():
    host = service("shop/odd", 30500, {"load-balancer-class": "edge", "load-balancer-dns-name": "a_b.test"})
    paths = [("big.test", f"/{number:0900}", "web") for number in range(240)]
    large = [ingress(f"shop/big{n}", *((f"{n}.{h}", p, s) for h, p, s in paths)) for n in range(3)]
    errors = planned("gce", [host, load_balancer("shop/db", 30501), *large, *APPS]).errors
    assert (
        "takes no host such as 'a_b.test'" in errors["Service/shop/odd"] and "TCP listener" in errors["Service/shop/db"]
    )
    assert "Google refuses one of over 1000000" in errors["Balancer/edge"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "body",
    [{"nmae": "a"}, {"name": "Upper"}, {"protocol": "GOPHER"}, {"timeoutSec": "1"}, {"backends": [{"grup": ""}]}],
)
def test_the_stand_in_refuses_what_the_discovery_document_does(body):
    discovery = Discovery(installed("discovery") / "compute.v1.json")
    method = discovery.method("POST", "projects/example-project/global/backendServices")
    assert discovery.checked(method["request"], {"timeout_sec": 1}, "") == {"timeoutSec": 1}
    with pytest.raises(Refused):
        discovery.checked(method["request"], body, "")
