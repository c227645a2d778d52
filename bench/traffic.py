"""From a change in the API server to live traffic, for us and for Traefik.

They take turns on the same objects, because together they would compete for the CPU.
"""

import contextlib
import json
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from bench import running
from bench.measures import Measure
from bench.objects import NAMESPACES, behind_ingress, first_pods, host, pod_address, pods, ref
from bench.pods import Pods, answers
from bench.world import EDGE, World
from exporter.model.gateway_specs import CONTROLLER
from tests.builders import ingress, pods_behind
from tests.controller.helpers import updates
from tests.sandbox import ROOT, sandbox_env
from tests.sources import gateways

NODES = 10
ROLLING_PODS, ROLLING_BATCH, PRE_STOP_SECONDS = 100, 10, 2
_WHERE = (EDGE["address"], EDGE["httpPort"])
_GATEWAY = ("10.0.64.1", 10080)  # in the balancer's pool
ROUTE_CHANGES = 20
_SPARE = 100_000  # The pods from this number on belong to no application at first.


@dataclass(frozen=True)
class Peer:
    """A running ingress implementation."""

    controller: running.Daemon
    reloads: Callable = lambda: 0
    history: Callable = lambda: 0


@contextlib.contextmanager
def _traefik(world, provider="kubernetesingress", where=_WHERE):
    command = [
        "traefik",
        "--global.checknewversion=false",
        "--global.sendanonymoususage=false",
        "--entrypoints.web.address={}:{}".format(*where),
        "--providers.providersthrottleduration=0",
        f"--providers.{provider}.throttleduration=0",
    ]
    env = sandbox_env(world.folder / "home", world.kube) | {"HOME": str(world.folder)}
    with running.Daemon(command, world.folder / "traefik.log", env) as traefik:
        yield Peer(traefik)


@contextlib.contextmanager
def _ours(world):
    stack = world.imported()
    with running.agent(world.folder, stack.env) as agent, running.watch(stack) as watch:
        agent.wait_until_healthy()
        yield Peer(watch, lambda: json.loads(agent.get("/status").text)["reloads"], lambda: updates(stack))


@contextlib.contextmanager
def _under_load(where, asked_host):
    """Four clients each send a request every 10 ms. The list has their answers once the block ends."""
    results, done = [], threading.Event()

    def load():
        while not done.wait(0.01):
            results.append(answers(where, asked_host))

    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(load) for _ in range(4)]
        try:
            yield results
        finally:
            done.set()
    for client in clients:
        client.result()


class Trial:
    """One peer's turn. Each trial leaves the cluster as it found it."""

    def __init__(self, world, backends, peer, first_spare):
        self.world, self.kube, self.backends, self.peer = world, world.kube, backends, peer
        self.created, self.changed = [], set()
        self._spares = map(pod_address, range(first_spare, first_spare + _SPARE // 10))

    def new_ingress(self, sample):
        namespace, name = ref(sample).split("/")
        new = f"new-{sample}"
        return self._until_served([ingress(f"{namespace}/{new}", (f"{new}.example", "/", name))], f"{new}.example")

    def new_service(self, sample):
        number = self.world.services + sample
        return self._until_served(behind_ingress(number), host(number))

    def ready_pod(self, sample):
        old, new = [pod_address(3 * sample + each) for each in range(3)], next(self._spares)
        self._set_pods(sample, old, starting=[new])
        self.peer.controller.rest()
        started = time.monotonic()
        self._set_pods(sample, [*old, new])
        return self._milliseconds(started, lambda: answers(_WHERE, host(sample)) == new)

    def rolling_update(self):
        """Replaces one Service's pods. Returns the failed and sent requests, the reloads, and the history before."""
        number = self.world.services - 1
        ready = [next(self._spares) for _ in range(ROLLING_PODS)]
        self._set_pods(number, ready)
        self.peer.controller.until(lambda: answers(_WHERE, host(number)) in ready, 60)
        self.peer.controller.rest()
        reloads, history = self.peer.reloads(), self.peer.history()
        with _under_load(_WHERE, host(number)) as results:
            for _ in range(ROLLING_PODS // ROLLING_BATCH):
                ready = self._replace_batch(number, ready)
            time.sleep(PRE_STOP_SECONDS)
        assert set(results) & set(ready[-ROLLING_BATCH:]), "the last pods got no request"
        self.peer.controller.rest()
        return results.count(None), len(results), self.peer.reloads() - reloads, history

    def _replace_batch(self, number, ready):
        new = [next(self._spares) for _ in range(ROLLING_BATCH)]
        old, staying = ready[:ROLLING_BATCH], ready[ROLLING_BATCH:]
        self._set_pods(number, ready, starting=new)
        self._set_pods(number, ready + new)
        self._set_pods(number, staying + new, terminating=old)
        time.sleep(PRE_STOP_SECONDS)
        self.backends.stop(old)
        self._set_pods(number, staying + new)
        return staying + new

    def undo(self):
        for each in self.created:
            self.kube.delete(each["kind"], each["metadata"]["name"], each["metadata"]["namespace"])
        self.kube.apply(*map(first_pods, self.changed))

    def _set_pods(self, number, ready, **others):
        self.changed.add(number)
        body = pods(number, ready, **others)
        metadata = body["metadata"]
        self._start(pods_behind(body), besides=pods_behind(first_pods(number)))
        self.kube.patch("EndpointSlice", metadata["name"], metadata["namespace"], {"endpoints": body["endpoints"]})

    def _start(self, bodies, besides=()):
        new = [each for each in bodies if each not in besides and each not in self.created]
        self.created += new
        self.world.create(new)

    def _until_served(self, objects, new_host):
        self._start([each for each in objects if each["kind"] == "Pod"])
        objects = [each for each in objects if each["kind"] != "Pod"]
        self.peer.controller.rest()
        assert not answers(_WHERE, new_host)
        self.created += objects
        started = time.monotonic()
        for each in objects:
            self.kube.create(each)
        return self._milliseconds(started, lambda: answers(_WHERE, new_host))

    def _milliseconds(self, started, condition):
        self.peer.controller.until(condition, 120, pause=0.003)
        return 1000 * (time.monotonic() - started)


def _http_route(number, name=None):
    """To the Service of that number."""
    namespace, service = ref(number).split("/")
    name = name or service
    return gateways.route(f"{namespace}/{name}", service, ["team-0/front"], hostnames=[f"{name}.example"])


def _behind_route(number):
    return [*(body for body in behind_ingress(number) if body["kind"] != "Ingress"), _http_route(number)]


class RouteTrial(Trial):
    """One peer's turn among HTTPRoutes. `controller` is the name under which it writes statuses."""

    def __init__(self, world, peer, controller):
        super().__init__(world, None, peer, _SPARE)
        self.controller = controller

    def measure(self, samples):
        """The milliseconds until each new route answers, those until its status, and the answers during changes."""
        last = self.world.services - 1
        self.peer.controller.until(lambda: all(answers(_GATEWAY, host(number)) for number in (0, last)))
        self.peer.controller.until(self._all_have_statuses, pause=2)
        served, shown = zip(*map(self._new_route, range(samples)), strict=True)
        return served, shown, self._change_route(last)

    def _has_status(self, body):
        return any(entry["controllerName"] == self.controller for entry in body.get("status", {}).get("parents", ()))

    def _all_have_statuses(self):
        routes = self.kube.request("GET", "/apis/gateway.networking.k8s.io/v1/httproutes")["items"]
        return all(map(self._has_status, routes))

    def _new_route(self, sample):
        body = _http_route(sample, f"new-{sample}")
        name, namespace = body["metadata"]["name"], body["metadata"]["namespace"]
        conditions = (
            lambda: answers(_GATEWAY, f"{name}.example"),
            lambda: self._has_status(self.kube.get("HTTPRoute", name, namespace)),
        )
        self.peer.controller.rest()
        assert not answers(_GATEWAY, f"{name}.example")
        self.created.append(body)
        started = time.monotonic()
        self.kube.create(body)
        with ThreadPoolExecutor(2) as pool:
            return tuple(pool.map(lambda condition: self._milliseconds(started, condition), conditions))

    def _change_route(self, number):
        """Sends it to a second Service and back. That one is new to the balancer, and comes with a filter."""
        namespace, name = ref(number).split("/")
        addresses = [pod_address(_SPARE + place) for place in range(3)]
        endpoints = pods(number + NAMESPACES, addresses)
        (service,) = (body for body in behind_ingress(number + NAMESPACES) if body["kind"] == "Service")
        self._start([*pods_behind(endpoints), service, endpoints])
        header = {"type": "RequestHeaderModifier", "requestHeaderModifier": {"set": [{"name": "Turn", "value": "2"}]}}
        second = {"backendRefs": [gateways.reference(service["metadata"]["name"], port=80)], "filters": [header]}
        turns = [([second], True), (_http_route(number)["spec"]["rules"], False)]
        self.peer.controller.rest()
        with _under_load(_GATEWAY, host(number)) as results:
            for rules, is_second in turns * (ROUTE_CHANGES // 2):
                self.kube.patch("HTTPRoute", name, namespace, {"spec": {"rules": rules}})
                self._until_answered_by(number, addresses, is_second)
        return results

    def _until_answered_by(self, number, addresses, expected):
        def has_changed():
            answer = answers(_GATEWAY, host(number))
            return answer and (answer in addresses) == expected

        self.peer.controller.until(has_changed, 120)


LATENCIES = {
    "ingress": (Trial.new_ingress, "A new Ingress for a served Service, until its first 200", "1x"),
    "service": (Trial.new_service, "A new Ingress and Service, until the first 200", "0.3x"),
    "pod": (Trial.ready_pod, "A pod becomes ready, until it gets a request", "1x"),
}
_OF_INGRESSES = (*LATENCIES, "rolling")
FIGURES = (*_OF_INGRESSES, "route")


def _take_turn(trial, options):
    found, peer = {}, trial.peer
    peer.controller.until(lambda: all(answers(_WHERE, host(number)) for number in (0, trial.world.services - 1)))
    for name, (measure, _, _) in LATENCIES.items():
        if name in options.figures:
            peer.controller.rest()  # The agent counts a reload only after its first request can be answered.
            reloads = peer.reloads()
            found[name] = [measure(trial, sample) for sample in range(options.samples)]
            found[f"{name} reloads"] = peer.reloads() - reloads
    if "rolling" in options.figures:
        found["rolling"] = trial.rolling_update()
    return found


def against_traefik(folder, options):
    for name, figures, measure in (
        ("ingresses", _OF_INGRESSES, _among_ingresses),
        ("routes", ["route"], _among_routes),
    ):
        if set(figures) & set(options.figures):
            (folder / name).mkdir()
            yield from measure(folder / name, options)


def _among_routes(folder, options):
    with World(folder) as world, Pods(folder, sandbox_env(folder / "home")):
        world.kube.kubectl("apply", "--server-side", "--filename", ROOT / ".tools/conformance/crds/standard")
        world.kube.kubectl("wait", "--for=condition=Established", "crd", "--all")
        world.kube.apply(_http_route(0))  # which also tells the client where the kind is
        world.kube.delete("HTTPRoute", *reversed(ref(0).split("/")))
        world.grow(options.ingresses, NODES, _behind_route)
        theirs = _turn_among_routes(
            world, _traefik(world, "kubernetesgateway", _GATEWAY), "traefik.io/gateway-controller", options
        )
        ours = _turn_among_routes(world, _ours(world), CONTROLLER, options, addresses=[{"value": _GATEWAY[0]}])
    among = f"among {options.ingresses:,}"
    yield Measure(f"A new HTTPRoute, until its first 200, {among}", "ms", ours[0], theirs[0], "Traefik", "0.15x")
    yield Measure(f"A new HTTPRoute, until its status is written, {among}", "ms", ours[1], theirs[1], "Traefik", "1x")
    label = f"{ROUTE_CHANGES} changes to an HTTPRoute: failed requests, of {len(ours[2]):,}"
    yield Measure(label, "", [ours[2].count(None)], [theirs[2].count(None)], "Traefik", "0")


def _turn_among_routes(world, starting, controller, options, **spec):
    front = gateways.gateway("team-0/front", gateways.listener(port=_GATEWAY[1]), **spec)
    world.kube.apply(gateways.gateway_class("edge", controller), front)
    with starting as peer:
        trial = RouteTrial(world, peer, controller)
        results = trial.measure(options.samples)
    trial.undo()
    world.kube.delete("Gateway", "front", "team-0")
    world.kube.delete("GatewayClass", "edge")
    return results


def _among_ingresses(folder, options):
    with World(folder) as world, Pods(folder, sandbox_env(folder / "home")) as backends:
        world.grow(options.ingresses, NODES, behind_ingress)
        controller = {"controller": "traefik.io/ingress-controller"}
        world.kube.apply({"kind": "IngressClass", "metadata": {"name": "edge"}, "spec": controller})
        with _traefik(world) as peer:
            trial = Trial(world, backends, peer, _SPARE)
            theirs = _take_turn(trial, options)
        trial.undo()
        world.kube.delete("IngressClass", "edge")
        with _ours(world) as peer:
            ours = _take_turn(Trial(world, backends, peer, 2 * _SPARE), options)
    for name, (_, label, goal) in LATENCIES.items():
        if name in ours:
            yield Measure(f"{label}, among {options.ingresses:,}", "ms", ours[name], theirs[name], "Traefik", goal)
    if "pod" in ours:
        yield Measure(f"Reloads for {options.samples} such pods", "", [ours["pod reloads"]], goal="0")
    if "rolling" in ours:
        failed, sent, reloads, history = ours["rolling"]
        history = peer.history() - history  # Only now, since `watch` may record an update as it stops.
        label = f"A rolling update of {ROLLING_PODS} pods"
        yield Measure(f"{label}: failed requests, of {sent:,}", "", [failed], theirs["rolling"][:1], "Traefik", "0")
        yield Measure(f"{label}: reloads", "", [reloads], goal="0")
        yield Measure(f"{label}: entries in the stack's history", "", [history], goal="2")
