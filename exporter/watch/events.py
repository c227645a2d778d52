"""Puts each new finding in the log, and on its object as a Kubernetes Event."""

import hashlib
import logging
import threading
from collections.abc import Callable
from datetime import UTC, datetime

from exporter.errors import ExporterError
from exporter.kube.api import ApiError, Json, KubeApi, Place
from exporter.model.findings import Finding
from exporter.model.kinds import KINDS
from exporter.model.objects import FIELD_MANAGER, ClusterObject, Namespaced
from exporter.pipeline import Run
from exporter.report.wording import plain, shortened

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

    def report(self, run: Run) -> None:
        findings = run.plan.findings
        for finding in findings:
            if finding not in self._logged:
                log.log(logging.ERROR if finding.severity == "error" else logging.WARNING, "%s", plain(str(finding)))
        self._logged = set(findings)
        if self._connect:
            objects = {each.owner: each for each in run.inputs.snapshot.objects} if findings else {}
            events = (event_for(each, objects[each.object]) for each in findings if each.object in objects)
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
                except ExporterError as error:
                    status = error.status if isinstance(error, ApiError) else 0
                    if status != 409 and not warned:
                        log.warning("findings are not reaching their objects as Events: %s", error)
                        warned = True
                    if status in (0, 401, 429) or status >= 500:
                        break  # The rest are tried again after the next plan.
                sent.add(name)
                pause.wait(PAUSE_SECONDS)
