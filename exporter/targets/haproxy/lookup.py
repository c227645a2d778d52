"""Which rule a request meets, and why. It follows http.cfg.j2 step by step, and a test holds the two together."""

import re
from dataclasses import dataclass
from typing import Literal

from exporter.model.fields import normal_path
from exporter.model.routes import Protocol
from exporter.targets.haproxy.listing import ServedRule, served_rule
from exporter.targets.haproxy.maps import rule_value
from exporter.targets.haproxy.merged import EVERYTHING, Frontend, Merged, MergedRule, RuleKey, wildcard_of

Outcome = Literal[
    "forwarded", "no-listener", "no-rule", "ambiguous-path", "blocked", "redirected", "source-range", "no-servers"
]
_STATUS: dict[Outcome, int] = {
    "no-rule": 404,
    "ambiguous-path": 403,
    "blocked": 403,
    "redirected": 308,
    "source-range": 403,
    "no-servers": 503,
}
_ODD_PATH = re.compile(r"[%;\\]|/[./]")


@dataclass(frozen=True)
class ClientRequest:
    address: str
    port: int
    scheme: Protocol = "http"
    host: str = ""  # the Host header, which over HTTPS is also the SNI
    path: str = "/"
    client: str | None = None  # None: allow and deny lists are not applied


@dataclass(frozen=True)
class Ruling:
    """What the routes say. Health, and whether the certificate folder has a host's certificate, only an agent knows."""

    outcome: Outcome
    reasons: tuple[str, ...]  # whole sentences, in the order of the balancer's steps
    rule: ServedRule | None = None
    status: int | None = None  # of an HTTP answer that the balancer gives itself


def find_rule(merged: Merged, request: ClientRequest) -> Ruling:
    socket = (request.address, request.port)
    there = [each for each in merged.frontends if each.socket == socket]
    # A TCP port carries any protocol, and a TCP connection can be made to any frontend.
    frontend = next((each for each in there if (each.protocol == "udp") == (request.scheme == "udp")), None)
    if frontend is None:
        return Ruling("no-listener", (f"No route listens on port {request.port} of that address.",))
    if frontend.protocol in ("tcp", "udp"):
        reason = f"The port belongs to one {frontend.protocol.upper()} route."
        return _ruling(merged, frontend, frontend.targets[EVERYTHING], request, [reason])
    if request.scheme not in ("tcp", frontend.protocol):
        reason = f"Port {request.port} speaks {frontend.protocol.upper()}, not {request.scheme.upper()}."
        return Ruling("no-listener", (reason,))

    host = request.host.lstrip(":").partition(":")[0].lower().rstrip(".")
    if passed := _passed_through(frontend, host):
        reason = f"TLS for {passed.key.host} is passed through by its SNI, so the path plays no part."
        return _ruling(merged, frontend, passed, request, [reason])
    path = normal_path(request.path.partition("?")[0])
    site = next((each for each in _names_for(host) if each in frontend.hosts), None)
    rule = _by_path(frontend, host, path) or _on_site(frontend, site, path)
    reasons = [_why_host(host, rule.key.host if rule and rule.key.host else site), _why_path(rule, path)]
    if _is_ambiguous(frontend, host, site, request.path.partition("?")[0], rule):
        reasons.append("A server could read the path as one with other restrictions, so the request is refused.")
        return Ruling("ambiguous-path", tuple(reasons), served_rule(merged, frontend, rule) if rule else None, 403)
    if rule is None:
        return Ruling("no-rule", tuple(reasons), None, 404)
    return _ruling(merged, frontend, rule, request, reasons)


def _names_for(host: str) -> list[str]:
    return [host, wildcard_of(host)] if host and not host.startswith(".") else []


def _passed_through(frontend: Frontend, host: str) -> MergedRule | None:
    for name in _names_for(host):
        if rule := frontend.targets.get(RuleKey(name, "passthrough")):
            return rule
        if name in frontend.hosts:
            break
    return None


def _by_path(frontend: Frontend, host: str | None, path: str) -> MergedRule | None:
    segments = path.split("/")
    prefixes = ("/".join(segments[:length]) for length in range(len(segments), 0, -1))
    keys = [RuleKey(host, "exact", path), *(RuleKey(host, "prefix", each) for each in prefixes)]
    return next(filter(None, map(frontend.targets.get, [*keys, RuleKey(host, "default")])), None)


def _on_site(frontend: Frontend, site: str | None, path: str) -> MergedRule | None:
    return _by_path(frontend, site, path) or frontend.targets.get(EVERYTHING)


def _is_ambiguous(frontend: Frontend, host: str, site: str | None, sent: str, rule: MergedRule | None) -> bool:
    if not _ODD_PATH.search(sent) or frontend.guarded_hosts.isdisjoint((host, site)):
        return False
    path = normal_path(sent)
    loose = re.sub(r"/(\.?(/|$))+", "/", re.sub(";[^/]*", "", re.sub(r"%2F|%5C|\\", "/", path)))
    if ".." in loose.split("/"):
        return True
    other = _on_site(frontend, site, loose) if loose != path else None
    return other is not None and rule is not None and rule_value(other) != rule_value(rule)


def _why_host(host: str, site: str | None) -> str:
    if site is None:
        return f"No rule names the host {host!r} or a wildcard for it, so the rules without a host apply."
    if site == host:
        return f"The host {host} has rules of its own."
    return f"The host {host} has no rules of its own, so those of {site} apply."


def _why_path(rule: MergedRule | None, path: str) -> str:
    if rule is None:
        return f"None of them matches the path {path!r}, and there is no default backend."
    return {
        "exact": f"The path {rule.key.path} matches exactly.",
        "prefix": f"The longest prefix that matches is {rule.key.path or '/'}.",
        "default": "No path matches, so the request goes to their default backend.",
        "fallback": "No path matches, so the request goes to the balancer's default backend.",
    }[rule.key.match]


def _ruling(merged: Merged, frontend: Frontend, rule: MergedRule, request: ClientRequest, reasons: list[str]) -> Ruling:
    served = served_rule(merged, frontend, rule)
    chosen = [each for each in served.backends if each.share]
    if rule.from_http:
        reasons.append(f"{served.object} lists no TLS for the host, but another object does, so HTTPS serves it too.")
    outcome: Outcome = "forwarded"
    if rule.blocked:
        outcome = "blocked"
        reasons.append(f"{served.object} asks for a restriction that the balancer cannot enforce, so it is closed.")
    elif rule.redirect_port:
        outcome = "redirected"
        reasons.append(f"{served.object} redirects this host to HTTPS.")
    elif request.client and not any(each.admits(request.client) for each in chosen):
        outcome = "source-range"
        reasons.append(f"The source ranges of {served.object} do not admit the client {request.client}.")
    elif not any(each.servers for each in chosen):
        outcome = "no-servers"
        reasons.append(f"{served.object} has no server for this rule in any cluster.")
    # A port that belongs to one object refuses a client before it can send a request.
    answers = rule.parts[0].mode == "http" and not (outcome == "source-range" and frontend.exclusive)
    return Ruling(outcome, tuple(reasons), served, _STATUS.get(outcome) if answers else None)
