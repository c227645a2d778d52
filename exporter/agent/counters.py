"""Each route's requests, errors, latency and healthy servers, from HAProxy's own counters."""

import re
import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from exporter.agent.admin import BACKENDS, AdminSession, Command, parse_stat
from exporter.targets.haproxy.backend_sections import BackendSection
from exporter.targets.haproxy.rendering import Rendered

_COLUMNS = ("pxname", "mode", "stot", "hrsp_5xx", "econ", "eresp", "rtime", "ctime", "act")
_LABELS = ["namespace", "object", "cluster"]
_REMEMBERED_PROCESSES = 3

_Labels = tuple[str, str, str]


@dataclass
class CounterReading:
    """One process's counters. They are named after a backend, or after a route where routes share their backends."""

    pid: int = 0
    requests: dict[str, int] = field(default_factory=dict)
    errors: dict[str, int] = field(default_factory=dict)
    milliseconds: dict[str, int] = field(default_factory=dict)  # by backend: the mean of its last 1,024 requests
    up: dict[str, int] = field(default_factory=dict)  # by backend


def read_counters(session: AdminSession) -> CounterReading:
    reading = CounterReading(session.pid)
    for row in parse_stat(session.send(Command(("show", "stat", "-1", str(BACKENDS), "-1"))), _COLUMNS):
        name, is_http = row["pxname"], row["mode"] == "http"
        reading.requests[name] = int(row["stot"])
        reading.errors[name] = int(row["hrsp_5xx"]) if is_http else int(row["econ"]) + int(row["eresp"])
        reading.milliseconds[name] = int(row["rtime" if is_http else "ctime"])
        reading.up[name] = int(row["act"])
    for line in session.send(Command(("show", "table", "routes"))).splitlines():
        if "key" in (entry := dict(re.findall(r"(\w+)=(\S+)", line))):
            reading.requests[entry["key"]] = int(entry["http_req_cnt"])
            reading.errors[entry["key"]] = int(entry["http_fail_cnt"]) + int(entry["gpc0"])
    return reading


class RouteCounters:
    """Sums what each HAProxy process has counted, because a reload starts from zero between two scrapes."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._readings: dict[int, CounterReading] = {}  # the last of each recent process
        self._requests: Counter[str] = Counter()
        self._errors: Counter[str] = Counter()

    def read(self, session: AdminSession) -> CounterReading:
        with self._lock:
            reading = read_counters(session)
            before = self._readings.pop(reading.pid, CounterReading())
            self._requests.update(_growth(before.requests, reading.requests))
            self._errors.update(_growth(before.errors, reading.errors))
            self._readings = dict([*self._readings.items(), (reading.pid, reading)][-_REMEMBERED_PROCESSES:])
            return reading

    def keep_only(self, rendered: Rendered) -> None:
        names = {name for each in rendered.backends for name in (each.counter or each.name, _answered_by_us(each))}
        with self._lock:
            for totals in (self._requests, self._errors):
                for name in totals.keys() - names:
                    del totals[name]

    def metrics(self, rendered: Rendered, reading: CounterReading) -> Iterator[Metric]:
        counters: dict[_Labels, set[str]] = {}
        backends: dict[_Labels, dict[str, int]] = {}  # how many servers each has
        for each in rendered.backends:
            labels = (each.source.route.namespace, each.source.route.object, each.source.cluster)
            counters.setdefault(labels, set()).add(each.counter or each.name)
            if each.name not in rendered.closed:
                backends.setdefault(labels, {})[each.name] = len(each.servers)
            if self._requests[answered := _answered_by_us(each)]:
                counters[(*labels[:2], "")] = {answered}

        prefix = "service_exporter_agent_route"
        requests = CounterMetricFamily(f"{prefix}_requests", "HTTP requests, or TCP connections.", labels=_LABELS)
        errors = CounterMetricFamily(f"{prefix}_errors", "5xx answers, or failed TCP connections.", labels=_LABELS)
        latency = GaugeMetricFamily(f"{prefix}_latency_seconds", "Recent mean wait for a server.", labels=_LABELS)
        healthy = GaugeMetricFamily(f"{prefix}_healthy_servers", "Servers that pass their check.", labels=_LABELS)
        servers = GaugeMetricFamily(f"{prefix}_servers", "Servers, healthy or not.", labels=_LABELS)
        for labels, names in counters.items():
            requests.add_metric(labels, sum(self._requests[name] for name in names))
            errors.add_metric(labels, sum(self._errors[name] for name in names))
        for labels, sizes in backends.items():
            busy = {name: min(reading.requests.get(name, 0), 1024) for name in sizes}
            waited = sum(reading.milliseconds.get(name, 0) * count for name, count in busy.items())
            latency.add_metric(labels, waited / max(sum(busy.values()), 1) / 1000)
            healthy.add_metric(labels, sum(reading.up.get(name, 0) for name in sizes))
            servers.add_metric(labels, sum(sizes.values()))
        yield from (requests, errors, latency, healthy, servers)


def _answered_by_us(section: BackendSection) -> str:
    """The counter of a route's redirects and refusals, which reach no cluster."""
    return f"{section.source.route.object}|"


def _growth(before: dict[str, int], now: dict[str, int]) -> dict[str, int]:
    """A counter that has fallen was cleared, or has wrapped round."""
    grown = ((name, count, count - before.get(name, 0)) for name, count in now.items())
    return {name: step if step > 0 else count for name, count, step in grown if step}
