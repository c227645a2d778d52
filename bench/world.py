"""A cluster, with its Consul and its stack."""

import contextlib
import itertools
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote

from bench.objects import NAMESPACES, NODE_PORTS, application, bench_node, ref
from bench.restoring import MOST_CREATED, restore
from bench.running import run
from exporter.model.annotations import KSE
from tests.builders import PREFIX, key_of
from tests.sandbox import ConsulServer, KubeServer, Project

EDGE = {"address": "10.0.0.1", "httpPort": 10080, "httpsPort": 10443}
_LIMITS = {"limits": {"addresses": 1000}}  # five namespaces have all the LoadBalancer Services
SETTINGS = {"clusterId": "prod", "balancers": {"edge": EDGE | _LIMITS}, "pools": {"edge": ["10.0.64.0/18"]}}
UP = ("pulumi", "up", "--yes", "--skip-preview", "--non-interactive", "--stack", "prod")
SYNC = ("service-exporter", "sync")


class World(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.services, self.nodes = folder, 0, 0
        self.kube = self.enter_context(KubeServer(folder / "kube", node_ports=NODE_PORTS))
        self.consul = self.enter_context(ConsulServer(folder / "consul"))
        self.stack = None  # None until Consul and the state hold the cluster at its present size
        self._edits = itertools.count()
        self.create({"kind": "Namespace", "metadata": {"name": f"team-{each}"}} for each in range(NAMESPACES))

    def create(self, objects):
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(self._create, objects))

    def _create(self, body):
        # A Pod cannot be created with its addresses.
        (self.kube.apply if body["kind"] == "Pod" else self.kube.create)(body)

    def grow(self, services, nodes, objects_of=application):
        # Only `application`'s objects can be restored.
        created = max(self.services, min(services, MOST_CREATED)) if objects_of is application else services
        self.create(each for number in range(self.services, created) for each in objects_of(number))
        restore(self.kube, range(created, services))
        self.create(map(bench_node, range(self.nodes, nodes)))
        self.services, self.nodes, self.stack = services, nodes, None

    def new_stack(self):
        """With no state, and an empty Consul."""
        self.consul.reset()
        shutil.rmtree(self.folder / "project", ignore_errors=True)
        self.stack, stack = None, Project(self.folder / "project", self.kube, self.consul).stack("prod", SETTINGS)
        stack.init()
        return stack

    def first_sync(self):
        stack = self.new_stack()
        cost = run(stack, *SYNC)
        self.stack = stack
        return cost

    def imported(self):
        if self.stack is None:
            self.first_sync()
        return self.stack

    def published(self):
        """A stack whose keys are all in Consul. Its state may be empty, since a large one takes the engine so long."""
        if self.stack:
            return self.stack
        stack = self.new_stack()
        run(stack, sys.executable, "-P", str(Path(__file__).with_name("publish.py")))
        return stack

    def count_keys(self):
        with contextlib.suppress(OSError):
            return sum("/leadership/" not in key for key in self.consul.request("GET", f"/v1/kv/{PREFIX}/?keys"))
        return 0

    def edit(self):
        """Gives an exported Service with a route a new host. Returns a wait for the seconds until Consul has it."""
        edit = next(self._edits)
        namespace, name = ref(3 + 10 * (edit % (self.services // 10))).split("/")
        key, text = key_of(f"{namespace}-{name}"), f"edit-{edit}.example"
        index, started = self.consul.entries(key)[key].modify_index, time.monotonic()
        self.kube.patch(
            "Service", name, namespace, {"metadata": {"annotations": {f"{KSE}load-balancer-dns-name": text}}}
        )

        def published():
            value = self.consul.request("GET", f"/v1/kv/{quote(key)}?raw&index={index}&wait=100s")
            seconds = time.monotonic() - started
            assert text in str(value), f"Consul never showed {text}"
            return seconds

        return published
