"""From an object as written to the object that the API server would store, or the reasons why it would not."""

from collections.abc import Sequence

from exporter.errors import ExporterError
from exporter.manifests.defaults import fill_defaults
from exporter.manifests.manifest import API_VERSIONS, Body
from exporter.manifests.schema import SHAPES, UNRELATED_CONFIG_MAP
from exporter.manifests.shapes import FieldPath, Problem, Problems
from exporter.manifests.text import printable

MAX_PROBLEMS = 30


def check_object(written: Body) -> tuple[Body, list[Problem]]:
    """A copy without nulls and with defaults. It can be trusted only if there are no problems."""
    report = Problems()
    shape = UNRELATED_CONFIG_MAP if is_unrelated_config_map(written) else SHAPES[written["kind"]]
    body: Body = shape(written, (), report)
    if report.problems:
        return body, report.problems
    fill_defaults(body)
    if body["kind"] == "Service":
        _check_service(body["spec"], report)
    elif body["kind"] == "Ingress" and body["apiVersion"] == API_VERSIONS["Ingress"]:
        _check_ingress(body["spec"], report)
    return body, report.problems


def is_unrelated_config_map(body: Body) -> bool:
    """Only a ConfigMap labelled app=loadbalancer can ask for a route."""
    if body["kind"] != "ConfigMap":
        return False
    metadata = body.get("metadata")
    labels = metadata.get("labels") if isinstance(metadata, dict) else None
    return not (isinstance(labels, dict) and labels.get("app") == "loadbalancer")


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
