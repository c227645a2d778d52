"""The fields in which two values of a key differ."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from exporter.model.targets import CLOUD_ADDRESS
from exporter.plan.result import Change

# Implied by the key, or by the other fields.
_NOISE = ("hash", "ClusterName", "version", "kind", "namespace", "name")
_DESTINATION = ("service", "servicePort", "group", "nodePort", "pods")


@dataclass(frozen=True)
class Difference:
    field: str
    before: str | None
    after: str | None


def differences(change: Change) -> list[Difference]:
    before, after = _fields(change.before), _fields(change.after)
    return [
        Difference(name, before.get(name), after.get(name))
        for name in dict.fromkeys([*after, *before])
        if before.get(name) != after.get(name)
    ]


def address_text(address: str) -> str:
    return "(cloud's address)" if address == CLOUD_ADDRESS else address


def unseen_difference(change: Change) -> str:
    """What an update changes when no field differs."""
    return "only its owner flags" if change.before == change.after else "only its hash or formatting"


def with_newer_fields(document: dict[str, Any]) -> dict[str, Any]:
    """A route as this release serves it, not the version 1 form that is stored beside it for older agents."""
    newer = document.get("newer")
    return (
        {name: each for name, each in (document | newer).items() if name != "newer"}
        if isinstance(newer, dict)
        else document
    )


def _fields(value: str | None) -> dict[str, str]:
    try:
        document = json.loads(value or "null")
        if isinstance(document, dict):
            fields = with_newer_fields(document).items()
            return dict(_flatten("", {name: each for name, each in fields if name not in _NOISE}))
        return _node_list(document or [])
    except (ValueError, RecursionError, TypeError, KeyError, AttributeError):
        return {"value": value or ""}


def _node_list(entries: list[dict[str, str]]) -> dict[str, str]:
    addresses: dict[str, list[str]] = {}
    for entry in entries:
        addresses.setdefault(f"node {entry['Name']}", []).append(entry["Address"])
    return {name: ", ".join(found) for name, found in addresses.items()}


def _flatten(path: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for name, each in value.items():
            if name in ("custom_attrs", "attributes") and not path:
                yield from ((f"{name}.{key}", _json(item)) for key, item in (each or {}).items())
            elif name == "nodes" and not path:
                yield from ((f"node {node['name']}", ", ".join(node["addresses"])) for node in each)
            elif name == "address" and not path and each == CLOUD_ADDRESS:
                yield name, "an address that the cloud chooses"
            elif name == "listeners":
                yield from (rule for listener in each for rule in _rules(listener))
            elif name == "certificates" and not path:
                yield from (field for certificate in each for field in _certificate(certificate))
            elif name == "backends" and not path:
                yield from (field for label, backend in each.items() for field in _backend(label, backend))
            elif name == "endpoints":
                yield from (
                    (f"{path} at {e['address']}", f"port {e['port']}, weight {e.get('weight', 1)}") for e in each
                )
            else:
                yield from _flatten(f"{path}.{name}" if path else name, each)
    else:
        yield path, value if value and isinstance(value, str) else _json(value)


def _backend(label: str, backend: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Where it leads as one field, so that a new backend is one line."""
    rest = {
        name: each for name, each in backend.items() if name not in _DESTINATION and (name, each) != ("family", "IPv4")
    }
    if backend.get("group"):
        via = f"node port {backend['nodePort']} of group {backend['group']}"
    else:
        via = "pods" if backend.get("pods") else "nodes with pods" if backend.get("nodePort") else "no servers"
    yield f"backend {label}", f"{backend['service']} port {backend.get('servicePort', '')}, {via}"
    yield from _flatten(f"backend {label}", rest)


def _rules(listener: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """By what they match, so that one new rule does not renumber the others."""
    where = " ".join(address_text(str(listener[name])) for name in ("protocol", "address", "port") if name in listener)
    for rule in listener["rules"]:
        what = "" if listener["protocol"] in ("tcp", "udp") else f" {rule.get('host', '*')}{rule.get('path', '/')}"
        match = f" ({rule['match']})" if "match" in rule else ""
        redirected = rule.get("host") in listener.get("redirectHosts", ())
        yield f"{where}{what}{match}", _action(rule, redirected)


def _action(rule: dict[str, Any], redirected: bool) -> str:
    if rule.get("blocked"):
        return "refused"
    if redirected:
        return "redirect to HTTPS"
    notes = {
        "passthrough": ", TLS passed through",
        "stripPrefix": ", prefix stripped",
        "canary": f", canary at {rule.get('canary')}%",
    }
    return f"backend {rule['backend']}{''.join(note for name, note in notes.items() if name in rule)}"


def _certificate(certificate: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Without the ciphertext, which tells a reader nothing."""
    name = f"certificate {certificate['secret']}"
    yield name, f"{certificate['fingerprint'][:16]}, expires {certificate['expires'][:10]}"
    yield f"{name} hosts", ", ".join(certificate["hosts"])
    if recipients := certificate.get("recipients"):
        yield f"{name} sealed to", ", ".join(recipients)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
