"""The URL map of one port. Each host has a path matcher, whose first matching route rule wins."""

import json
import string
from collections.abc import Iterator, Mapping
from typing import Any

from exporter.frozen import frozen
from exporter.model.match import takes_every_path
from exporter.model.resources import OutputOf, Resource
from exporter.model.route import Rule
from exporter.model.targets import Use
from exporter.providers.base import Assembly, Branch, Entrance, digest, refusal_of
from exporter.providers.gce import options as limits
from exporter.providers.gce.options import MOST_BYTES, MOST_CONDITIONS
from exporter.providers.gce.services import ServiceMaker, add_named
from exporter.providers.host_tables import HostTables, PathTable

URL_MAP = "gcp:compute/uRLMap:URLMap"

_LINK = "x" * 160  # as long as a backend service's URL gets
_HOST_BYTES, _PATH_BYTES = 750, 400  # about what each adds to a map, without its own text


def most_path_matches(host: str | None) -> int:
    """What a path matcher has left, after its last rule and those for odd hosts."""
    return MOST_CONDITIONS - 1 - (0 if host else sum(1 + len(odd["headerMatches"]) for odd in _odd_hosts(80)))


def map_uses(branch: Branch, port: int | None) -> Iterator[Use]:
    """HTTP and HTTPS count as one `port`, None, since a host's TLS brings its other rules to both maps."""
    host, rule = branch.rule.host, branch.rule
    yield Use(limits.HOSTS, None, scope=port)  # every map has a matcher for unknown hosts
    yield Use(limits.HOSTS, host, scope=port)
    yield Use(limits.BYTES, host, _HOST_BYTES + 2 * len(host or ""), port)
    yield Use(limits.CONDITIONS, None, MOST_CONDITIONS - most_path_matches(host), (port, host))
    if not takes_every_path(rule):
        yield Use(limits.BYTES, (host, rule.path, rule.match), _PATH_BYTES + 2 * len(rule.path), port)
        yield Use(limits.CONDITIONS, (rule.path, rule.match), len(_matches(rule)), (port, host))


def _odd_hosts(port: int) -> list[dict[str, Any]]:
    """A host with a final dot or another port misses its host rule, and would get the rules without a host.

    A header's case counts, and only its ends can be compared. So a final digit is taken for a port's, unless it ends
    the listener's own port or an IPv4 address.
    """

    def ending(suffix: str, *unless: str) -> dict[str, Any]:
        tests: list[dict[str, Any]] = [{"suffixMatch": suffix}]
        tests += [{"suffixMatch": other, "invertMatch": True} for other in unless if other.endswith(suffix)]
        return {"prefixMatch": "/", "headerMatches": [{"headerName": ":authority"} | test for test in tests]}

    usual = [f":{port}", *(f".{octet}" for octet in range(256))]
    return [*map(ending, (".", ":", f".:{port}")), *(ending(digit, *usual) for digit in string.digits)]


@frozen
class UrlMapMaker:
    assembly: Assembly
    services: ServiceMaker
    hosts: HostTables
    entrance: Entrance

    @property
    def name(self) -> str:
        return f"{self.entrance.protocol}-{self.entrance.port}"

    def add(self) -> Resource:
        port, tables = self.entrance.port, self.hosts.tables
        inputs = {
            "defaultService": self.services.nowhere().output("selfLink"),
            "hostRules": [
                # A Host header with a port matches only a pattern with that port.
                {"hosts": [host, f"{host}:{port}"] if host else ["*"], "pathMatcher": _matcher_name(host)}
                for host in tables
            ],
            "pathMatchers": [self._matcher(host, table) for host, table in tables.items()],
        }
        if (size := len(json.dumps(inputs, default=lambda _: _LINK))) > MOST_BYTES:
            self.assembly.findings.error(
                self.assembly.owner,
                f"the URL map of port {port} has about {size} bytes, and Google refuses one of over {MOST_BYTES}, "
                "so its hosts and paths may stay as they are; move some Ingresses to another balancer",
            )
        return self.assembly.shared(add_named(self.assembly, URL_MAP, self.name, inputs))

    def _matcher(self, host: str | None, table: PathTable) -> dict[str, Any]:
        rules: list[dict[str, Any]] = []
        if host is None and len(self.hosts.tables) > 1 and table.branches:
            rules.append({"matchRules": _odd_hosts(self.entrance.port)} | self._answer(404))
        # The longest start wins, so a rule whose own path starts like a detour comes before those.
        starts = tuple(sorted(table.detours))
        longer = [branch for branch in table.paths if branch.rule.path.startswith(starts)]
        rules += [{"matchRules": _matches(branch.rule)} | self._action(branch, host) for branch in longer]
        if starts:
            rules.append({"matchRules": [{"prefixMatch": start} for start in starts]} | self._answer(403))
        others = (branch for branch in table.paths if branch not in longer)
        rules += [{"matchRules": _matches(branch.rule)} | self._action(branch, host) for branch in others]
        rules.append({"matchRules": [{"prefixMatch": "/"}]} | self._action(table.rest, host))
        conditions = sum(1 + len(match.get("headerMatches", ())) for rule in rules for match in rule["matchRules"])
        if conditions > MOST_CONDITIONS:
            self.assembly.findings.error(
                self.assembly.owner,
                f"{host or 'any host'} needs {conditions} conditions on port {self.entrance.port}, and Google refuses "
                f"over {MOST_CONDITIONS}, so that URL map may stay as it is; move some of its paths to another host",
            )
        return {
            "name": _matcher_name(host),
            "defaultService": self.services.nowhere().output("selfLink"),
            "routeRules": [{"priority": priority} | rule for priority, rule in enumerate(rules, 1)],
        }

    def _action(self, branch: Branch | None, host: str | None) -> dict[str, Any]:
        if branch is None or branch.is_shut:
            return self._answer(refusal_of(branch))
        if branch.redirects:
            port = self.assembly.plan.config.https_port
            redirect = {"httpsRedirect": True, "redirectResponseCode": "PERMANENT_REDIRECT", "stripQuery": False}
            is_usual = (self.entrance.port, port) == (80, 443)
            return {"urlRedirect": redirect | ({} if is_usual else {"hostRedirect": f"{host}:{port}"})}
        if not (main := self._link(branch) or self._former_link(branch, host)):
            return self._answer(503)
        rewrite = {"urlRewrite": {"pathPrefixRewrite": "/"}} if branch.rule.strip_prefix else {}
        canary = self._canary(branch)
        if canary and canary.rule.canary and (trial := self._link(canary)) and trial != main:
            shares = ((main, 100 - canary.rule.canary), (trial, canary.rule.canary))
            weighted = [{"backendService": link, "weight": weight} for link, weight in shares]
            return {"routeAction": rewrite | {"weightedBackendServices": weighted}}
        return {"service": main, "routeAction": rewrite or None}

    def _link(self, branch: Branch) -> OutputOf | str | None:
        """If the cloud has refused a change to its service, the service as it was."""
        service = self.services.of(branch)
        if service.id not in self.assembly.unbuilt:
            return service.output("selfLink")
        link: str = self.assembly.plan.recorded.get(service.id, {}).get("selfLink", "")
        return link if self.services.may_stand_in(link, branch) else None

    def _former_link(self, branch: Branch, host: str | None) -> str | None:
        """While its own service is refused, a rule's requests go where they went, unless that is more open."""
        matchers = self.assembly.recorded(URL_MAP, self.name).get("pathMatchers", ())
        rules = next((matcher["routeRules"] for matcher in matchers if matcher["name"] == _matcher_name(host)), ())
        former: Mapping[str, Any] = next((rule for rule in rules if _takes(rule, branch.rule)), {})
        action = former.get("routeAction") or {}
        if action.get("faultInjectionPolicy") or bool(action.get("urlRewrite")) != branch.rule.strip_prefix:
            return None
        weighted = (share["backendService"] for share in action.get("weightedBackendServices", ()))
        link: str = former.get("service") or next(weighted, "")
        return link if self.services.may_stand_in(link, branch) else None

    def _canary(self, branch: Branch) -> Branch | None:
        """Cloud Armor guards each backend service by itself, so a canary with other lists would be a way around."""
        canary = self.hosts.canary_of(branch)
        if canary is None or canary.is_shut:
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


def _matcher_name(host: str | None) -> str:
    return f"host-{digest(host)}"


def _matches(rule: Rule) -> list[dict[str, str]]:
    if rule.match == "prefix" and rule.partial and not rule.strip_prefix:
        return [{"prefixMatch": rule.path}]
    # A rewrite replaces what has matched, so the slash must match first.
    starts = [] if rule.match == "exact" else [f"{rule.path}/", *([rule.path] if rule.partial else [])]
    return [{"fullPathMatch": rule.path}, *({"prefixMatch": start} for start in starts)]


def _takes(recorded: Mapping[str, Any], rule: Rule) -> bool:
    """Whether a recorded route rule takes all of that rule's paths."""
    start = rule.path if rule.match == "exact" or rule.partial else f"{rule.path.rstrip('/')}/"
    return any(
        start.startswith(match["prefixMatch"])
        if match.get("prefixMatch")
        else rule.match == "exact" and start == match.get("fullPathMatch")
        for match in recorded["matchRules"]
        if not match.get("headerMatches")
    )
