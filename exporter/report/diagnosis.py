"""`explain` for a URL, host or address: which rule wins, what is behind it, and why a request fails."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import get_args
from urllib.parse import urlsplit

from exporter.agent.health import percent, redirects
from exporter.errors import ExporterError
from exporter.frozen import frozen
from exporter.haproxy.backends import Ranges
from exporter.haproxy.gateways import GatewayFrontend
from exporter.haproxy.lookup import ClientRequest, Outcome, Ruling, ServedBackend, ServedRule, find_rule
from exporter.haproxy.table import Frontend
from exporter.model.claims import socket_text
from exporter.model.findings import counted, listed
from exporter.model.match import gateway_sites_for, names_for, wildcard_of
from exporter.model.objects import Ingress
from exporter.model.route import Protocol
from exporter.model.targets import CLOUD_ADDRESS
from exporter.model.values import canonical_address, is_address
from exporter.pipeline import Run
from exporter.report.access import first_backends
from exporter.report.formats import Line
from exporter.report.routes import Served
from exporter.sources.registry import choose

_USUAL_PORTS = {"http": 80, "https": 443}

Options = Mapping[str, Sequence[str]]  # by cluster: those with which a command reads it

_MOST_SERVERS = 10
_CAUSES: dict[Outcome, str] = {
    "no-listener": "nothing listens there for this protocol",
    "no-rule": "no rule matches it",
    "ambiguous-path": "its path could be read as one with other restrictions",
    "blocked": "its object asks for a restriction that is not enforced",
    "tls-ended": "the proxy must pass its TLS on to the HTTPS port",
    "source-range": "the client is outside the source ranges of {object}",
    "invalid-backend": "its backend is invalid",
}


@frozen
class Question:
    scheme: Protocol | None  # None: whichever it is served with
    host: str
    port: int | None
    path: str
    address: str | None  # None: wherever the host is served
    client: str | None
    method: str
    headers: tuple[tuple[str, str], ...]


def names_traffic(text: str) -> bool:
    """An object's name starts with a namespace or a kind, and neither holds a dot or a colon."""
    return not {".", ":"}.isdisjoint(text.partition("/")[0])


def parse_question(
    text: str, address: str | None = None, client: str | None = None, method: str = "GET", headers: Sequence[str] = ()
) -> Question:
    text = text.strip()
    try:
        url = urlsplit(text if "://" in text else f"//[{text}]" if is_address(text) and ":" in text else f"//{text}")
        host, port = (url.hostname or "").removesuffix(".").encode("idna").decode(), url.port
    except ValueError as error:
        raise ExporterError(
            f"cannot read {text!r:.200}: {error}; write a URL such as https://shop.example.net/"
        ) from None
    scheme: Protocol | None = next((known for known in get_args(Protocol) if known == url.scheme), None)
    if not host or (url.scheme and not scheme):
        raise ExporterError(f"cannot explain {text!r:.200}; give a host, after http://, https://, tcp:// or udp://")
    address = address or (host if is_address(host) else None)
    path = (url.path or "/") + (f"?{url.query}" if url.query else "")
    addresses = _address("--address", address), _address("--client", client)
    return Question(scheme, host, port, path, *addresses, method.upper(), tuple(map(_header, headers)))


def _header(text: str) -> tuple[str, str]:
    name, colon, value = text.partition(":")
    if not (name.strip() and colon):
        raise ExporterError(f"--header: cannot read {text!r:.100}; write it as 'Name: value'")
    return name.strip(), value.strip()


def _address(option: str, text: str | None) -> str | None:
    if text and not is_address(text):
        raise ExporterError(f"{option}: {text!r:.100} is not an IP address")
    return canonical_address(text) if text else None


def explain_traffic(question: Question, fleet: Sequence[Served], options: Options | None = None) -> list[Line]:
    if not (requests := _requests_for(question, fleet)):
        raise ExporterError(
            f"no published balancer has the address {question.address}; `service-exporter routes` lists what they serve"
            if fleet and question.address
            else "no balancer is published; check kvPrefix and Consul's address, or run `pulumi up`"
        )
    lines: list[Line] = []
    for served, request in requests:
        lines += [*([("", "")] if lines else []), *_explained(served, request, options or {})]
    return lines


def lacks_host(question: Question, fleet: Sequence[Served]) -> bool:
    """Whether the request names a host, and meets no rule for it."""
    rules = (find_rule(served.merged, request).rule for served, request in _requests_for(question, fleet))
    return not is_address(question.host) and not any(rule and rule.host for rule in rules)


def unserved_askers(question: Question, run: Run, options: Options) -> Iterator[Line]:
    """The cluster's Ingresses that ask for the host, and get no rule for it."""
    settings, snapshot, names = run.plan.settings, run.inputs.snapshot, set(names_for(question.host))
    having = {
        served.owner
        for served in run.plan.routes
        if any(rule.host in names for listener in served.route.listeners for rule in listener.rules)
    }
    for ingress in snapshot.objects:
        if isinstance(ingress, Ingress) and ingress.owner not in having and (hosts := names & ingress.ruled_hosts):
            choice, cluster = choose(ingress, settings, snapshot), settings.cluster_id
            reason = "it gets no rule for that" if choice.balancer else choice.reason
            yield f"{ingress.owner} in cluster {cluster} asks for {min(hosts)}, but {reason}.", "bold red"
            yield f"  {_next_step(ingress.owner, cluster, options)}", ""


def _next_step(owner: str, cluster: str, options: Options) -> str:
    if cluster not in options:
        return f"For more, explain {owner} with the stack of cluster {cluster}."
    return f"For more, run `{shlex.join(['service-exporter', 'explain', owner, *options[cluster]])}`."


def _requests_for(question: Question, fleet: Sequence[Served]) -> list[tuple[Served, ClientRequest]]:
    """DNS is not asked. A host is looked for wherever a rule names it, and else on each balancer's own address."""
    places = [
        (served, frontend)
        for served in fleet
        for frontend in served.merged.frontends
        if _fits(question, served, frontend)
    ]
    if not question.address:
        named = [(served, frontend) for served, frontend in places if _takes(frontend, question.host)]
        places = named or [
            (served, frontend) for served, frontend in places if frontend.socket[0] in _own_addresses(served)
        ]
    requests = [(served, _request(question, frontend.socket, frontend.protocol)) for served, frontend in places]
    requests = requests or list(_closed_doors(question, fleet))
    asked = [served for served in fleet if any(served is other for other, _ in requests)]
    return [*requests, *_through_proxies(question, asked)]


def _takes(frontend: Frontend, host: str) -> bool:
    if isinstance(frontend, GatewayFrontend):
        return any(site in frontend.keys_by_host for site in gateway_sites_for(frontend.listeners, host))
    return any(key.host in (host, wildcard_of(host)) for key in frontend.targets)


def _through_proxies(question: Question, fleet: Sequence[Served]) -> Iterator[tuple[Served, ClientRequest]]:
    """A trusted proxy that ends TLS may send an HTTPS request to the HTTP port, where other rules can apply."""
    if question.scheme not in (None, "https") or question.port not in (None, _USUAL_PORTS["https"]):
        return
    for served in fleet:
        for socket in dict.fromkeys(_own_sockets(served, "http")) if served.merged.proxies else ():
            if question.address in (None, socket[0]):
                yield served, replace(_request(question, socket, "https"), proxied=True)


def _fits(question: Question, served: Served, frontend: Frontend) -> bool:
    (address, port), protocol = frontend.socket, frontend.protocol
    # A TCP port knows nothing of hosts, so only its address finds it.
    carries = question.scheme in (None, protocol) or (question.scheme != "udp" and protocol == "tcp")
    if not carries or question.address not in (None, address) or (protocol in ("tcp", "udp") and not question.address):
        return False
    if question.port or question.scheme not in _USUAL_PORTS:
        return question.port in (None, port)
    # Something in front may map the usual port to the balancer's own.
    return port == _USUAL_PORTS[question.scheme] or (address, port) in _own_sockets(served, question.scheme)


def _closed_doors(question: Question, fleet: Sequence[Served]) -> Iterator[tuple[Served, ClientRequest]]:
    """Where nothing fits, the balancers that would have been asked, so that each can say why it does not answer."""
    scheme = question.scheme or "http"
    for served in fleet:
        addresses = _own_addresses(served) | {frontend.socket[0] for frontend in served.merged.frontends}
        for address, port in _own_sockets(served, scheme)[:1] if question.address in (None, *addresses) else ():
            yield served, _request(question, (question.address or address, question.port or port), scheme)


def _own_addresses(served: Served) -> set[str]:
    return {address for config in served.configs.values() for address in config.addresses}


def _own_sockets(served: Served, scheme: str) -> list[tuple[str, int]]:
    return [
        (address, config.https_port if scheme == "https" else config.http_port)
        for config in served.configs.values()
        for address in config.addresses
    ]


def _request(question: Question, socket: tuple[str, int], protocol: Protocol) -> ClientRequest:
    request = ClientRequest(*socket, question.scheme or protocol, question.host, question.path, question.client)
    return replace(request, method=question.method, headers=question.headers)


def _explained(served: Served, request: ClientRequest, options: Options) -> Iterator[Line]:
    ruling = find_rule(served.merged, request)
    ruling = replace(ruling, rule=served.traffic.now(ruling.rule)) if ruling.rule else ruling
    is_cloud = request.address == CLOUD_ADDRESS
    where = f"port {request.port} of its cloud's address" if is_cloud else socket_text(request.address, request.port)
    what = f"{request.scheme}://{request.host}{request.path}" if "http" in request.scheme else request.scheme.upper()
    yield f"{what}{' through a trusted proxy' * request.proxied} on balancer {served.balancer}, at {where}", "bold"
    details = [*ruling.reasons, *(_rule_lines(served, ruling.rule) if ruling.rule else ())]
    if served.live and served.live.problem:
        details.append(f"agent: {served.live.problem}")
    yield from ((f"  {line}", "") for line in details)
    if causes := list(_causes(served, request, ruling)):
        yield from ((f"  Fails: {cause}.", "bold red") for cause in causes)
        for source in dict.fromkeys(backend.source for backend in _at_fault(ruling)):
            yield f"  {_next_step(source.route.object, source.cluster, options)}", ""
    elif ruling.rule:
        yield f"  {_success(served, ruling.rule, ruling.outcome)}", "green"
    if ruling.rule:
        yield from ((f"  {line}", "yellow") for line in _cautions(served, request, ruling.rule, is_cloud))


def _at_fault(ruling: Ruling) -> Iterator[ServedBackend]:
    """Those whose object has a finding that says more."""
    for backend in ruling.rule.backends if ruling.rule else ():
        if ruling.outcome == "blocked" or not (backend.backend.pods or backend.backend.node_port):
            yield backend


def _rule_lines(served: Served, rule: ServedRule) -> Iterator[str]:
    yield f"rule: {rule}, from {rule.object}"
    live = served.certificate(rule.host) if rule.protocol == "https" else None
    if live and live.certificate and live.expires:
        yield f"certificate: {live.certificate}, valid until {live.expires:%Y-%m-%d}"
    elif rule.certificate:
        yield f"certificate: Secret {rule.certificate.secret}, valid until {rule.certificate.expires:%Y-%m-%d}"
    for backend in rule.backends if not (rule.blocked or rule.redirect_port) else ():
        health, wanted = served.traffic.health(backend), backend.backend
        notes = f"{', drained' * backend.drained}{f', canary of {backend.source.route.object}' * backend.canary}"
        yield (
            f"cluster {backend.cluster} ({percent(backend.share)}{notes}): "
            f"Service {wanted.service} port {wanted.service_port}, "
            f"{health.summary if health else counted(len(backend.servers), 'server')}"
        )
        if health:
            servers = [
                f"{server.address} {server.state}{f': {server.failure}' if server.failure else ''}"
                for server in health.servers
            ]
        else:
            servers = [socket_text(server.address, server.port) for server in backend.servers]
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
    elif rule and ruling.outcome not in ("redirected", "answered"):
        faults = {candidate.name: _fault(served, rule, candidate) for candidate in rule.backends}
        if all(faults[candidate.name] for candidate in rule.backends if candidate.share):
            for backend in rule.backends:
                spare = "it is drained (weight 0), so it takes no traffic" if backend.drained else "it has no share"
                yield f"in cluster {backend.cluster}, {faults[backend.name] or spare}"


def _fault(served: Served, rule: ServedRule, backend: ServedBackend) -> str | None:
    """Why one cluster cannot answer."""
    wanted, route, health = backend.backend, served.traffic.route(backend), served.traffic.health(backend)
    if not (wanted.pods or wanted.node_port):
        return f"the Service {wanted.service} is missing, or has no usable port {wanted.service_port}"
    if not backend.servers:
        return f"the Service {wanted.service} has {'no node to take its traffic' if wanted.group else 'no ready pod'}"
    if served.live and not route:
        return "the agent does not serve this route yet"
    if route and route.refused:
        return f"the agent refuses the route: {route.refused}"
    if error := served.traffic.error(rule, backend):
        return error
    # nginx uses the servers whose checks fail when it has no others.
    return health.summary if health and not (health.up or backend.share) else None


def _success(served: Served, rule: ServedRule, outcome: Outcome) -> str:
    if rule.redirect_port:
        return f"Redirected to HTTPS by {rule.object}."
    if outcome == "answered":
        return f"Answered by the balancer for {rule.object}."
    if outcome == "redirected":
        return f"Redirected by {rule.object}."
    return f"{'Served' if served.live else 'Routed'} by {rule.object}."


def _cautions(served: Served, request: ClientRequest, rule: ServedRule, is_cloud: bool) -> Iterator[str]:
    """What may fail, but cannot be known from here."""
    if not (rule.blocked or redirects(rule)) and 0 < (failing := served.traffic.failing_share(rule)) < 1:
        yield f"{percent(failing)} of its traffic fails, because it reaches no healthy server."
    checked = [health for backend in rule.backends if backend.share and (health := served.traffic.health(backend))]
    if rule.protocol == "udp" and checked and not any(health.up for health in checked):
        yield "Every server fails its check, so all of them get traffic, which they may not answer."
    if request.client and request.client in served.merged.proxies and rule.backends[0].part.mode == "http":
        yield f"{request.client} is a trusted proxy. For a request that it passes on, give its client as --client."
    yield from _list_cautions(request, rule)
    if not served.live and not is_cloud:
        if _ends_tls(rule) and not rule.certificate:
            yield "It has no certificate from a Secret, so TLS fails unless the agent's certificate folder has one."
        yield "Add --agent ADDRESS for the servers' health."


def _list_cautions(request: ClientRequest, rule: ServedRule) -> Iterator[str]:
    """Each cluster applies its own lists to its share."""
    firsts = first_backends(rule).values()
    if request.client:
        refusing = [first for first in firsts if first.share and not first.admits(request.client)]
        for first in refusing if len(refusing) < len(firsts) and not (rule.blocked or rule.redirect_port) else ():
            yield f"Cluster {first.cluster} refuses this client, so its share of the requests fails."
        return
    clusters: dict[Ranges, list[str]] = {}
    for first in firsts:
        for ranges in first.part.handling.ranges:
            clusters.setdefault(ranges, []).append(first.cluster)
    for ranges, having in clusters.items():
        where = "" if len(having) == len(firsts) else f" in cluster {', '.join(sorted(having))}"
        if ranges.allowed:
            allowed = listed(ranges.allowed, 10)
            yield f"Its source ranges{where} refuse every client outside {allowed}. Test one with --client ADDRESS."
        if ranges.denied:
            denied = counted(len(ranges.denied), "source range")
            yield f"It denies {denied}{where}. Test a client with --client ADDRESS."


def _ends_tls(rule: ServedRule) -> bool:
    return rule.protocol == "https" and rule.match != "passthrough"
