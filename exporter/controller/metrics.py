"""What the controller tells the outside: metrics, probes, and findings as Kubernetes Events."""

import contextlib
import hashlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from prometheus_client import (
    CollectorRegistry,
    Histogram,
    Metric,
    ProcessCollector,
    write_to_textfile,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.parser import text_string_to_metric_families

from exporter.errors import ExporterError
from exporter.frozen import frozen
from exporter.kube.api import ApiError, Json, KubeApi, NamespaceGone, Place
from exporter.model.findings import Finding, plain, shortened
from exporter.model.kinds import KINDS
from exporter.model.objects import FIELD_MANAGER, ClusterObject, Namespaced
from exporter.pipeline import Run
from exporter.planner.result import Plan
from exporter.probes import Answer, ProbeServer, metrics_answer

PREFIX = "service_exporter_"
_LAST_SUCCESS = "last_success_timestamp_seconds"


@dataclass(eq=False)
class Metrics:
    stack: str
    last_success: float = 0
    last_run: float = 0
    seconds: float = 0
    succeeded: bool = False
    plan: Plan | None = None

    def finished(self, succeeded: bool, seconds: float) -> None:
        self.last_run, self.seconds, self.succeeded = time.time(), seconds, succeeded
        if succeeded:
            self.last_success = self.last_run

    def collect(self) -> Iterator[Metric]:
        yield self.gauge(_LAST_SUCCESS, "When Consul was last known to match the cluster.", self.last_success)
        yield self.gauge("last_run_timestamp_seconds", "When the last run ended.", self.last_run)
        yield self.gauge("last_run_duration_seconds", "How long it took.", self.seconds)
        yield self.gauge("last_run_success", "0 if it failed, or a guard stopped or held it.", self.succeeded)
        if (plan := self.plan) is None:
            return
        held = sum(change.action == "delete" for change in plan.withheld)
        guards = len(plan.blocked_by("stop", "stop-up", "hold"))
        yield self.gauge("keys", "Consul keys in the plan.", len(plan.entries))
        yield self.gauge("held_deletions", "Keys that a guard keeps from being deleted.", held)
        yield self.gauge("blocking_guards", "Guards that stop or hold the plan.", guards)
        findings = GaugeMetricFamily(f"{PREFIX}findings", "Findings in the plan.", labels=["stack", "severity"])
        for severity in ("error", "warning"):
            findings.add_metric([self.stack, severity], sum(finding.severity == severity for finding in plan.findings))
        yield findings

    def gauge(self, name: str, meaning: str, value: float) -> Metric:
        family = GaugeMetricFamily(PREFIX + name, meaning, labels=["stack"])
        family.add_metric([self.stack], float(value))
        return family


def write_metrics(file: Path, metrics: Metrics) -> None:
    """Atomically. A failed run keeps the file's last success, and its stack's name if it never learnt that."""
    with contextlib.suppress(OSError, ValueError):
        for family in text_string_to_metric_families(file.read_text()):
            for sample in family.samples if family.name == PREFIX + _LAST_SUCCESS else ():
                if metrics.stack in ("", stack := sample.labels.get("stack", "")):
                    metrics.stack, metrics.last_success = stack, metrics.last_success or sample.value
    registry = CollectorRegistry(auto_describe=False)
    registry.register(metrics)
    try:
        write_to_textfile(str(file), registry)
    except OSError as error:
        raise ExporterError(f"--metrics-file: cannot write {file}: {error.strerror}; name a writable folder") from None


_UPDATE_BUCKETS = (1, 2, 4, 8, 15, 30, 60, 120, 300)


@frozen
class Health:
    """Each problem is None when all is well."""

    leader: bool
    events: int
    stuck: str | None
    consul: str | None
    cluster: str | None
    last_pass: str | None

    def problems(self, path: str) -> list[str] | None:
        live = [self.stuck]
        ready = [*live, self.consul, self.cluster]
        causes = {"/livez": live, "/readyz": ready, "/healthz": [*ready, self.last_pass]}.get(path)
        return None if causes is None else list(dict.fromkeys(filter(None, causes)))


class WatchMetrics(Metrics):
    def __init__(self, stack: str, health: Callable[[], Health]) -> None:
        super().__init__(stack)
        self.health, self.failures = health, 0
        self.registry = CollectorRegistry(auto_describe=False)
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self._updates = Histogram(
            f"{PREFIX}update_duration_seconds", "Updates.", ["stack"], registry=self.registry, buckets=_UPDATE_BUCKETS
        ).labels(stack)

    def updated(self, seconds: float) -> None:
        self._updates.observe(seconds)

    def collect(self) -> Iterator[Metric]:
        health = self.health()
        yield from super().collect()
        yield self.gauge("leader", "1 on the replica that updates.", health.leader)
        yield self.gauge("consul_up", "1 while Consul answers.", health.consul is None)
        yield self.gauge("cluster_up", "1 while the caches follow the API server.", health.cluster is None)
        for name, meaning, value in (
            ("failures", "Passes that failed.", self.failures),
            ("watch_events", "Events from the API server, whether or not they mattered.", health.events),
        ):
            counter = CounterMetricFamily(PREFIX + name, meaning, labels=["stack"])
            counter.add_metric([self.stack], value)
            yield counter


class HealthServer(ProbeServer):
    def __init__(self, listen: tuple[str, int], metrics: WatchMetrics) -> None:
        self._metrics = metrics
        super().__init__(listen, self._answer)

    def _answer(self, path: str, _local: str) -> Answer:
        if path == "/metrics":
            return metrics_answer(self._metrics.registry)
        health = self._metrics.health()
        if (problems := health.problems(path)) is None:
            return Answer(404, "try /livez, /readyz, /healthz or /metrics\n")
        if problems:
            return Answer(503, "".join(f"{plain(line)}\n" for problem in problems for line in problem.split("\n")))
        return Answer(200, "ok: leader\n" if health.leader else "ok: standby\n")


log = logging.getLogger(__name__)

PAUSE_SECONDS = 0.05  # between Events, to spare the API server when there are thousands
_LONGEST_MESSAGE = 1000


def event_for(finding: Finding, target: ClusterObject) -> Json:
    """Its name comes from what it says, so a new leader's copy is refused as a duplicate."""
    kind = finding.object.partition("/")[0]
    # A Node's Events carry its name for a UID, as the kubelet's do.
    namespace, uid = (target.namespace, target.uid) if isinstance(target, Namespaced) else ("", target.name)
    digest = hashlib.sha256(f"{uid} {finding.object} {finding.message}".encode()).hexdigest()[:16]
    now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    version = KINDS[kind].api_version
    involved = {"apiVersion": version, "kind": kind, "namespace": namespace, "name": target.name, "uid": uid}
    return {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"namespace": namespace or "default", "name": f"{target.name[:200].rstrip('.-')}.{digest}"},
        "involvedObject": involved,
        "type": "Warning",
        "reason": "ExportError" if finding.severity == "error" else "ExportWarning",
        "message": shortened(plain(finding.message), _LONGEST_MESSAGE),
        "source": {"component": FIELD_MANAGER},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }


class Reporter:
    """Sends in the background, so that Events never delay or fail an update."""

    def __init__(self, connect: Callable[[], KubeApi] | None) -> None:
        self._connect = connect
        self._logged: set[Finding] = set()
        self._wanted: dict[str, Json] = {}  # by name
        self._woken = threading.Event()
        if connect:
            threading.Thread(target=self._send_all, args=(connect,), name="events", daemon=True).start()

    def report(self, run: Run, refusals: tuple[Finding, ...] = ()) -> None:
        """`refusals` are the findings that a cloud has given."""
        findings = (*run.plan.findings, *refusals)
        for finding in findings:
            if finding not in self._logged:
                log.log(logging.ERROR if finding.severity == "error" else logging.WARNING, "%s", plain(str(finding)))
        self._logged = set(findings)
        if self._connect:
            objects = {subject.owner: subject for subject in run.inputs.snapshot.objects} if findings else {}
            events = (event_for(finding, objects[finding.object]) for finding in findings if finding.object in objects)
            self._wanted = {event["metadata"]["name"]: event for event in events}
            self._woken.set()

    def _send_all(self, connect: Callable[[], KubeApi]) -> None:
        sent: set[str] = set()
        warned, pause = False, threading.Event()
        while self._woken.wait():
            self._woken.clear()
            wanted = self._wanted
            sent &= wanted.keys()
            for name in sorted(wanted.keys() - sent):
                try:
                    connect().open("create", Place("Event", wanted[name]["metadata"]["namespace"]), body=wanted[name])
                except NamespaceGone:
                    pass  # Its object is going too.
                except ExporterError as error:
                    status = error.status if isinstance(error, ApiError) else 0
                    if status != 409 and not warned:
                        log.warning("findings are not reaching their objects as Events: %s", error)
                        warned = True
                    if status in (0, 401, 429) or status >= 500:
                        break  # The rest are tried again after the next plan.
                sent.add(name)
                pause.wait(PAUSE_SECONDS)
