"""`explain` for a URL, host or address: which rule wins, what is behind it, and why it fails."""

from collections.abc import Iterator, Sequence

from exporter.errors import ExporterError
from exporter.model.claims import socket_text
from exporter.model.targets import CLOUD_ADDRESS
from exporter.report.questions import Question, requests_for
from exporter.report.served import Served
from exporter.report.table import Line
from exporter.report.wording import counted
from exporter.targets.haproxy.listing import ServedBackend, ServedRule
from exporter.targets.haproxy.lookup import ClientRequest, Outcome, Ruling, find_rule

_MOST_SERVERS = 10
_CAUSES: dict[Outcome, str] = {
    "no-listener": "nothing listens there for this protocol",
    "no-rule": "no rule matches it",
    "ambiguous-path": "its path could be read as one with other restrictions",
    "blocked": "its object asks for a restriction that is not enforced; `service-exporter explain {object}` names it",
    "source-range": "the client is outside the source ranges of {object}",
}


def explain_traffic(question: Question, fleet: Sequence[Served]) -> list[Line]:
    if not (requests := requests_for(question, fleet)):
        raise ExporterError(
            f"no published balancer has the address {question.address}; `service-exporter routes` lists what they serve"
            if fleet and question.address
            else "no balancer is published; check kvPrefix and Consul's address, or run `pulumi up`"
        )
    lines: list[Line] = []
    for served, request in requests:
        lines += [*([("", "")] if lines else []), *_explained(served, request)]
    return lines


def _explained(served: Served, request: ClientRequest) -> Iterator[Line]:
    ruling = find_rule(served.merged, request)
    is_cloud = request.address == CLOUD_ADDRESS
    where = f"port {request.port} of its cloud's address" if is_cloud else socket_text(request.address, request.port)
    what = f"{request.scheme}://{request.host}{request.path}" if "http" in request.scheme else request.scheme.upper()
    yield f"{what} on balancer {served.balancer}, at {where}", "bold"
    details = [*ruling.reasons, *(_rule_lines(served, ruling.rule) if ruling.rule else ())]
    if served.live and served.live.problem:
        details.append(f"agent: {served.live.problem}")
    yield from ((f"  {line}", "") for line in details)
    if causes := list(_causes(served, request, ruling)):
        yield from ((f"  Fails: {cause}.", "bold red") for cause in causes)
    elif ruling.rule:
        yield f"  {_success(served, ruling.rule)}", "green"
    if ruling.rule:
        yield from ((f"  {line}", "yellow") for line in _cautions(served, request, ruling.rule, is_cloud))


def _rule_lines(served: Served, rule: ServedRule) -> Iterator[str]:
    yield f"rule: {rule}, from {rule.object}"
    live = served.certificate(rule.host) if rule.protocol == "https" else None
    if live and live.certificate and live.expires:
        yield f"certificate: {live.certificate}, valid until {live.expires:%Y-%m-%d}"
    elif rule.certificate:
        yield f"certificate: Secret {rule.certificate.secret}, valid until {rule.certificate.expires:%Y-%m-%d}"
    for each in rule.backends if not (rule.blocked or rule.redirect_port) else ():
        health, wanted = served.health(each), each.backend
        notes = f"{', drained' * each.drained}{f', canary of {each.source.route.object}' * each.canary}"
        yield (
            f"cluster {each.cluster} ({each.share:.0%}{notes}): Service {wanted.service} port {wanted.service_port}, "
            f"{health.summary if health else counted(len(each.servers), 'server')}"
        )
        if health:
            servers = [f"{it.address} {it.state}{f': {it.failure}' if it.failure else ''}" for it in health.servers]
        else:
            servers = [socket_text(server.address, server.port) for server in each.servers]
        yield from (f"  {server}" for server in servers[:_MOST_SERVERS])
        if len(servers) > _MOST_SERVERS:
            yield f"  and {len(servers) - _MOST_SERVERS} more"


def _causes(served: Served, request: ClientRequest, ruling: Ruling) -> Iterator[str]:
    """In the order that a client meets them."""
    rule = ruling.rule
    if served.live and not served.live.healthy:
        yield f"the agent is not healthy: {served.live.problem}"
    if rule and _ends_tls(rule) and (live := served.certificate(rule.host)) and live.problem:
        yield f"the TLS host {live.host}: {live.problem}"
    if ruling.outcome in _CAUSES:
        answer = f", so the answer is {ruling.status}" if ruling.status and ruling.outcome != "blocked" else ""
        yield _CAUSES[ruling.outcome].format(object=rule.object if rule else "") + answer
    elif rule and ruling.outcome != "redirected":
        faults = {each.name: _fault(served, each) for each in rule.backends}
        if all(faults[each.name] for each in rule.backends if each.share):
            for each in rule.backends:
                spare = "it is drained (weight 0), so it takes no traffic" if each.drained else "it has no share"
                yield f"in cluster {each.cluster}, {faults[each.name] or spare}"


def _fault(served: Served, backend: ServedBackend) -> str | None:
    """Why one cluster cannot answer."""
    wanted, route, health = backend.backend, served.live_route(backend), served.health(backend)
    if not (wanted.pods or wanted.node_port):
        return (
            f"the Service {wanted.service} is missing, or has no usable port {wanted.service_port}; "
            f"`service-exporter explain {backend.source.route.object}` says which"
        )
    if not backend.servers:
        return f"the Service {wanted.service} has {'no node to take its traffic' if wanted.group else 'no ready pod'}"
    if served.live and not route:
        return "the agent does not serve this route yet"
    if route and route.refused:
        return f"the agent refuses the route: {route.refused}"
    return health.summary if health and all(server.state == "down" for server in health.servers) else None


def _success(served: Served, rule: ServedRule) -> str:
    if rule.redirect_port:
        return f"Redirected to HTTPS by {rule.object}."
    return f"{'Served' if served.live else 'Routed'} by {rule.object}."


def _cautions(served: Served, request: ClientRequest, rule: ServedRule, is_cloud: bool) -> Iterator[str]:
    """What may fail, but cannot be known from here."""
    route = rule.backends[0].source.route
    if not request.client and route.source_ranges:
        allowed = f"{', '.join(route.source_ranges[:10])}{' and more' * (len(route.source_ranges) > 10)}"
        yield f"Its source ranges refuse every client outside {allowed}. Test one with --client ADDRESS."
    if not request.client and route.denied_ranges:
        yield f"It denies {counted(len(route.denied_ranges), 'source range')}. Test a client with --client ADDRESS."
    if not served.live and not is_cloud:
        if _ends_tls(rule) and not rule.certificate:
            yield "It has no certificate from a Secret, so TLS fails unless the agent's certificate folder has one."
        yield "Add --agent ADDRESS for the servers' health."


def _ends_tls(rule: ServedRule) -> bool:
    return rule.protocol == "https" and rule.match != "passthrough"
