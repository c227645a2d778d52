"""`pulumi up` from a real API server into a real Consul."""

import json
from pathlib import Path

import dns.message
import dns.query

from exporter.model.keys import owner_flags
from tests.builders import PREFIX, key_of, node, service
from tests.e2e.helpers import NODES, digest_in, plan, planned_changes, previewed_changes
from tests.history import History, check_step

VIA = {"ingress-service-namespace": "edge", "ingress-service-name": "gw", "ingress-service-port-name": "http"}
BROKEN = {"load-balancer-listen-port": "eighty"}


def record(consul, key):
    return json.loads(consul.values()[key])


def test_two_clusters_share_one_consul_through_creates_changes_and_deletes(project, kube, kube2, consul):
    shared = {"load-balancer-service-per-cluster": "false"}
    kube.apply(*NODES, service("shop/web", 30080, shared), service("shop/api", 30081, VIA), service("shop/old", 30082))
    kube.apply(service("edge/gw", 30443, exported=False))
    kube2.apply(node("w1", "127.0.4.1"), service("shop/web", 30090, shared))
    prod = project.stack("prod", {"clusterId": "prod"})
    other = project.stack("prod-2", {"clusterId": "prod-2"}, kube2)
    other.up()
    theirs = consul.entries()
    expected = plan(prod)["keys"]
    prod.up()
    first = consul.entries()
    web = f"{PREFIX}/services/shop-web-http/clusters"
    assert {key: entry.value for key, entry in first.items() if key not in theirs} == expected
    assert (record(consul, f"{web}/prod")["port"], record(consul, f"{web}/prod-2")["port"]) == (30080, 30090)
    assert first[f"{web}/prod"].flags == owner_flags("Service/shop/web")
    assert record(consul, f"{PREFIX}/clusters/prod") == {
        "version": 1,
        "stack": "service-exporter/prod",
        "clusterUid": kube.get("Namespace", "kube-system")["metadata"]["uid"],
        "weight": 100,
    }
    assert prod.outputs() == {
        "clusterId": "prod",
        "kvPrefix": PREFIX,
        "datacenter": "",
        "keys": 5,
        "services": 3,
        "nodes": 2,
        "objectsWithErrors": [],
    }

    prod.up("--expect-no-changes")
    assert consul.entries() == first

    kube.apply(service("edge/gw", 30444, exported=False), node("n3", "127.0.1.3"), service("shop/new", 30083))
    kube.delete("Service", "old", "shop")
    kube.delete("Node", "n1")
    changes = planned_changes(plan(prod))
    assert changes == previewed_changes(prod)
    assert changes == {
        f"{PREFIX}/nodes/prod": "update",
        key_of("shop-api"): "update",
        key_of("shop-new"): "create",
        key_of("shop-old"): "delete",
    }
    prod.up()
    assert consul.values().keys() == first.keys() - {key_of("shop-old")} | {key_of("shop-new")}
    assert record(consul, key_of("shop-api"))["port"] == 30444
    assert [each["Name"] for each in record(consul, f"{PREFIX}/nodes/prod")] == ["n2", "n3"]

    prod.destroy()
    assert consul.entries() == theirs


def test_awkward_values_reach_consul_byte_for_byte_under_pinned_urns(project, consul):
    lines = (Path(__file__).parents[1] / "cases" / "services.jsonl").read_text(encoding="utf-8").split("\n")
    fleets, names = {}, set()
    for case in map(json.loads, filter(None, lines)):
        fleet = (case["cluster_id"], case["kv_prefix"])
        # Cases reuse Service names, and one cluster cannot.
        wanted = {(fleet, each["metadata"]["namespace"], each["metadata"]["name"]) for each in case["services"]}
        if case["name"].startswith(("attrs/", "id/")) and case["expected"] and not wanted & names:
            fleets.setdefault(fleet, []).append(case)
            names |= wanted
    odd = [service(f"odd/s{n}", 30001 + n, {"id-prefix": text}) for n, text in enumerate(["*", "a::b", "%2A", "é😀"])]
    # Decomposed text, and a character newer than this Consul's Unicode tables.
    odd += [
        service("odd/nfd", 30010, {"custom-attrs": '{"a":"e\u0301"}'}),
        service("odd/new", 30011, {"id-prefix": "🫠"}),
    ]
    chosen = {"prod": ("prod", PREFIX), "blue": ("dc2-blue", "edge/kse"), "zero": ("dc2-blue", PREFIX)}
    chosen["floats"] = ("east-1", "edge/kse")
    for name, (cluster_id, prefix) in chosen.items():
        services = [each for case in fleets[cluster_id, prefix] for each in case["services"]]
        manifest = {"apiVersion": "v1", "kind": "List", "items": services + (odd if name == "prod" else [])}
        (project.dir / f"{name}.json").write_text(json.dumps(manifest))
        stack = project.stack(name, {"clusterId": cluster_id, "kvPrefix": prefix, "manifests": f"{name}.json"})
        # Without checkpoints, a first run has no state at all while the program runs.
        stack.up(env={"PULUMI_SKIP_CHECKPOINTS": "true"})
    expected = {key: value for f in chosen.values() for case in fleets[f] for key, value in case["expected"].items()}
    assert len(expected) > 10
    assert expected.items() <= consul.values().items()

    prod = project.stack("prod")
    prod.up("--expect-no-changes")
    planned = plan(prod)
    assert planned["changes"] == []
    assert "Service/odd/new" in [each["object"] for each in planned["findings"] if each["severity"] == "error"]
    keys = [each for each in prod.state()["deployment"]["resources"] if each["type"] == "consul:index/keys:Keys"]
    start = f"urn:pulumi:prod::service-exporter::consul:index/keys:Keys::{PREFIX}/"
    assert {each["urn"] for each in keys} >= {
        f"{start}nodes/prod",
        f"{start}clusters/prod",
        f"{start}services/%2A-prod-odd-s0-http/clusters/prod",
        f"{start}services/a::b-prod-odd-s1-http/clusters/prod",
        f"{start}services/%252A-prod-odd-s2-http/clusters/prod",
    }
    assert all("::default" in each["provider"] and not each.get("dependencies") for each in keys)


def test_a_broken_service_keeps_its_keys_and_an_incumbent_its_contested_one(project, kube, consul):
    kube.apply(*NODES, service("shop/a", 30001), service("shop/port", 30002), service("a-b/c", 30003))
    stack = project.stack("prod", {"clusterId": "prod"})
    stack.up()
    first = consul.entries()

    kube.apply(service("shop/a", 30001, BROKEN), service("shop/b", 30004), service("a/b-c", 30005))
    kube.apply(service("shop/port", 30006, BROKEN))
    output = stack.up().output
    assert consul.entries().items() >= first.items()
    assert key_of("shop-b") in consul.values()
    assert "ERROR in Service/shop/a:" in output
    assert "Service/a/b-c and Service/a-b/c" in output

    kube.delete("Service", "a", "shop")
    kube.delete("Service", "c", "a-b")
    kube.apply(service("other/stranger", 30002, exported=False))
    stack.up()
    assert [key for key in consul.values() if "/services/" in key] == [key_of("a-b-c"), key_of("shop-b")]
    assert record(consul, key_of("a-b-c"))["port"] == 30005


def test_one_change_among_fifty_and_drift(project, kube, consul):
    def in_class(number, name):
        return service(f"shop/s{number}", 30000 + number, {"load-balancer-class": name})

    def key(number, name="a"):
        return f"{PREFIX}/services/{name}/prod-shop-s{number}-http/clusters/prod"

    kube.apply(*NODES, *(in_class(number, "a") for number in range(50)))
    stack = project.stack("prod", {"clusterId": "prod", "servicesKeyTemplate": "{{ .LoadBalancerClass }}/{{ id }}"})
    stack.up()
    first = consul.entries()

    kube.apply(service("shop/s0", 30000, {"load-balancer-class": "a", "load-balancer-dns-name": "s0.test"}))
    diff = stack.preview("--diff").stdout
    assert "1 to update" in diff
    assert '"s0.test"' in diff
    kube.apply(in_class(1, "b"))
    consul.put(key(2), first[key(2)].value.replace("30002", "1"), first[key(2)].flags)
    consul.put(key(3), "junk")
    consul.delete(key(4))
    stack.up()
    after = consul.entries()
    assert (key(1) in after, key(1, "b") in after) == (False, True)
    for number in (2, 3, 4):
        assert (after[key(number)].value, after[key(number)].flags) == (
            first[key(number)].value,
            first[key(number)].flags,
        )
    assert all(after[key(number)] == first[key(number)] for number in range(5, 50))


def test_the_catalog_answers_dns_follows_nodes_and_is_each_clusters_own(project, kube, kube2, consul):
    def answers():
        query = dns.message.make_query("shop-web-http.service.consul", "A")
        reply = dns.query.tcp(query, "127.0.0.1", port=consul.dns_port, timeout=5)
        return sorted(item.address for found in reply.answer for item in found)

    web = service("shop/web", 30080, {"load-balancer-service-per-cluster": "false"})
    kube.apply(*NODES, web)
    kube2.apply(node("w1", "127.0.4.1"), web)
    east = project.stack("east", {"clusterId": "east", "catalog": True})
    east.up()
    project.stack("west", {"clusterId": "west", "catalog": True}, kube2).up()
    assert answers() == ["127.0.1.1", "127.0.1.2", "127.0.4.1"]
    instance = consul.request("GET", "/v1/catalog/service/shop-web-http?tag=west")[0]
    assert (instance["ServicePort"], instance["ServiceTags"]) == (30080, ["west", "kube-service-exporter"])
    east.preview("--expect-no-changes")

    kube.apply(node("n1", "127.0.1.9"))
    east.up()
    assert answers() == ["127.0.1.2", "127.0.1.9", "127.0.4.1"]
    assert plan(east)["catalogChanges"] == []
    for prefix in ("Team", "team"):
        kube.apply(service("shop/cased", 30081, {"id-prefix": prefix}))
        east.up()
    assert len(consul.request("GET", "/v1/catalog/service/team-east-shop-cased-http")) == 2
    east.configure(catalogChecks=True)
    assert '"127.0.1.9:30080"' in east.preview("--diff").stdout
    east.destroy()
    assert answers() == ["127.0.4.1"]


def test_a_random_history_through_the_engine(project, kube, consul):
    consul.put(key_of("shop-s1", "prod-2"), "{}", 7)
    foreign = consul.entries()
    stack, history = project.stack("prod", {"clusterId": "prod"}), History(seed=3)
    history.step()
    broken = 0
    for _ in range(5):
        existed = [("Service", name, "shop") for name in history.services] + [("Node", name) for name in history.nodes]
        history.step()
        for kind, name, *namespace in existed:
            if name not in history.services | history.nodes and kube.get(kind, name, *namespace):
                kube.delete(kind, name, *namespace)
        kube.apply(*history.objects())
        before = consul.values()
        if (result := stack.up(check=False)).returncode:
            stack.up(env={"EXPORTER_APPROVE": digest_in(result)})
        check_step(history, before, consul.values())
        assert consul.entries().items() >= foreign.items()
        broken += any(breakage for *_, breakage in history.services.values())
    assert broken
