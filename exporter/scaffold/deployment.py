"""`init --from-deployment`: turns the variables of a kube-service-exporter Deployment or DaemonSet into settings."""

import ipaddress
import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import field
from typing import Any

from exporter.errors import ExporterError
from exporter.frozen import frozen
from exporter.manifests.reader import read_manifests
from exporter.model.annotations import BOOLEANS
from exporter.model.setting_types import suggestion
from exporter.model.settings import parse_settings

_REFERENCE = re.compile(r"\$\$|\$\(([^)]*)\)")
_SECRET_NAME = re.compile("TOKEN|AUTH|SECRET|PASSWORD", re.IGNORECASE)
_ORIGINS = {"secretKeyRef": "a Secret", "configMapKeyRef": "a ConfigMap that the file lacks", "fieldRef": "the pod"}

_WORKLOADS = ("Deployment", "DaemonSet", "StatefulSet")
_ADDRESS = "consul:address"
_OWN_PROCESS = (
    *("KSE_POD_NAME", "KSE_HTTP_IP", "KSE_HTTP_PORT", "KSE_SERVICE_RESYNC_PERIOD", "KSE_MAX_REQUEUE_COUNT"),
    *("KSE_DOGSTATSD_ENABLED", "KSE_DOGSTATSD_HOST", "KSE_DOGSTATSD_PORT", "KSE_DOGSTATSD_TAGS"),
)


@frozen
class Note:
    text: str
    setting: str = ""  # giving this one with --set settles it


@frozen
class Imported:
    values: dict[str, Any] = field(default_factory=dict)  # by namespace:key
    notes: list[Note] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)  # variables with no counterpart


@frozen
class _Unknown:
    """A value that exists only once the pod runs."""

    reason: str


@frozen
class _Environment:
    variables: dict[str, str | _Unknown]
    unread: list[str]  # envFrom sources, any of which may hold more


def read_deployment(path: str) -> Imported:
    manifests = read_manifests([path], kinds=(*_WORKLOADS, "ConfigMap"))
    by_container: dict[str, Imported] = {}
    for workload in (manifest for manifest in manifests if manifest.body["kind"] in _WORKLOADS):
        config_maps = {
            manifest.body["metadata"]["name"]: manifest.body.get("data", {})
            for manifest in manifests
            if manifest.id.startswith(f"ConfigMap/{workload.body['metadata']['namespace']}/")
        }
        for container in workload.body.get("spec", {}).get("template", {}).get("spec", {}).get("containers", []):
            environment = _environment_of(container, config_maps)
            named = any(name.startswith("KSE_") for name in environment.variables)
            if named or (environment.unread and "kube-service-exporter" in container.get("image", "")):
                script = " ".join([*container.get("command", []), *container.get("args", [])])
                by_container[f"{workload.id} ({container.get('name', 'unnamed')})"] = _convert(environment, script)
    if not by_container:
        raise ExporterError(
            f"{path}: no Deployment or DaemonSet here has a container with KSE_ variables; "
            "pass what `kubectl get deployment NAME -o yaml` prints"
        )
    first, *others = by_container.values()
    if any(other.values != first.values for other in others):
        raise ExporterError(
            f"{path}: {' and '.join(by_container)} have different KSE_ settings; pass a file with one of them"
        )
    return first


def _environment_of(container: Mapping[str, Any], config_maps: Mapping[str, Mapping[str, str]]) -> _Environment:
    """`config_maps` holds the data of those in the container's namespace, by name."""
    variables: dict[str, str | _Unknown] = {}
    unread = []
    for origin in container.get("envFrom", []):
        kind, name = ("Secret", _field(origin, "secretRef", "name"))
        if "configMapRef" in origin:
            kind, name = "ConfigMap", _field(origin, "configMapRef", "name")
        if kind == "ConfigMap" and name in config_maps:
            variables |= {f"{origin.get('prefix', '')}{key}": value for key, value in config_maps[name].items()}
        else:
            unread.append(f"the {kind} {name}")
    for entry in container.get("env", []):
        if origin := entry.get("valueFrom"):
            variables[entry["name"]] = _value_from(origin, config_maps)
        else:
            variables[entry["name"]] = _expanded(entry.get("value", ""), variables)
    return _Environment(variables, unread)


def _field(origin: Mapping[str, Any], reference: str, name: str) -> str:
    referred = origin.get(reference)
    return str(referred.get(name, "")) if isinstance(referred, dict) else ""


def _value_from(value_from: Mapping[str, Any], config_maps: Mapping[str, Mapping[str, str]]) -> str | _Unknown:
    data = config_maps.get(_field(value_from, "configMapKeyRef", "name"), {})
    if (key := _field(value_from, "configMapKeyRef", "key")) in data:
        return data[key]
    if _field(value_from, "fieldRef", "fieldPath") == "status.hostIP":
        return _Unknown("is the address of the pod's own node (valueFrom)")
    origin = next((text for name, text in _ORIGINS.items() if name in value_from), "outside the file")
    return _Unknown(f"comes from {origin} (valueFrom)")


def _expanded(text: str, earlier: Mapping[str, str | _Unknown]) -> str | _Unknown:
    """As the kubelet does, except that nothing which may be a credential is filled in."""
    for match in _REFERENCE.finditer(text):
        name = match[1]
        if name is not None and (_SECRET_NAME.search(name) or not isinstance(earlier.get(name), str)):
            return _Unknown(f"depends on $({name}), which only the running pod can fill in")
    return _REFERENCE.sub(lambda match: "$" if match[1] is None else str(earlier[match[1]]), text)


def _selectors(text: str) -> list[str]:
    text = text.strip()
    try:
        return list(json.loads(text)) if text.startswith("[") else [text]
    except ValueError:
        raise ValueError(f"{text!r:.200} starts with [ and is not a JSON list") from None


def _integer(text: str) -> int:
    """Go reads it, so a leading zero means octal."""
    try:
        if text == text.strip() and text.isascii():
            return int(text, 8 if re.fullmatch("0[0-9]+", text) else 0)
    except ValueError:
        pass
    raise ValueError(f"{text!r:.200} is not a number, and kube-service-exporter took it for 0")


def _boolean(text: str) -> bool:
    if text not in BOOLEANS:
        raise ValueError(f"{text!r:.200} is not true or false, and kube-service-exporter took it for false")
    return BOOLEANS[text]


_SETTINGS: dict[str, tuple[str, Callable[[str], Any]]] = {
    "KSE_CLUSTER_ID": ("exporter:clusterId", str),
    "KSE_CONSUL_KV_PREFIX": ("exporter:kvPrefix", str),
    "KSE_SERVICES_KEY_TEMPLATE": ("exporter:servicesKeyTemplate", str),
    "KSE_NAMESPACE_LIST": ("exporter:namespaces", str.split),
    "KSE_NODE_SELECTOR": ("exporter:nodeSelectors", _selectors),
    "KSE_MIN_SELECTOR_NODES": ("exporter:nodeMinCount", _integer),
    "KSE_SERVICES_ENABLED": ("exporter:catalog", _boolean),
    "KSE_CONSUL_DATACENTER": ("consul:datacenter", str),
    "CONSUL_NAMESPACE": ("consul:namespace", str),
    "CONSUL_HTTP_SSL": ("consul:scheme", lambda text: "https" if _boolean(text) else "http"),
}
_KNOWN = (*_SETTINGS, *_OWN_PROCESS, "KSE_CONSUL_HOST", "KSE_CONSUL_PORT")


def _convert(environment: _Environment, script: str) -> Imported:
    # kube-service-exporter takes an empty variable for an unset one.
    variables = {name: value for name, value in environment.variables.items() if value != ""}
    result = Imported(dropped=[name for name in variables if name in _OWN_PROCESS])
    for name, (key, parse) in _SETTINGS.items():
        try:
            if name in variables:
                result.values[key] = _checked(key, parse(_known(variables[name])))
        except ValueError as error:
            result.notes.append(Note(f"{name} was not copied: {error}. Set {key} yourself.", key))
    if "KSE_CLUSTER_ID" not in variables:
        key = "exporter:clusterId"
        result.notes.append(Note(f"KSE_CLUSTER_ID is not in the file. {key} must be the id that it ran with.", key))
    _add_address(variables, result)
    result.notes.extend(map(Note, _other_notes(variables, environment.unread, script)))
    return result


def _known(value: str | _Unknown) -> str:
    if isinstance(value, _Unknown):
        raise ValueError(f"it {value.reason}")
    return value


def _checked(key: str, value: Any) -> Any:
    if key.startswith("exporter:"):
        try:
            parse_settings({"clusterId": "any", key.removeprefix("exporter:"): value})
        except ExporterError as error:
            raise ValueError(error.problems[0].partition(": ")[2].rstrip(".")) from None
    return value


def _add_address(variables: dict[str, str | _Unknown], result: Imported) -> None:
    name = "KSE_CONSUL_PORT"
    try:
        port = _integer(_known(variables.get(name, "8500")))
        if not 0 < port < 65536:
            raise ValueError(f"{port} is not a port")
        name = "KSE_CONSUL_HOST"
        if name not in variables:
            raise ValueError("it is unset, which means the agent on 127.0.0.1")
        host = _reachable_host(_known(variables[name]))
    except ValueError as error:
        remedy = f"Set {_ADDRESS} or CONSUL_HTTP_ADDR to an address that works where the stack runs."
        result.notes.append(Note(f"{name} was not copied: {error}. {remedy}", _ADDRESS))
        return
    result.values[_ADDRESS] = f"{host}:{port}"
    if host.count(".") == 1 or host.endswith(".consul"):
        text = f"{name} is {host}, which may resolve only inside the cluster. Check {_ADDRESS}."
        result.notes.append(Note(text, _ADDRESS))


def _reachable_host(host: str) -> str:
    """As it is written before a port."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        if not re.fullmatch(r"[-\w.]+", host, re.ASCII):
            raise ValueError("it is not a bare host name") from None
        if host.lower() == "localhost":
            raise ValueError(f"{host} works only on the node or in the pod") from None
        if "." not in host or re.search(r"\.svc(\.|$)|\.cluster\.local\.?$", host.lower()):
            raise ValueError(f"{host} works only inside the cluster") from None
        return host
    if address.is_loopback or address.is_link_local or address.is_unspecified:
        raise ValueError(f"{host} works only on the node or in the pod")
    return f"[{host}]" if address.version == 6 else host


def _other_notes(variables: dict[str, str | _Unknown], unread: list[str], script: str) -> Iterator[str]:
    """These never quote a value, which may be a credential."""
    for name in variables:
        if name in _KNOWN or name == "CONSUL_HTTP_ADDR":  # kube-service-exporter overrides the second
            continue
        if name.upper().startswith("KSE_"):
            hint = suggestion(name, _KNOWN)
            yield f"{name} is unknown to kube-service-exporter and was not copied{hint if '?' in hint else '.'}"
        elif name.startswith("CONSUL_"):
            yield f"{name} was not copied. Set it in the environment where the stack runs."
    for unread_part in unread:
        yield f"envFrom reads {unread_part}, which was not read here. Copy any KSE_ variables in it yourself."
    if "KSE_" in script:
        yield "The container's command mentions KSE_ variables. Copy any that it sets yourself."
