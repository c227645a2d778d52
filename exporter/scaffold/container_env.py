"""A container's environment, as far as manifests show it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_REFERENCE = re.compile(r"\$\$|\$\(([^)]*)\)")
_SECRET_NAME = re.compile("TOKEN|AUTH|SECRET|PASSWORD", re.IGNORECASE)
_SOURCES = {"secretKeyRef": "a Secret", "configMapKeyRef": "a ConfigMap that the file lacks", "fieldRef": "the pod"}


@dataclass(frozen=True)
class Unknown:
    """A value that exists only once the pod runs."""

    reason: str


@dataclass(frozen=True)
class Environment:
    variables: dict[str, str | Unknown]
    unread: list[str]  # envFrom sources, any of which may hold more


def environment_of(container: Mapping[str, Any], config_maps: Mapping[str, Mapping[str, str]]) -> Environment:
    """`config_maps` holds the data of those in the container's namespace, by name."""
    variables: dict[str, str | Unknown] = {}
    unread = []
    for source in container.get("envFrom", []):
        kind, name = ("Secret", _field(source, "secretRef", "name"))
        if "configMapRef" in source:
            kind, name = "ConfigMap", _field(source, "configMapRef", "name")
        if kind == "ConfigMap" and name in config_maps:
            variables |= {f"{source.get('prefix', '')}{key}": value for key, value in config_maps[name].items()}
        else:
            unread.append(f"the {kind} {name}")
    for entry in container.get("env", []):
        if source := entry.get("valueFrom"):
            variables[entry["name"]] = _value_from(source, config_maps)
        else:
            variables[entry["name"]] = _expanded(entry.get("value", ""), variables)
    return Environment(variables, unread)


def _field(source: Mapping[str, Any], reference: str, name: str) -> str:
    found = source.get(reference)
    return str(found.get(name, "")) if isinstance(found, dict) else ""


def _value_from(source: Mapping[str, Any], config_maps: Mapping[str, Mapping[str, str]]) -> str | Unknown:
    data = config_maps.get(_field(source, "configMapKeyRef", "name"), {})
    if (key := _field(source, "configMapKeyRef", "key")) in data:
        return data[key]
    if _field(source, "fieldRef", "fieldPath") == "status.hostIP":
        return Unknown("is the address of the pod's own node (valueFrom)")
    origin = next((text for name, text in _SOURCES.items() if name in source), "outside the file")
    return Unknown(f"comes from {origin} (valueFrom)")


def _expanded(text: str, earlier: Mapping[str, str | Unknown]) -> str | Unknown:
    """As the kubelet does, except that nothing which may be a credential is filled in."""
    for match in _REFERENCE.finditer(text):
        name = match[1]
        if name is not None and (_SECRET_NAME.search(name) or not isinstance(earlier.get(name), str)):
            return Unknown(f"depends on $({name}), which only the running pod can fill in")
    return _REFERENCE.sub(lambda match: "$" if match[1] is None else str(earlier[match[1]]), text)
