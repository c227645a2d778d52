"""The endpoint policy of an HTTP port, and the iRule that answers where the policy does not forward."""

import re
from collections.abc import Iterator
from typing import Any

from exporter.model.routes import Rule
from exporter.targets.cloud.cloud_sites import Branch
from exporter.targets.cloud.host_tables import HostTables
from exporter.targets.f5.as3_pools import Application

# AS3 hands a condition's values to Tcl as they are, and the device decodes a path before it compares it.
PATHS = re.compile(r"[-A-Za-z0-9._~+,=:@/]+")
_FORWARD = 0
_LONGEST_AFFINITY = 65535

# A policy can neither answer nor count a host's labels, so it leaves both to this, in two variables.
# Nothing that a tenant wrote is in it.
_ANSWERS = """\
when HTTP_REQUEST {
    set name [string trimright [lindex [split [HTTP::host] :] 0] .]
    if { $exporter_labels != 0 && [llength [split $name .]] != $exporter_labels } {
        HTTP::respond 404
    } elseif { $exporter_status == 308 } {
        HTTP::respond 308 Location "https://${name}%(port)s[HTTP::uri]"
    } elseif { $exporter_status != 0 } {
        HTTP::respond $exporter_status
    } else {
        HTTP::header remove X-Forwarded-For
        HTTP::header remove X-Forwarded-Proto
        HTTP::header insert X-Forwarded-For [lindex [split [IP::client_addr] %%] 0]
        HTTP::header insert X-Forwarded-Proto %(scheme)s
    }
}"""


def answering_irule(scheme: str, https_port: int) -> dict[str, Any]:
    text = _ANSWERS % {"scheme": scheme, "port": "" if https_port == 443 else f":{https_port}"}
    return {"iRule": text, "expand": False}


def endpoint_policy(hosts: HostTables, application: Application) -> dict[str, Any]:
    """Each host's rules end in one that takes the rest, so a request never moves on to another host's."""
    rules: list[dict[str, Any]] = []
    for host, table in hosts.tables.items():
        labels = host.count(".") + 1 if host and host.startswith("*") else 0
        choices = [(each, path) for each in table.paths for path in _path_conditions(each.rule)]
        for branch, path in [*choices, (table.rest, None)]:
            for client, status, actions in _outcomes(branch, application):
                conditions = [each for each in (_host_condition(host), path, client) if each]
                actions = [*actions, _variable("exporter_status", status), _variable("exporter_labels", labels)]
                rules.append({"name": f"rule-{len(rules) + 1}", "conditions": conditions, "actions": actions})
    return {"strategy": "first-match", "rules": rules}


def _host_condition(host: str | None) -> dict[str, Any] | None:
    if host is None:
        return None
    name = host.removeprefix("*")
    compared = {"operand": "equals" if name == host else "ends-with", "values": [name, f"{name}."]}
    return {"type": "httpHost", "event": "request", "host": compared}


def _path_conditions(rule: Rule) -> Iterator[dict[str, Any]]:
    """A path that the device must not be given cannot match."""
    ways = [("equals", rule.path)] + ([] if rule.match == "exact" else [("starts-with", f"{rule.path}/")])
    for operand, value in ways if PATHS.fullmatch(rule.path) else ():
        compared = {"operand": operand, "values": [value], "caseSensitive": True}
        yield {"type": "httpUri", "event": "request", "normalized": True, "path": compared}


def _outcomes(
    branch: Branch | None, application: Application
) -> Iterator[tuple[dict[str, Any] | None, int, list[dict[str, Any]]]]:
    """For each kind of client in turn: its condition, the status that it gets, and what else is done."""
    if branch is None or branch.rule.blocked:
        yield None, 403 if branch else 404, []
        return
    route = branch.route
    if branch.limits_clients and route.denied_ranges:
        yield _clients(route.denied_ranges), 403, []
    allowed = _clients(route.source_ranges) if branch.limits_clients and route.source_ranges else None
    yield (allowed, 308, []) if branch.redirects else (allowed, _FORWARD, _forwarding(branch, application))
    if allowed:
        yield None, 403, []


def _clients(ranges: tuple[str, ...]) -> dict[str, Any]:
    return {"type": "tcp", "event": "request", "address": {"operand": "matches", "values": ranges}}


def _forwarding(branch: Branch, application: Application) -> list[dict[str, Any]]:
    actions = [{"type": "forward", "event": "request", "select": {"pool": application.pool_of(branch)}}]
    if seconds := branch.backend.affinity:
        source = {"netmask": "255.255.255.255", "timeout": min(seconds, _LONGEST_AFFINITY)}
        actions.append({"type": "persist", "event": "request", "sourceAddress": source})
    return actions


def _variable(name: str, value: int) -> dict[str, Any]:
    return {"type": "tcl", "event": "request", "setVariable": {"name": name, "expression": str(value)}}
