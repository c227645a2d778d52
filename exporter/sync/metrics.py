"""The metrics that `sync` writes to a file and `watch` serves."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from prometheus_client import CollectorRegistry, Metric, write_to_textfile
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.parser import text_string_to_metric_families

from exporter.errors import ExporterError
from exporter.plan.result import Plan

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
            findings.add_metric([self.stack, severity], sum(each.severity == severity for each in plan.findings))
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
