"""From an object as written to the object that the API server would store, or the reasons why it would not."""

from collections.abc import Collection, Sequence

from exporter.errors import ExporterError
from exporter.manifests.manifest import Body, api_version_of
from exporter.manifests.text import printable
from exporter.model.kinds import KINDS
from exporter.model.objects import ClusterObject
from exporter.model.schema.common import any_text
from exporter.model.schema.parts import CheckedPart
from exporter.model.schema.routed_kinds import unrelated_config_map
from exporter.model.schema.shapes import FieldPath, Problem, Problems, map_of
from exporter.model.selectors import parse_selector
from exporter.model.settings import Settings

MAX_PROBLEMS = 30
_LABELS = map_of(any_text)
DEFAULT_LABELS: Collection[str] = (Settings.model_fields["config_map_label"].default,)


def check_object(written: Body, labels: Collection[str] = DEFAULT_LABELS) -> tuple[Body, list[Problem]]:
    """A copy without nulls and with defaults. It can be trusted only if there are no problems."""
    body, problems, _ = check_and_decode(written, labels)
    return body, problems


def check_and_decode(written: Body, labels: Collection[str]) -> tuple[Body, list[Problem], ClusterObject | None]:
    """`labels` holds the `configMapLabel` of each stack that will read the object."""
    report = Problems()
    part = CheckedPart(written, (), report)
    describe = unrelated_config_map if is_unrelated_config_map(written, labels) else KINDS[written["kind"]].decode
    assert describe, f"a {written['kind']} cannot be read"
    decoded = describe(part)
    body = part.finish()
    if report.problems:
        return body, report.problems, None
    if body["kind"] == "Service":
        _check_service(body["spec"], report)
    elif body["kind"] == "Ingress" and body["apiVersion"] == api_version_of("Ingress"):
        _check_ingress(body["spec"], report)
    return body, report.problems, decoded


def is_unrelated_config_map(body: Body, labels: Collection[str] = DEFAULT_LABELS) -> bool:
    """Only a ConfigMap that one of the selectors matches can ask for a route."""
    if body["kind"] != "ConfigMap":
        return False
    metadata = body.get("metadata")
    given = metadata.get("labels") if isinstance(metadata, dict) else None
    found = _LABELS(given, (), Problems()) if isinstance(given, dict) else {}
    return not any(parse_selector(selector).matches(found) for selector in labels)


def refuse(problems: Sequence[str]) -> None:
    """Raises if there are any problems, showing the first screenful."""
    lines = [printable(problem) for problem in problems[:MAX_PROBLEMS]]
    if len(problems) > MAX_PROBLEMS:
        lines.append(f"... and {len(problems) - MAX_PROBLEMS} more problems; fix these and run again")
    if lines:
        raise ExporterError(*lines)


def _check_service(spec: Body, report: Problems) -> None:
    ports = spec.get("ports", [])
    headless = spec.get("clusterIP") == "None" or spec.get("clusterIPs") == ["None"]
    if not ports and not headless and spec["type"] != "ExternalName":
        report.add(("spec", "ports"), "is missing or empty; add a port, or check whether the file was cut short")
    first_use: dict[tuple[object, ...], int] = {}
    for index, port in enumerate(ports):
        if len(ports) > 1 and "name" not in port:
            report.add(("spec", "ports", index, "name"), "is missing; name every port when there are several")
        for key, protocol in (("name", ""), ("port", port["protocol"]), ("nodePort", port["protocol"])):
            if key in port and (first := first_use.setdefault((key, port[key], protocol), index)) != index:
                report.wrong(("spec", "ports", index, key), port[key], f"ports[{first}] has the same, so change one")


def _check_ingress(spec: Body, report: Problems) -> None:
    if "defaultBackend" in spec:
        _check_backend(spec["defaultBackend"], ("spec", "defaultBackend"), report)
    elif not spec.get("rules"):
        report.add(("spec", "rules"), "is missing or empty; add a rule or a defaultBackend")
    for rule_index, rule in enumerate(spec.get("rules", ())):
        for index, path in enumerate(rule.get("http", {}).get("paths", ())):
            _check_backend(path["backend"], ("spec", "rules", rule_index, "http", "paths", index, "backend"), report)


def _check_backend(backend: Body, path: FieldPath, report: Problems) -> None:
    if ("service" in backend) == ("resource" in backend):
        report.wrong(path, backend, "give either a service, with a name and a port, or a resource")
    elif "service" in backend:
        port = backend["service"]["port"]
        if bool(port.get("name")) == bool(port.get("number")):
            report.wrong((*path, "service", "port"), port, "give either a name or a number")
