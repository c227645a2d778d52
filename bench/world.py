"""A cluster of one size, with its Consul and its stack."""

import itertools
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from bench.objects import NAMESPACES, bench_node, bench_service
from exporter.model.annotations import KSE
from tests.builders import key_of
from tests.sandbox import Project
from tests.sandbox.processes import Child

# A child's peak starts at its parent's, so it is measured from a small one.
_PEAK = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)"
)
UP = ("pulumi", "up", "--yes", "--skip-preview", "--non-interactive", "--stack", "prod")
PREVIEW = ("pulumi", "preview", "--expect-no-changes", "--non-interactive", "--stack", "prod")
SYNC = ("service-exporter", "sync")


def timed(stack, *argv, expect="", cwd=None):
    """Seconds from start to exit. It must succeed, and print `expect`."""
    log = stack.dir / "last.log"
    with log.open("w") as output:
        started = time.monotonic()
        child = Child(argv, cwd=cwd or stack.dir, env=stack.env, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        code = child.wait()
        seconds = time.monotonic() - started
    child.end()
    if code or (expect and expect not in log.read_text()):
        raise RuntimeError(f"{' '.join(argv)} exited {code}:\n{log.read_text()[-2000:]}")
    return seconds


def peak_mib(stack, *argv):
    command = [sys.executable, "-S", "-c", _PEAK, *argv]
    return float(subprocess.run(command, cwd=stack.dir, env=stack.env, capture_output=True, check=True).stdout)


class World:
    def __init__(self, folder, kube, consul):
        self.folder, self.kube, self.consul = folder, kube, consul
        self.services = self.nodes = 0
        self.stack = None  # None until the current size has been imported
        self._edits = itertools.count()
        empty = Project(folder / "empty", kube, consul)
        (empty.dir / "__main__.py").write_text("")
        self._empty = empty.stack("prod")
        self._empty.up()

    def grow(self, services, nodes):
        for number in range(NAMESPACES):
            self.kube.apply({"kind": "Namespace", "metadata": {"name": f"team-{number}"}})
        objects = itertools.chain(
            map(bench_service, range(self.services, services)), map(bench_node, range(self.nodes, nodes))
        )
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(self._create, objects))
        self.services, self.nodes, self.stack = services, nodes, None

    def _create(self, body):
        namespace = body["metadata"].get("namespace")
        self.kube.request("POST", f"/api/v1/namespaces/{namespace}/services" if namespace else "/api/v1/nodes", body)

    def first_sync(self):
        """Into an empty Consul, with a stack that has no state yet."""
        self.consul.reset()
        shutil.rmtree(self.folder / "project", ignore_errors=True)
        self.stack = Project(self.folder / "project", self.kube, self.consul).stack("prod", {"clusterId": "prod"})
        self.stack.init()
        return timed(self.stack, *SYNC, expect=f"{self.services + 2} created")

    def imported(self):
        if self.stack is None:
            self.first_sync()
        return self.stack

    def empty_up(self):
        return timed(self._empty, *UP)

    def edit(self):
        """Changes one Service. Returns a test of whether Consul shows it."""
        number = next(self._edits)
        name, text = f"app-{number % NAMESPACES}", f"edit-{number}.example"
        namespace = f"team-{number % NAMESPACES}"
        patch = {"metadata": {"annotations": {f"{KSE}load-balancer-dns-name": text}}}
        self.kube.request("PATCH", f"/api/v1/namespaces/{namespace}/services/{name}", patch)
        key = key_of(f"{namespace}-{name}")
        return lambda: text in self.consul.values(key)[key]
