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
from bench.objects import behind_ingress, host, pod_address, pods, ref
from bench.pods import Pods, answers
from bench.world import EDGE, World
from tests.builders import ingress
from tests.sandbox import sandbox_env
from tests.sync.helpers import updates

NODES = 10
ROLLING_PODS, ROLLING_BATCH, PRE_STOP_SECONDS = 100, 10, 2
_WHERE = (EDGE["address"], EDGE["httpPort"])
_SPARE = 100_000  # The pods from this number on belong to no application at first.


@dataclass(frozen=True)
class Peer:
    """A running ingress implementation."""

    controller: running.Daemon
    reloads: Callable = lambda: 0
    history: Callable = lambda: 0


@contextlib.contextmanager
def _traefik(world):
    command = [
        "traefik",
        "--global.checknewversion=false",
        "--global.sendanonymoususage=false",
        "--entrypoints.web.address={}:{}".format(*_WHERE),
        "--providers.providersthrottleduration=0",
        "--providers.kubernetesingress.throttleduration=0",
    ]
    env = sandbox_env(world.folder / "home", world.kube) | {"HOME": str(world.folder)}
    with running.Daemon(command, world.folder / "traefik.log", env) as traefik:
        yield Peer(traefik)


@contextlib.contextmanager
def _ours(world):
    stack = world.imported()
    with running.agent(world.folder, stack.env) as agent, running.watch(stack, "--write-through") as watch:
        agent.wait_until_healthy()
        yield Peer(watch, lambda: json.loads(agent.get("/status").text)["reloads"], lambda: updates(stack))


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
        number, done = self.world.services - 1, threading.Event()
        ready = [next(self._spares) for _ in range(ROLLING_PODS)]
        self._set_pods(number, ready)
        self.peer.controller.until(lambda: answers(_WHERE, host(number)) in ready, 60)
        self.peer.controller.rest()
        reloads, history = self.peer.reloads(), self.peer.history()

        def load():
            results = []
            while not done.wait(0.01):
                results.append(answers(_WHERE, host(number)))
            return results

        with ThreadPoolExecutor(4) as pool:
            clients = [pool.submit(load) for _ in range(4)]
            try:
                for _ in range(ROLLING_PODS // ROLLING_BATCH):
                    ready = self._replace_batch(number, ready)
                time.sleep(PRE_STOP_SECONDS)
            finally:
                done.set()
        results = [each for client in clients for each in client.result()]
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
        self.kube.apply(*(behind_ingress(number)[1] for number in self.changed))

    def _set_pods(self, number, ready, **others):
        self.changed.add(number)
        body = pods(number, ready, **others)
        metadata = body["metadata"]
        self.kube.patch("EndpointSlice", metadata["name"], metadata["namespace"], {"endpoints": body["endpoints"]})

    def _until_served(self, objects, new_host):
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


LATENCIES = {
    "ingress": (Trial.new_ingress, "A new Ingress for a served Service, until its first 200", "1x"),
    "service": (Trial.new_service, "A new Ingress and Service, until the first 200", "3x"),
    "pod": (Trial.ready_pod, "A pod becomes ready, until it gets a request", "1x"),
}
FIGURES = (*LATENCIES, "rolling")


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
