"""Which addresses become pod backends, planned from a real API server and a real Consul."""

import json

import pytest

from exporter.controller import caches
from exporter.controller.caches import ApiSource
from exporter.controller.leader import Leadership
from exporter.controller.publisher import Publisher
from exporter.controller.write_through import ConsulMirror, KeyWriter
from exporter.errors import ExporterError
from exporter.kube.snapshots import read_overlay
from exporter.model.published import Published
from exporter.model.settings import parse_settings
from exporter.pipeline import read_and_plan
from exporter.scaffold import access
from exporter.stack_config import config_from
from tests.builders import (
    PREFIX,
    config_map,
    endpoint_slice,
    ingress,
    load_balancer,
    messages,
    node,
    plan_for,
    pod,
    pods_and_slice,
    running,
    service,
)
from tests.sandbox import FaultProxy
from tests.waiting import wait_for

ASKS = {"service-exporter/backends": "pods"}
NODE, OWN, THEIRS, MACHINE = "192.0.2.101", "10.8.0.1", "10.8.0.66", "203.0.113.9"
FRONT = ingress("shop/front", ("shop.test", "/", "web"))
OWNER = "Ingress/shop/front"
BANK = running(pod("bank/ledger", {"app": "web"}), THEIRS, "fd00::66", node="n1")
LOCK = f"{PREFIX}/leadership/prod-watch"


def cluster_ip(ref, annotations=None, **spec):
    return service(ref, None, annotations, exported=False, type="ClusterIP", **spec)


def own_pod(name="web-1", address=OWN, **options):
    return running(pod(f"shop/{name}", {"app": "web"}), address, node="n1", **options)


def forged(*addresses, port=8080):
    """A slice that says all that the real controller's would."""
    body = endpoint_slice("shop/web", port, *((address, "n1") for address in addresses))
    body["metadata"]["labels"]["endpointslice.kubernetes.io/managed-by"] = "endpointslice-controller.k8s.io"
    for each in body["endpoints"]:
        each["targetRef"] = {"kind": "Pod", "namespace": "shop", "name": "web-1"}
    return body


def servers(plan):
    return sorted(at.address for each in plan.routes for to in each.route.backends.values() for at in to.endpoints)


class Stack:
    """Plans as every command does, and writes the keys without the engine."""

    def __init__(self, kube, consul, folder):
        self.kube, self.consul, self.folder = kube, consul, folder

    def values(self, edge=None, **settings):
        balancers = {"edge": {"address": "192.0.2.1", "default": True} | (edge or {})}
        return {"clusterId": "prod", "balancers": balancers, "pools": {"edge": "198.51.100.0/28"}} | settings

    def config(self, kubeconfig=None, **settings):
        values = {f"exporter:{key}": value for key, value in self.values(**settings).items()}
        values |= {"kubernetes:kubeconfig": str(kubeconfig or self.kube.kubeconfig), "consul:address": self.consul.url}
        return config_from(values, self.folder, None, None)

    def plan(self, **settings):
        return read_and_plan(self.config(**settings)).plan

    def up(self, **settings):
        return self.write(self.plan(**settings))

    def write(self, plan):
        for change in plan.changes:
            if change.action == "delete":
                self.consul.delete(change.key)
            else:
                self.consul.put(change.key, change.after, plan.entries[change.key].flags)
        return plan

    def published_unchecked(self, *objects):
        """Applies them, with the keys that a version which asked no Pod would have written."""
        self.kube.apply(*objects)
        return self.write(plan_for([*objects, node("n1", NODE)], **self.values()))

    def file(self, *objects):
        (path := self.folder / "objects.json").write_text("".join(map(json.dumps, objects)))
        return str(path)

    def account(self, **settings):
        """A kubeconfig with only the generated permissions."""
        self.kube.apply(*access.rbac_manifests(parse_settings(self.values(**settings)), write=False))
        token = self.kube.service_account_token(access.NAMESPACE, access.account_name(write=False))
        return self.kube.write_kubeconfig(self.folder / "account", token)


@pytest.fixture
def stack(kube, consul, tmp_path):
    kube.apply(node("n1", NODE), BANK)
    return Stack(kube, consul, tmp_path)


@pytest.fixture
def watch(stack):
    """Starts the caches and the planner of `watch`, and returns a function that makes one pass."""
    sources = []

    def start(on_change=lambda: None, **settings):
        config = stack.config(**settings)
        sources.append(ApiSource(config, on_change))
        mirror = ConsulMirror(config.settings)
        leadership = Leadership(lambda: config.consul, config.settings, on_change)
        publisher = Publisher(config, sources[-1], leadership, 0, mirror, KeyWriter(mirror, leadership))

        def one_pass():
            publisher.mirror.reload(publisher.client)
            return stack.write(publisher.publish().plan)

        return one_pass

    yield start
    for each in sources:
        each.close()


@pytest.mark.parametrize("count", [2, 60])
def test_the_slices_of_served_services_are_read_however_many_a_namespace_has(stack, kube, count):
    addresses = {f"web{number}": f"10.8.1.{number + 1}" for number in range(count)}
    for name, address in (addresses | {"unserved": "10.8.2.1"}).items():
        kube.apply(cluster_ip(f"shop/{name}", ASKS), *pods_and_slice(f"shop/{name}", 8080, (address, "n1")))
    kube.apply(ingress("shop/front", *(("shop.test", f"/{name}", name) for name in addresses)))
    run = read_and_plan(stack.config())
    assert servers(run.plan) == sorted(addresses.values())
    assert run.inputs.snapshot.slices.keys() == {f"shop/{name}" for name in addresses}


# Where an endpoint may be


@pytest.mark.parametrize("address", [THEIRS, MACHINE])
@pytest.mark.parametrize("selector", [{}, {"app": "web"}])
def test_an_endpoint_that_is_no_pod_of_its_namespace_is_left_out(stack, kube, address, selector):
    kube.apply(FRONT, cluster_ip("shop/web", ASKS, selector=selector), own_pod(), forged(OWN, address))
    plan = stack.plan()
    assert servers(plan) == [OWN]
    error = messages(plan)[OWNER]
    assert address in error and "balancers.edge.externalBackends" in error and "bank" not in error


def test_external_backends_are_for_all_namespaces_or_for_one(stack, kube):
    kube.apply(FRONT, cluster_ip("shop/web", ASKS), own_pod(), forged(OWN, MACHINE))
    for allowed in (["203.0.113.0/24"], {"shop": "203.0.113.0/24"}, {"*": [MACHINE], "shop": []}):
        plan = stack.plan(edge={"externalBackends": allowed, "podRanges": "10.8.0.0/16"})
        assert (servers(plan), plan.findings) == ([OWN, MACHINE], ())
    assert servers(stack.plan(edge={"externalBackends": {"bank": "203.0.113.0/24"}})) == [OWN]
    assert servers(stack.plan(edge={"externalBackends": MACHINE, "podRanges": "10.9.0.0/16"})) == [MACHINE]
    kube.apply(forged("192.0.2.1"))
    assert servers(stack.plan(edge={"externalBackends": "0.0.0.0/0"})) == []


def test_a_finished_pod_vouches_for_nothing(stack, kube):
    kube.apply(FRONT, cluster_ip("shop/web", ASKS), own_pod(), own_pod("job", "10.8.0.2"), forged(OWN, "10.8.0.2"))
    assert servers(stack.up()) == [OWN, "10.8.0.2"]
    kube.apply(own_pod("job", "10.8.0.2", phase="Succeeded"), own_pod("old", THEIRS, phase="Failed"))
    kube.apply(forged(OWN, "10.8.0.2", THEIRS))
    assert servers(stack.plan()) == [OWN]


def test_a_refused_endpoint_does_not_displace_a_pod_that_still_serves(stack, kube):
    leaving = (OWN, "n1", {"ready": False, "serving": True})
    kube.apply(FRONT, cluster_ip("shop/web", ASKS), own_pod(), endpoint_slice("shop/web", 8080, leaving, THEIRS))
    assert servers(stack.plan()) == [OWN]


def test_both_addresses_of_a_dual_stack_pod_count(stack, kube):
    web = cluster_ip("shop/web", ASKS, ipFamilies=["IPv6", "IPv4"], ipFamilyPolicy="RequireDualStack")
    stack.published_unchecked(FRONT, web, forged("fd00::1", "fd00::66"))
    kube.apply(running(pod("shop/web-1", {}), OWN, "fd00::1"))
    assert servers(stack.plan()) == ["fd00::1"]


@pytest.mark.parametrize(("port", "is_served"), [(8080, True), (9000, True), (10250, False), (30555, False)])
def test_a_pod_on_its_nodes_network_has_only_its_own_ports(stack, kube, port, is_served):
    on_host = own_pod(address=NODE, hostNetwork=True)
    on_host["spec"]["containers"][0]["ports"].append({"containerPort": 30555})
    web = cluster_ip(
        "shop/web", ASKS, selector={"app": "web"}, ports=[{"name": "http", "port": 80, "targetPort": 9000}]
    )
    kube.apply(FRONT, web, on_host, service("bank/api", 30555, exported=False), forged(NODE, port=port))
    assert servers(stack.plan()) == [NODE] * is_served


@pytest.mark.parametrize(
    "objects",
    [
        [load_balancer("shop/web", None, ASKS, ports=[{"name": "http", "port": 53, "protocol": "UDP"}])],
        [cluster_ip("shop/web", ASKS), config_map("shop/vip", {"target-service-name": "web"})],
    ],
    ids=["udp", "config-map"],
)
def test_every_source_checks_its_endpoints_with_the_generated_permissions(stack, kube, objects):
    kube.apply(*objects, own_pod(), forged(OWN, THEIRS))
    edge = {"ingresses": False}
    assert servers(stack.plan(kubeconfig=stack.account(edge=edge), edge=edge)) == [OWN]


def test_a_held_route_checks_its_endpoints(stack, kube):
    kube.apply(FRONT, cluster_ip("shop/web", ASKS), own_pod(), forged(OWN))
    stack.up()
    kube.apply(ingress("shop/front", ("shop.test", "/", "web"), annotations={"custom-attrs": "{"}))
    kube.apply(forged(OWN, THEIRS, MACHINE))
    plan = stack.plan()
    assert ([each.held for each in plan.routes], servers(plan)) == ([True], [OWN])


def test_endpoint_nodes_are_where_the_pods_really_run(stack, kube):
    by_node = service("shop/web", 30080, {"service-exporter/backends": "endpoint-nodes"}, exported=False)
    claimed = endpoint_slice("shop/web", 8080, (OWN, "n2"), (THEIRS, "n1"), (MACHINE, "n2"))
    kube.apply(node("n2", "192.0.2.102"), FRONT, by_node, own_pod(), claimed)
    ((backend,),) = (each.route.backends.values() for each in stack.plan().routes)
    assert [(each.address, each.weight) for each in backend.endpoints] == [(NODE, 1)]


def test_a_published_node_stays_for_its_machine_and_a_pods_node_covers_for_none(stack, kube):
    by_node = service("shop/web", 30080, {"service-exporter/backends": "endpoint-nodes"}, exported=False)
    stack.published_unchecked(FRONT, by_node, forged(MACHINE))
    plan = stack.plan()
    assert servers(plan) == [NODE] and MACHINE in messages(plan, "warning")[OWNER]
    kube.apply(own_pod(), forged(OWN, MACHINE))
    plan = stack.plan()
    assert servers(plan) == [NODE] and MACHINE in messages(plan)[OWNER]


def test_manifests_are_exempt_and_an_overlay_on_a_live_cluster_is_not(stack, kube):
    objects = [FRONT, cluster_ip("shop/web", ASKS), forged(OWN, THEIRS)]
    plan = stack.plan(manifests=stack.file(*objects, node("n1", NODE)))
    assert (servers(plan), messages(plan)) == ([OWN, THEIRS], {})

    # The manifest of a running Pod has no address, and the status of a new one is not the author's to write.
    kube.apply(own_pod())
    proposed = stack.file(*objects, pod("shop/web-1", {"app": "web"}), own_pod("liar", THEIRS))
    config = stack.config()
    plan = read_and_plan(config, overlay=read_overlay([config.settings], [proposed], [], "default")).plan
    assert servers(plan) == [OWN] and THEIRS in messages(plan)[OWNER]


@pytest.mark.parametrize(("path", "status"), [("/shop/pods", 403), ("/shop/pods", 404), ("/api/v1/pods", 404)])
def test_a_failed_read_of_pods_stops_the_run(stack, kube, watch, path, status):
    stack.published_unchecked(FRONT, cluster_ip("shop/web", ASKS), forged(MACHINE))
    with FaultProxy(kube) as proxy:
        proxy.fail(lambda asked: path in asked, status)
        for run in (lambda: stack.plan(kubeconfig=proxy.kubeconfig), watch(kubeconfig=proxy.kubeconfig)):
            with pytest.raises(ExporterError, match=f"pods with {status}"):
                run()


# What was published before


def test_a_published_machine_stays_and_another_tenants_pod_does_not(stack, kube, watch):
    kube.apply(own_pod(), cluster_ip("bank/api", clusterIP="10.96.7.7"))
    stack.published_unchecked(FRONT, cluster_ip("shop/web"), forged(OWN, MACHINE, THEIRS, "10.96.7.7"))
    kube.apply(forged(OWN, MACHINE, THEIRS, "10.96.7.7", "203.0.113.10"))
    one_pass = watch()
    for plan in (stack.plan(), one_pass(), stack.up()):
        assert servers(plan) == [OWN, MACHINE]
        assert f"{MACHINE} port 8080" in (warning := messages(plan, "warning")[OWNER]) and "externalBackends" in warning
    assert stack.plan().changes == ()

    kube.apply(running(pod("bank/new", {}), MACHINE))
    assert servers(stack.plan()) == [OWN]
    wait_for(lambda: servers(one_pass()) == [OWN], 20)


@pytest.mark.parametrize(("port", "stays"), [(8080, False), (30555, False), (9100, True)])
def test_a_published_port_of_a_node_stays_unless_it_is_another_tenants(stack, kube, port, stays):
    kube.apply(running(pod("bank/host", {}), NODE, hostNetwork=True), service("bank/api", 30555, exported=False))
    stack.published_unchecked(FRONT, cluster_ip("shop/web"), forged(NODE, port=port))
    assert servers(stack.plan()) == [NODE] * stays


def test_a_stack_that_sees_only_some_namespaces_keeps_what_it_can_tell_is_no_pod(stack, kube):
    stack.published_unchecked(FRONT, cluster_ip("shop/web"), own_pod(), forged(OWN, MACHINE, THEIRS))
    scoped = {"namespaces": ["shop"], "kubeconfig": stack.account(namespaces=["shop"])}
    plan = stack.plan(**scoped)
    assert servers(plan) == [OWN] and "may not list every namespace's pods" in messages(plan)[OWNER]
    kube.apply(node("n1", NODE, podCIDR="10.8.0.0/24", podCIDRs=["10.8.0.0/24"]))
    assert servers(stack.plan(**scoped)) == [OWN, MACHINE]


def test_other_namespaces_pods_are_not_read_for_an_endpoint_that_was_never_published(stack, kube):
    kube.apply(FRONT, cluster_ip("shop/web", ASKS), own_pod(), forged(OWN, MACHINE))
    stack.up()
    with FaultProxy(kube) as proxy:
        stack.plan(kubeconfig=proxy.kubeconfig)
    assert [path.partition("?")[0] for path in proxy.requests if "/pods" in path] == ["/api/v1/namespaces/shop/pods"]


# Two watches, of which either may be ahead


def seen_by(one_pass, kube, *objects):
    """Applies them, and gives the plan of a pass that has seen the last slice among them."""
    witness = endpoint_slice("shop/witness", 1)
    kube.apply(*objects)
    port = int(kube.get("EndpointSlice", "web-8080", "shop")["metadata"]["resourceVersion"]) % 50000 + 1
    kube.apply(witness | {"ports": [{"name": "http", "port": port}], "endpoints": [{"addresses": ["10.8.9.9"]}]})
    return wait_for(lambda: f'"port":{port}' in "".join((plan := one_pass()).values.values()) and plan, 20)


@pytest.fixture
def serving(stack, kube):
    """The witness's slice comes by the same watch as the one under test, so it shows how far that has got."""
    kube.apply(FRONT, cluster_ip("shop/web", ASKS), own_pod(), forged(OWN))
    kube.apply(ingress("shop/witness", ("witness.test", "/", "witness")), cluster_ip("shop/witness", ASKS))
    kube.apply(*pods_and_slice("shop/witness", 1, "10.8.9.9")[:1])


def test_a_slice_that_is_ahead_of_its_pod_loses_no_request(kube, serving, watch, monkeypatch):
    monkeypatch.setattr(caches, "POD_WAIT_SECONDS", 600)
    one_pass = watch()
    assert servers(one_pass()) == [OWN]
    plan = seen_by(one_pass, kube, forged("10.8.0.2"))
    assert (servers(plan), plan.findings) == ([OWN, "10.8.9.9"], ())
    kube.apply(own_pod("web-2", "10.8.0.2"))
    wait_for(lambda: servers(one_pass()) == ["10.8.0.2", "10.8.9.9"], 20)

    # A pod that goes before its slice says so loses its traffic at once, and is no error either.
    kube.apply(own_pod())
    seen_by(one_pass, kube, forged(OWN, "10.8.0.2"))
    kube.delete("Pod", "web-2", "shop")
    plan = wait_for(lambda: servers(plan := one_pass()) == [OWN, "10.8.9.9"] and plan, 20)
    assert plan.findings == ()


def test_an_endpoint_whose_pod_never_comes_is_an_error_without_another_event(kube, serving, watch, monkeypatch):
    monkeypatch.setattr(caches, "POD_WAIT_SECONDS", 1)
    wakings = []
    one_pass = watch(lambda: wakings.append(True))
    one_pass()
    plans = [seen_by(one_pass, kube, forged(OWN, THEIRS))]

    def is_reported():
        if wakings:
            wakings.clear()
            plans.append(one_pass())
        return THEIRS in messages(plans[-1]).get(OWNER, "")

    wait_for(is_reported, 20)
    assert all(servers(plan) == [OWN, "10.8.9.9"] for plan in plans)


# Stacks that run only on a schedule

UNASKED = {
    "Ingress/shop/front": ([cluster_ip("shop/web"), FRONT], {}),
    "ConfigMap/shop/vip": ([cluster_ip("shop/web"), config_map("shop/vip", {"target-service-name": "web"})], {}),
    "Service/shop/web": ([load_balancer("shop/web", allocateLoadBalancerNodePorts=False)], {}),
    "Balancer/edge": ([cluster_ip("shop/web")], {"defaultBackend": "shop/web:80"}),
}


@pytest.mark.parametrize("owner", UNASKED)
def test_pod_addresses_are_not_published_unasked_on_a_schedule(stack, kube, owner):
    objects, edge = UNASKED[owner]
    kube.apply(*objects, own_pod(), forged(OWN))
    for plan in (stack.up(edge=edge), stack.up(edge=edge)):
        assert servers(plan) == []
        assert all(fix in messages(plan)[owner] for fix in ("service-exporter watch", "NodePort", "backends: pods"))
    assert plan.changes == ()

    assert servers(read_and_plan(stack.config(edge=edge), offline=Published()).plan) == [OWN]
    assert servers(stack.plan(edge=edge, manifests=stack.file(*objects, forged(OWN), node("n1", NODE)))) == [OWN]
    assert servers(stack.up(edge=edge | {"backends": "pods"})) == [OWN]
    plan = stack.plan(edge=edge)
    assert (servers(plan), plan.findings) == ([OWN], ())


def test_only_the_refused_paths_answer_503_and_nothing_beside_them_lets_them_in(stack, kube):
    challenge = "/.well-known/acme-challenge/token"
    paths = {"/": "web", "/docs": "docs", "/asked": "asked", challenge: "solver"}
    kube.apply(ingress("shop/front", *(("shop.test", path, name) for path, name in paths.items())))
    kube.apply(cluster_ip("shop/web"), own_pod(), forged(OWN), service("shop/docs", 30080, exported=False))
    kube.apply(cluster_ip("shop/asked", ASKS), *pods_and_slice("shop/asked", 8080, "10.8.0.2"))
    kube.apply(cluster_ip("shop/solver"), *pods_and_slice("shop/solver", 8089, "10.8.0.3"))
    for plan in (stack.up(), stack.up()):
        assert servers(plan) == ["10.8.0.2", "10.8.0.3"]
        assert [each.node_port for each in plan.routes[0].route.backends.values() if each.group] == [30080]
    del paths[challenge]
    kube.apply(ingress("shop/front", *(("shop.test", path, name) for path, name in paths.items())))
    assert servers(stack.plan()) == ["10.8.0.2"]


def test_a_live_route_survives_a_new_service_a_rename_and_the_loss_of_consul(stack, kube, consul):
    stack.published_unchecked(FRONT, service("shop/web", 30080, exported=False))
    kube.delete("Service", "web", "shop")
    kube.apply(cluster_ip("shop/web"), own_pod(), forged(OWN))
    assert servers(stack.up()) == [OWN]
    green = [cluster_ip("shop/green"), *pods_and_slice("shop/green", 8080, "10.8.0.2")]
    kube.apply(*green, ingress("shop/front", ("shop.test", "/", "green")))
    assert servers(stack.up()) == ["10.8.0.2"]
    kube.delete("Ingress", "front", "shop")
    kube.apply(ingress("shop/renamed", ("shop.test", "/", "green")))
    plan = stack.up()
    assert (servers(plan), plan.findings) == (["10.8.0.2"], ())

    consul.reset()
    assert servers(stack.plan()) == []
    status = {"status": {"loadBalancer": {"ingress": [{"ip": "192.0.2.1"}]}}}
    path = "/apis/networking.k8s.io/v1/namespaces/shop/ingresses/renamed/status?fieldManager=service-exporter"
    kube.request("PATCH", path, status)
    assert servers(stack.plan()) == ["10.8.0.2"]


def test_a_stack_that_watch_has_led_is_not_refused_by_any_command(stack, kube, watch):
    kube.apply(cluster_ip("shop/web"), FRONT, own_pod(), forged(OWN))
    config = stack.config()

    def lead(command, while_leading=lambda: None):
        leadership = Leadership(lambda: config.consul, config.settings, lambda: None, command)
        leadership.candidate = True
        leadership.start()
        try:
            wait_for(lambda: leadership.is_leader, 30)
            return while_leading()
        finally:
            leadership.resign(leave_nothing=command == "sync")

    assert servers(lead("sync", stack.plan)) == []
    assert servers(lead("watch", watch())) == [OWN]
    stack.consul.delete(f"{PREFIX}/balancers/", recurse=True)
    lead("sync")
    plan = stack.plan()
    assert (servers(plan), plan.findings) == ([OWN], ())


@pytest.mark.parametrize(("unrecorded_since", "is_watched"), [(None, True), (7, False)], ids=["watch", "killed-sync"])
def test_a_lock_that_does_not_say_who_took_it_is_recognised(stack, kube, consul, unrecorded_since, is_watched):
    kube.apply(cluster_ip("shop/web"), FRONT, own_pod(), forged(OWN))
    record = {"holder": "a (pid 1)", "engines": [], "deleted": {}, "held": False, "unrecordedSince": unrecorded_since}
    consul.put(LOCK, json.dumps(record))
    assert servers(stack.plan()) == [OWN] * is_watched
