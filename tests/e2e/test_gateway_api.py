"""Gateway API on a real API server, with its real CRDs and the RBAC that `init` writes."""

import json
import subprocess

import pytest
import yaml

from exporter.model.settings import parse_settings
from exporter.scaffold import access
from tests.builders import PREFIX, service
from tests.controller.helpers import Replica
from tests.e2e.helpers import NODES, plan
from tests.e2e.procedures import requests_to, run_step, steps
from tests.rig.servers import eventually
from tests.sandbox import ROOT, KubeServer, Project, free_port
from tests.sources.gateways import gateway, gateway_class, reference, route

CRDS = ROOT / ".tools/conformance/crds/standard"
EDGE = {"address": "192.0.2.1", "gatewayServices": True}
SETTINGS = {"clusterId": "prod", "balancers": {"edge": EDGE}, "pools": {"edge": ["198.51.100.8/29"]}}
SITE = f"{PREFIX}/balancers/edge/prod/routes/httproute/shop/site"
THEIRS = {
    "parentRef": {"group": "gateway.networking.k8s.io", "kind": "Gateway", "name": "theirs"},
    "controllerName": "example.net/other",
    "conditions": [
        {
            "type": "Accepted",
            "status": "True",
            "reason": "Ok",
            "message": "",
            "lastTransitionTime": "2020-01-01T00:00:00Z",
        }
    ],
}


@pytest.fixture
def cluster(tmp_path):
    """Its own, since CRDs would change what every other test's cluster answers."""
    subprocess.run([ROOT / "scripts/bootstrap-gateway"], check=True)
    with KubeServer(tmp_path / "kube") as kube:
        kube.apply(*NODES, service("shop/web", 30001, exported=False))
        yield kube


@pytest.fixture
def stack(cluster, consul, tmp_path):
    project, settings = Project(tmp_path / "project", cluster, consul), parse_settings(SETTINGS)
    cluster.apply(*access.rbac_manifests(settings, write=True), *access.event_rbac(settings))
    token = cluster.service_account_token(access.NAMESPACE, access.account_name(write=True))
    stack = project.stack("prod", SETTINGS)
    stack.env["KUBECONFIG"] = str(cluster.write_kubeconfig(tmp_path / "account", token))
    yield stack
    project.close()


def install_crds(cluster):
    cluster.kubectl("apply", "--server-side", "--filename", CRDS)
    cluster.kubectl("wait", "--for=condition=Established", "crd", "--all")


def install(cluster):
    install_crds(cluster)
    front = gateway(infrastructure={"labels": {"team": "edge"}})
    cluster.apply(gateway_class(), front, route("shop/site", parents=[]))
    path = "/apis/gateway.networking.k8s.io/v1/namespaces/shop/httproutes/site/status"
    cluster.request("PATCH", path, {"status": {"parents": [THEIRS]}})
    cluster.patch("HTTPRoute", "site", "shop", {"spec": route("shop/site")["spec"]})


def parents(cluster):
    return cluster.get("HTTPRoute", "site", "shop")["status"]["parents"]


def test_up_writes_statuses_once_a_pull_request_shows_conditions_and_destroy_clears_them(cluster, stack, tmp_path):
    install(cluster)
    stack.up()
    theirs, ours = parents(cluster)
    assert theirs == THEIRS and [condition["status"] for condition in ours["conditions"]] == ["True", "True"]
    front = cluster.get("Gateway", "front", "infra")
    assert front["status"]["addresses"] == [{"type": "IPAddress", "value": "198.51.100.8"}]
    assert cluster.get("Service", "front-gateway", "infra")["metadata"]["labels"]["team"] == "edge"
    assert cluster.get("EndpointSlice", "front-gateway-ipv4", "infra")["endpoints"][0]["addresses"] == ["198.51.100.8"]
    assert stack.cli("plan").stdout.count("Conditions") == 0
    assert "Statuses:" not in stack.cli("sync").output and cluster.get("Gateway", "front", "infra") == front

    proposed = tmp_path / "route.yaml"
    proposed.write_text(yaml.safe_dump(route("shop/site", parents=[reference("infra/front", sectionName="typo")])))
    planned = plan(stack, "--overlay", str(proposed), check=False)
    assert "NoMatchingParent" in json.dumps(planned["statuses"]["HTTPRoute/shop/site"])
    assert [(one["severity"], one["object"], one["new"]) for one in planned["findings"]] == [
        ("error", "HTTPRoute/shop/site", True)
    ]

    stack.destroy()
    assert parents(cluster) == [THEIRS] and not cluster.get("Service", "front-gateway", "infra")
    assert not cluster.get("Gateway", "front", "infra")["status"].get("addresses")


def test_watch_picks_up_crds_that_appear_and_deletes_nothing_when_they_cannot_be_listed(cluster, stack, consul):
    stack.init()
    replica = Replica(stack)
    try:
        replica.until(lambda: f"{PREFIX}/balancers/edge/prod/config" in consul.values())
        install(cluster)
        replica.until(lambda: SITE in consul.values() and len(parents(cluster)) == 2)
    finally:
        replica.stop()
    crd = "httproutes.gateway.networking.k8s.io"
    cluster.kubectl("delete", "crd", crd)
    refused = stack.cli("sync", check=False)
    assert refused.returncode and "cannot be listed" in refused.output and SITE in consul.values()


def test_an_ingress_moves_to_a_gateway_by_the_page_and_no_request_fails(cluster, stack, consul, live):
    host, move, port = "shop.example.net", "Moving an Ingress to a Gateway", free_port()
    (example,), (before,) = steps("A first Gateway", "yaml", "gateways"), steps(move, "yaml", "gateways")
    install_crds(cluster)
    cluster.apply(yaml.safe_load(before))
    for address in ("127.0.1.1", "127.0.1.2"):
        live.app("web", address, 30001)
    edge = {"address": live.http[0], "httpPort": live.http[1], "httpsPort": live.https[1]}
    stack.configure(balancers={"edge": edge}, pools={"edge": ["127.0.7.16/29"]})
    stack.init()
    watch = Replica(stack)
    live.agent().ready()
    watch.until(lambda: consul.values(f"{PREFIX}/agents/") and live.get(host).name == "web")

    with requests_to(live, host) as at_the_ingress:
        of_the_class, front, site = yaml.safe_load_all(example)
        front["spec"]["listeners"][0]["port"] = port
        cluster.apply(of_the_class, front, site)
        where = watch.until(lambda: run_step(stack, steps(move, page="gateways")[0]).stdout), port
        eventually(lambda: live.count(1, host, where) == {"web": 1})
    with requests_to(live, host, where=where) as at_the_gateway:
        cluster.delete("Ingress", "site", "shop")
        watch.until(lambda: live.get(host).status == 404)
    assert set(at_the_ingress) == set(at_the_gateway) == {"web"}
    watch.stop()
