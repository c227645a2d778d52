"""The URL map of one port."""

import json
from dataclasses import dataclass
from typing import Any

from exporter.model.routes import Rule
from exporter.targets.cloud.assembly import Assembly, digest
from exporter.targets.cloud.cloud_sites import Branch
from exporter.targets.cloud.host_tables import HostTables, PathTable
from exporter.targets.gce.backend_services import ServiceMaker

MOST_BYTES = 1_000_000
_LINK = "x" * 160  # as long as a backend service's URL gets


@dataclass(frozen=True)
class UrlMapMaker:
    assembly: Assembly
    services: ServiceMaker
    hosts: HostTables
    port: int

    def inputs(self) -> dict[str, Any]:
        """Each host has a path matcher, whose first matching route rule wins."""
        names = {host: f"host-{digest(host)}" for host in self.hosts.tables}
        inputs = {
            "defaultService": self.services.nowhere().output("selfLink"),
            "hostRules": [
                # A Host header with a port matches only a pattern with that port.
                {"hosts": [host, f"{host}:{self.port}"] if host else ["*"], "pathMatcher": name}
                for host, name in names.items()
            ],
            "pathMatchers": [self._matcher(names[host], host, table) for host, table in self.hosts.tables.items()],
        }
        if (size := len(json.dumps(inputs, default=lambda _: _LINK))) > MOST_BYTES:
            self.assembly.findings.error(
                self.assembly.owner,
                f"the URL map of port {self.port} has about {size} bytes, and Google refuses one of over {MOST_BYTES}, "
                "so its hosts and paths may stay as they are; move some Ingresses to another balancer",
            )
        return inputs

    def _matcher(self, name: str, host: str | None, table: PathTable) -> dict[str, Any]:
        rules = [{"matchRules": _matches(each.rule)} | self._action(each, host) for each in table.paths]
        rules.append({"matchRules": [{"prefixMatch": "/"}]} | self._action(table.rest, host))
        return {
            "name": name,
            "defaultService": self.services.nowhere().output("selfLink"),
            "routeRules": [{"priority": priority} | rule for priority, rule in enumerate(rules, 1)],
        }

    def _action(self, branch: Branch | None, host: str | None) -> dict[str, Any]:
        if branch is None or branch.rule.blocked:
            return self._answer(403 if branch else 404)
        if branch.redirects:
            port = self.assembly.plan.config.https_port
            redirect = {"httpsRedirect": True, "redirectResponseCode": "PERMANENT_REDIRECT", "stripQuery": False}
            return {
                "urlRedirect": redirect | ({} if (self.port, port) == (80, 443) else {"hostRedirect": f"{host}:{port}"})
            }
        rewrite = {"urlRewrite": {"pathPrefixRewrite": "/"}} if branch.rule.strip_prefix else {}
        if (canary := self._canary(branch)) and canary.rule.canary:
            shares = ((branch, 100 - canary.rule.canary), (canary, canary.rule.canary))
            weighted = [
                {"backendService": self.services.of(each).output("selfLink"), "weight": w} for each, w in shares
            ]
            return {"routeAction": rewrite | {"weightedBackendServices": weighted}}
        return {"service": self.services.of(branch).output("selfLink"), "routeAction": rewrite or None}

    def _canary(self, branch: Branch) -> Branch | None:
        """Cloud Armor guards each backend service by itself, so a canary with other lists would be a way around."""
        canary = self.hosts.canary_of(branch)
        if canary is None or canary.rule.blocked:
            return None
        main, trial = branch.route, canary.route
        if branch.limits_clients and (main.source_ranges, main.denied_ranges) != (
            trial.source_ranges,
            trial.denied_ranges,
        ):
            advice = "give it the same allow and deny lists"
            self.assembly.findings.error(
                trial.object, f"it gets no requests, since {main.object} is restricted; {advice}"
            )
            return None
        return canary

    def _answer(self, status: int) -> dict[str, Any]:
        nowhere = {"backendService": self.services.nowhere().output("selfLink"), "weight": 1}
        abort = {"abort": {"httpStatus": status, "percentage": 100}}
        return {"routeAction": {"weightedBackendServices": [nowhere], "faultInjectionPolicy": abort}}


def _matches(rule: Rule) -> list[dict[str, str]]:
    return [{"fullPathMatch": rule.path}] + ([] if rule.match == "exact" else [{"prefixMatch": f"{rule.path}/"}])
