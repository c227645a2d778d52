"""A source and a target work everywhere once they are registered, with no other file changed."""

import json
import shutil
from pathlib import Path

import pytest

from exporter import Support
from exporter.model.features import Effect
from tests.builders import PREFIX, node, service

KEYS = "consul:index/keys:Keys"
BALANCER = {"address": "127.0.2.1", "default": True, "target": "book", "book": {"folder": "hosts"}}
DEFINITION = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {"name": "sites.toys.example.net"},
    "spec": {
        "group": "toys.example.net",
        "scope": "Namespaced",
        "names": {"kind": "Site", "plural": "sites"},
        "versions": [
            {
                "name": "v1",
                "served": True,
                "storage": True,
                "subresources": {"status": {}},
                "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}},
            }
        ],
    },
}


def test_a_target_that_declares_nothing_is_given_no_restricted_route():
    assert {each.effect for each in Support().features} == {Effect.HOLD}


def site(name, host):
    body = {"metadata": {"namespace": "shop", "name": name}, "spec": {"host": host, "service": "web"}}
    return json.dumps({"apiVersion": "toys.example.net/v1", "kind": "Site"} | body)


@pytest.fixture
def sites(kube):
    kube.kubectl("apply", "-f", "-", input=json.dumps(DEFINITION))
    kube.kubectl("wait", "--for=condition=Established", "crd/sites.toys.example.net")
    yield
    kube.kubectl("delete", "crd", "sites.toys.example.net")


def test_a_toy_source_and_a_toy_target_work_in_plan_up_and_sync(project, kube, consul, sites, tmp_path):
    # Python imports sitecustomize as it starts, so every process of ours gets the toys.
    (tmp_path / "toys").mkdir()
    shutil.copy(Path(__file__).with_name("toys.py"), tmp_path / "toys/sitecustomize.py")
    stack = project.stack("prod", {"clusterId": "prod", "balancers": {"edge": BALANCER}})
    stack.env["PYTHONPATH"] = str(tmp_path / "toys")
    kube.apply(node("n1", "127.0.1.1"), service("shop/web", 30080, exported=False))
    kube.kubectl("apply", "-f", "-", input=site("one", "one.test") + site("two", "two.test"))

    planned = json.loads(stack.cli("plan", "--format", "json").stdout)
    assert f"{PREFIX}/balancers/edge/prod/routes/site/shop/one" in planned["keys"]
    assert [(each["type"], each["name"]) for each in planned["resources"]] == [
        (KEYS, "hosts/one.test"),
        (KEYS, "hosts/two.test"),
    ]
    assert "served by edge" in stack.cli("explain", "sites/shop/one").stdout

    stack.up()
    assert consul.values("hosts/") == {"hosts/one.test": "30080", "hosts/two.test": "30080"}
    shown = kube.kubectl("get", "site", "one", "-n", "shop", "-o", "jsonpath={.status.loadBalancer.ingress[0].ip}")
    assert shown.stdout == BALANCER["address"]

    kube.kubectl("apply", "-f", "-", input=site("two", "three.test"))
    kube.apply(service("shop/web", 30081, exported=False))
    stack.cli("sync")
    assert consul.values("hosts/") == {"hosts/one.test": "30081", "hosts/three.test": "30081"}
    assert "nothing to do" in stack.cli("sync").output.lower()
