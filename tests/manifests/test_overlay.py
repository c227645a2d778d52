"""The parts of the overlay that kubectl cannot show. The rest is in test_against_kubectl.py."""

from exporter.manifests.manifest import Manifest
from exporter.manifests.overlay import LAST_APPLIED, UNASSIGNED, apply_overlay
from tests.manifests.samples import port, problems, read, service


def live(*bodies):
    return [Manifest(body, "", 0) for body in bodies]


def node_ports(manifest):
    return [item["nodePort"] for item in manifest.body["spec"]["ports"]]


def test_only_what_the_pull_request_removes_is_deleted(tmp_path):
    cluster = live(service(name="kept"), service(name="removed"), service(name="unrelated"))
    base = read(tmp_path, [service(name="kept"), service(name="removed"), service(name="never-applied")])
    result = apply_overlay(cluster, read(tmp_path, [service(name="kept")]), base)
    assert [(item.id, item.file, item.line) for item in result] == [
        ("Service/default/kept", "in.yaml", 1),
        ("Service/default/unrelated", "", 0),
    ]


def test_the_base_stands_in_for_a_missing_or_broken_last_applied_annotation(tmp_path):
    proposed = read(tmp_path, [service()])
    base = read(tmp_path, [service(port("http", 80), port("admin", 81), metadata={"annotations": {"old": "1"}})])
    for applied in ({}, {LAST_APPLIED: "{"}, {LAST_APPLIED: "[]"}):
        metadata = {"annotations": {"old": "1", "foreign": "1", **applied}}
        cluster = live(service(port("http", 80, 30080), port("admin", 81, 30081), metadata=metadata))
        (merged,), (without_base,) = apply_overlay(cluster, proposed, base), apply_overlay(cluster, proposed)
        assert (node_ports(merged), set(merged.body["metadata"]["annotations"])) == ([30080], {"foreign", LAST_APPLIED})
        assert node_ports(without_base) == [30080, 30081]
        assert "old" in without_base.body["metadata"]["annotations"]


def test_the_servers_fields_come_from_the_live_object_alone(tmp_path):
    stored = {"uid": "real", "creationTimestamp": "2020-01-01T00:00:00Z", "managedFields": [{"manager": "helm"}]}
    status = {"loadBalancer": {"ingress": [{"ip": "192.0.2.1"}]}}
    cluster = live(service(type="LoadBalancer", metadata=stored) | {"status": status})
    copied = {"uid": "copied", "creationTimestamp": "2019-01-01T00:00:00Z"}
    proposed = [service(name=name, type="LoadBalancer", metadata=copied) | {"status": None} for name in ("web", "new")]
    web, new = apply_overlay(cluster, read(tmp_path, proposed))
    assert (stored.items() <= web.body["metadata"].items(), web.body["status"]) == (True, status)
    assert new.body["metadata"].keys() == {"name", "namespace", "annotations"}
    assert node_ports(new) == [UNASSIGNED]


def test_a_node_port_is_free_once_its_holder_is_removed(tmp_path):
    holder = service(port("http", 80, 30080), name="old")
    base, proposed = read(tmp_path, [holder]), read(tmp_path, [service(port("http", 80, 30080))])
    (problem,) = problems(apply_overlay, live(holder), proposed)
    assert problem.startswith("in.yaml:1: Service/default/web:")
    assert "node port 30080 belongs to Service/default/old" in problem
    assert [node_ports(item) for item in apply_overlay(live(holder), proposed, base)] == [[30080]]


def test_two_new_services_cannot_share_a_node_port(tmp_path):
    proposed = read(tmp_path, [service(port("http", 80, 30080), name=name) for name in "ab"])
    (problem,) = problems(apply_overlay, [], proposed)
    assert "Service/default/b: the API server would refuse this: node port 30080" in problem


def test_one_number_with_two_protocols_is_two_ports(tmp_path):
    cluster = live(service(port("tcp", 53, 30053, protocol="TCP")))
    (dns,) = apply_overlay(cluster, read(tmp_path, [service(port("udp", 53, protocol="UDP"), port("tcp", 53))]))
    assert node_ports(dns) == [UNASSIGNED, 30053]


def test_a_config_map_that_is_claimed_only_after_merging_is_checked(tmp_path):
    claimed = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "a", "namespace": "default"}}
    proposed = read(tmp_path, [claimed | {"data": {"bind-port": 80}}])
    claimed["metadata"]["labels"] = {"app": "loadbalancer"}
    assert "put quotes around it" in problems(apply_overlay, live(claimed), proposed)[0]
