"""Plans every key under `balancers/`, and what is written back to the cluster."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime

from exporter.frozen import frozen
from exporter.model.codec import ROUTE_VERSION, encode
from exporter.model.findings import Findings
from exporter.model.go_formats import without_decomposed
from exporter.model.keys import cluster_owner, config_key, group_name, size_problem
from exporter.model.objects import ConfigMap, Namespaced, Snapshot, WithStatus
from exporter.model.pools import Pool
from exporter.model.published import Agent, Entry, owned
from exporter.model.route import BalancerConfig, Route
from exporter.model.settings import Balancer
from exporter.model.targets import CLOUD_ADDRESS
from exporter.planner.attaching import Attached, Attacher, unlisted_kinds
from exporter.planner.context import Context, default_backend_owner
from exporter.planner.drafting import Drafts, Groups
from exporter.planner.guards import Freed
from exporter.planner.last_good import last_good, with_aliases_guarded
from exporter.planner.leases import Leases, still_waiting
from exporter.planner.moves import Handovers, old_addresses, readdressed_clouds
from exporter.planner.placing import Placer
from exporter.planner.result import Plan, ServedRoute, Status, Verdict, WriteBack
from exporter.sources.base import Choice, TlsEntry
from exporter.sources.registry import SOURCES, claimable
from exporter.sources.tls import EXPIRY_NOTICE, Certifier, TlsSecret, read_tls_secret, takes_certificates


@frozen
class Balancing:
    entries: dict[str, Entry]
    owners: dict[str, str]  # of published routes
    routes: list[ServedRoute]
    statuses: list[Status]
    write_backs: list[WriteBack]
    verdicts: list[Verdict]
    approvals: set[str]  # the digests that were used
    findings: Findings
    drafted: Drafts
    leases: Leases
    allocated: Collection[str]  # the owners whose every address was just handed out
    expiries: Mapping[str, datetime]  # by owner: when time alone changes its plan
    attached: Attached
    freed: Mapping[str, Freed]  # for the marker


def plan_balancers(context: Context, staying: Collection[str] = ()) -> Balancing:
    """`staying` are published keys that a guard keeps although nothing asks for them."""
    findings = Findings()
    groups = {name: Groups(context, name, findings) for name in context.configs}

    # Draft: each object's route as it asks for it, within its balancer's policy and its target's support.
    drafted = Drafts(context, groups, findings)
    drafted.add_default_backends()
    for subject in claimable(context.settings, context.scope.part):
        with context.scope.working_on(subject.owner):
            drafted.add(subject)

    # Place: addresses, contests and limits.
    leases = Leases(context, findings)
    leases.restore_all(drafted.claimed, {draft.owner: draft for draft in drafted.drafts})
    placer = Placer(context, leases, groups, findings)
    handovers = Handovers(context, drafted.claimed, leases)
    waiting = handovers.waiting(findings)
    ready = [draft for draft in drafted.drafts if draft.owner not in waiting]
    routes, stuck = placer.place(ready, drafted.broken | waiting, staying)
    leases.report_renumbered(drafted.claimed, routes)

    # Fall back: an object that is broken or has lost keeps its last good route.
    entries: dict[str, Entry] = {}
    routes += _last_good_routes(context, stuck - leases.revoked, entries, findings)
    routes = with_aliases_guarded(context, routes, findings)

    # Attach: what joins a Gateway, at the address that this has now.
    attached = Attacher(context, groups, routes, staying, findings).attach(drafted, leases.restored)
    routes += attached.routes

    # Certify: a certificate serves only the hosts that its own route has won.
    routes = sorted(_certified(context, routes, findings), key=lambda served: served.key)

    # Write: the keys, and what goes back to the cluster.
    entries = (
        _storable(_documents(context, routes, groups, placer.values | attached.values), context, findings) | entries
    )
    statuses, write_backs = _plan_feedback(context, drafted.claimed, routes, leases.restored, findings)
    _warn_of_expiring_listeners(context, routes, findings)
    _warn_of_disagreements(context, findings)
    _warn_of_older_agents(context, routes, findings)
    owners = {stored.key: owner for owner, stored_routes in context.own_routes.items() for stored in stored_routes}
    verdicts = [*_balancer_verdicts(context), *unlisted_kinds(context, findings)]
    verdicts += [*handovers.verdicts.values(), *old_addresses(context, findings)]
    return Balancing(
        entries,
        owners,
        routes,
        statuses,
        write_backs,
        verdicts,
        leases.approvals,
        findings,
        drafted,
        leases,
        placer.allocated,
        leases.retry_at | expiries(context, routes),
        attached,
        still_waiting(context, leases.waiting, (served.route for served in routes)),
    )


def _last_good_routes(
    context: Context, owners: Collection[str], untouched: dict[str, Entry], findings: Findings
) -> Iterator[ServedRoute]:
    """Adds to `untouched` the values that this release cannot write again. Agents would drop a route whose key went."""
    for stored in (stored for owner in owners for stored in context.own_routes.get(owner, ())):
        if stored.balancer not in context.configs:
            continue
        with context.scope.working_on(stored.owner):
            route = last_good(stored, stored.route, context, findings) if stored.route else None
        if route:
            yield ServedRoute(stored.balancer, stored.key, stored.owner, route, held=True)
        is_outgrown = stored.is_older and route and size_problem(encode(route))  # it fits only in its older format
        if stored.route is None or ((stored.outline or is_outgrown) and route == stored.route):
            untouched[stored.key] = owned(context.published.entries[stored.key].value, stored.owner, held=True)


def _documents(
    context: Context,
    routes: Sequence[ServedRoute],
    groups: Mapping[str, Groups],
    encoded: Mapping[str, tuple[Route, str]],
) -> Iterator[tuple[str, Entry]]:
    settings = context.settings
    cluster = cluster_owner(settings.cluster_id)
    for name, config in context.configs.items():
        yield config_key(settings.kv_prefix, name, settings.cluster_id), owned(encode(config), cluster)
    used = {(name, group_name("", ready_only=False)) for name in groups} | set(context.scope.rest.groups)
    for served in routes:
        known, value = encoded.get(served.key, (None, ""))
        value = value if known is served.route else without_decomposed(encode(served.route))
        yield served.key, owned(value, cluster if served.route.kind == "Default" else served.owner, served.held)
        used |= groups_of(served.balancer, served.route)
    for key, route in context.kept.items():
        used |= groups_of(context.stored_keys[key].balancer, route)
    for balancer, name in used:
        if balancer in groups and (entry := groups[balancer].entry(name)):
            yield groups[balancer].key(name), entry


def groups_of(balancer: str, route: Route) -> set[tuple[str, str]]:
    return {(balancer, backend.group) for backend in route.backends.values() if backend.group}


def _storable(documents: Iterator[tuple[str, Entry]], context: Context, findings: Findings) -> dict[str, Entry]:
    entries = {}
    for key, entry in documents:
        if problem := size_problem(entry.value):
            findings.error(entry.owner, f"the value of {key} {problem}; select fewer nodes or pods")
            # Old node addresses are harmless, but old pod addresses may be another tenant's by now.
            if (last := context.published.entries.get(key)) and not entry.held:
                entries[key] = owned(last.value, entry.owner, held=True)
        else:
            entries[key] = entry
    return entries


# The routes' certificates, and when they expire.


def _certified(context: Context, routes: Sequence[ServedRoute], findings: Findings) -> list[ServedRoute]:
    result = []
    for name, balancer in context.settings.balancers.items():
        here = [served for served in routes if served.balancer == name]
        ours = (stored for stored_routes in context.own_routes.values() for stored in stored_routes)
        published = [served.route for served in ours if served.balancer == name and served.route]
        others = () if balancer.support.one_cluster else context.foreign_routes
        elsewhere = [stored.occupant for stored in others if stored.balancer == name and stored.occupant]
        elsewhere += [route for key, route in context.kept.items() if context.stored_keys[key].balancer == name]
        served = [(context.objects.get(served.owner), served.route) for served in here]
        with_certificates = Certifier(name, balancer, context.snapshot, context.now, findings, _tls_entries).certify(
            served, published, elsewhere
        )
        result += [
            old if old.route is new else replace(old, route=new)
            for old, new in zip(here, with_certificates, strict=True)
        ]
    return result


def _tls_entries(subject: Namespaced) -> Iterable[TlsEntry]:
    return SOURCES[subject.kind].tls_entries(subject)


def expiries(context: Context, routes: Sequence[ServedRoute]) -> dict[str, datetime]:
    """By owner: when one of its certificates next gives a new finding."""
    taking = {name for name, balancer in context.settings.balancers.items() if takes_certificates(balancer)}
    by_owner = {}
    for served in routes:
        if served.balancer in taking and (subject := context.objects.get(served.owner)):
            with context.scope.working_on(served.owner):
                moments = [moment for secret in tls_secrets(subject, context) for moment in _turning_points(secret)]
            if to_come := [moment for moment in moments if moment >= context.now]:
                by_owner[served.owner] = min(to_come)
    return by_owner


def tls_secrets(subject: Namespaced, context: Context) -> Iterator[TlsSecret]:
    """Those that it names and that can be read."""
    names = [f"{subject.namespace}/{entry.secret}" for entry in _tls_entries(subject)]
    for _, tls_secret in _read_secrets([*names, *_listeners_secrets(subject, context)], context):
        yield tls_secret


def _listeners_secrets(subject: Namespaced, context: Context) -> list[str]:
    named = SOURCES[subject.kind].named(subject, context.snapshot)
    return [owner.removeprefix("Secret/") for owner in named if owner.startswith("Secret/")]


def _read_secrets(names: Iterable[str], context: Context) -> Iterator[tuple[str, TlsSecret]]:
    for name in names:
        secret = context.snapshot.secrets.get(name)
        if secret and isinstance(tls_secret := read_tls_secret(secret.chain, secret.key), TlsSecret):
            yield name, tls_secret


def _warn_of_expiring_listeners(context: Context, routes: Sequence[ServedRoute], findings: Findings) -> None:
    """A Gateway serves the certificate that it names, whatever its dates."""
    for served in (served for served in routes if served.route.certificates):
        if subject := context.objects.get(served.owner):
            for name, secret in _read_secrets(_listeners_secrets(subject, context), context):
                _, notice, expiry = _turning_points(secret)
                if context.now > notice:
                    report = findings.error if context.now > expiry else findings.warn
                    report(served.owner, f"the certificate of Secret {name} is valid until {expiry:%Y-%m-%d}; renew it")


def _turning_points(secret: TlsSecret) -> tuple[datetime, ...]:
    return secret.starts, secret.expires - min(EXPIRY_NOTICE, (secret.expires - secret.starts) / 4), secret.expires


# What is amiss among the fleet's balancers: warnings, and then what stops a run.


def _warn_of_disagreements(context: Context, findings: Findings) -> None:
    """Only a warning: clusters move to a new address one by one."""
    for place, theirs in context.stored_configs.values():
        ours = context.configs.get(place.balancer)
        is_shared = ours and not context.settings.balancers[place.balancer].support.one_cluster
        if not ours or not is_shared or place.cluster == context.settings.cluster_id:
            continue
        same_ports = (ours.http_port, ours.https_port) == (theirs.http_port, theirs.https_port)
        if not same_ports or set(ours.addresses).isdisjoint(theirs.addresses):
            findings.warn(
                default_backend_owner(place.balancer),
                f"it is on {_listens_on(ours)} here, but on {_listens_on(theirs)} in cluster {place.cluster}, so they "
                "do not share all their traffic; give every stack the same balancers",
            )
        if disputed := sorted({*ours.trusted_proxies} ^ {*theirs.trusted_proxies}):
            findings.warn(
                default_backend_owner(place.balancer),
                f"its trustedProxies differ from those of cluster {place.cluster} in {', '.join(disputed[:5])}"
                f"{' and more' * (len(disputed) > 5)}. Unless every cluster trusts a proxy, the allow and deny lists "
                "of all clusters see its address and not the client's; give every stack the same list",
            )
        if ours.accept_proxy_protocol != theirs.accept_proxy_protocol:
            findings.warn(
                default_backend_owner(place.balancer),
                f"its networks in acceptProxyProtocol differ from those of cluster {place.cluster}. A PROXY header is "
                "taken only from a network that every cluster lists; give every stack the same list",
            )


def _warn_of_older_agents(context: Context, routes: Sequence[ServedRoute], findings: Findings) -> None:
    """In the run that upgrades a balancer's routes, or that first joins a balancer whose other routes are older."""
    older = [stored for stored in context.stored_routes if stored.is_older]
    if not older:
        return
    cluster_id, written = context.settings.cluster_id, {served.key for served in routes}
    joined = {place.balancer for place, _ in context.stored_configs.values() if place.cluster == cluster_id}
    for name in sorted({stored.balancer for stored in older if stored.key in written or stored.balancer not in joined}):
        if name in context.configs and not context.settings.balancers[name].support.one_cluster:
            findings.warn(
                default_backend_owner(name),
                f"this run stores its routes in format {ROUTE_VERSION}. An older agent gives no servers to a rule "
                "with a redirect, a deny list, a stripped prefix or TLS passthrough, and serves no UDP and no canary; "
                "upgrade every agent first",
            )


def _listens_on(config: BalancerConfig) -> str:
    return f"{config.address}, ports {config.http_port} and {config.https_port}"


def _leased_addresses(context: Context) -> Iterator[Verdict]:
    """Stops a balancer from moving onto another cluster's lease."""
    cluster_id = context.settings.cluster_id
    ours = (config for place, config in context.stored_configs.values() if place.cluster == cluster_id)
    published = {address for config in ours for address in config.addresses}
    new = {at: name for name, config in context.configs.items() for at in config.addresses if at not in published}
    for stored in context.foreign_routes if new else ():
        for address in stored.occupant.leases if stored.occupant else ():
            if address in new:
                reason = (
                    f"the address {address} of balancer {new[address]} is leased to {stored.owner} in cluster "
                    f"{stored.cluster}. Give the balancer another."
                )
                yield Verdict("pools", "stop", reason, (stored.key,))


def _unshareable_addresses(context: Context) -> Iterator[Verdict]:
    """Stops a stack before it builds a balancer of its own on the address of another cluster's."""
    cluster_id = context.settings.cluster_id
    published = {config.address for place, config in context.stored_configs.values() if place.cluster == cluster_id}
    for name, balancer in context.settings.balancers.items():
        if not balancer.support.one_cluster or balancer.support.allocates_addresses or balancer.address in published:
            continue
        for key, (place, theirs) in context.stored_configs.items():
            if theirs.address == balancer.address:
                reason = (
                    f"the address {balancer.address} of balancer {name} is that of cluster {place.cluster}, and "
                    f"clusters cannot share one on the target {balancer.target}. Give each cluster its own."
                )
                yield Verdict("pools", "stop", reason, (key,))


def _overlapping_pools(context: Context) -> Iterator[Verdict]:
    """Stops a stack before it can give out an address that another cluster may give out too."""
    for key, (place, theirs) in context.stored_configs.items():
        if place.cluster == context.settings.cluster_id:
            continue
        for name, ours in context.configs.items():
            try:
                overlap = Pool(ours.pool).overlap(Pool(theirs.pool + theirs.shared_pool))
                overlap = overlap or Pool(ours.shared_pool).overlap(Pool(theirs.pool))
            except ValueError:
                continue
            if overlap:
                reason = (
                    f"the pool {overlap[0]} of balancer {name} overlaps the pool {overlap[1]} that cluster "
                    f"{place.cluster} has on balancer {place.balancer}. Give each cluster its own addresses."
                )
                yield Verdict("pools", "stop", reason, (key,))


def _balancer_verdicts(context: Context) -> Iterator[Verdict]:
    yield from _overlapping_pools(context)
    yield from _leased_addresses(context)
    yield from _unshareable_addresses(context)
    yield from _lost_from_state(context)
    yield from readdressed_clouds(context)


def _lost_from_state(context: Context) -> Iterator[Verdict]:
    """Keys are simply written again after the state is lost, but a cloud would build a second balancer."""
    settings, in_state = context.settings, context.guards.stack.keys
    if in_state is None or context.guards.last_cluster_id(context.published) != settings.cluster_id:
        return
    for name, balancer in settings.balancers.items():
        key = config_key(settings.kv_prefix, name, settings.cluster_id)
        if balancer.support.one_cluster and key in context.published.entries and key not in in_state:
            reason = (
                f"balancer {name} is published, but the stack's state does not have it, so this run would build a "
                f"second one on {balancer.target}. Restore the state, or remove the old balancer there first."
            )
            yield context.guards.verdict("state", "stop", reason, [name, balancer.target], [key])


# Statuses, and when one that another controller wrote becomes ours. Until then DNS and kube-proxy follow that one.


def _plan_feedback(
    context: Context,
    claimed: Sequence[tuple[Namespaced, Choice]],
    routes: Sequence[ServedRoute],
    restored: Mapping[str, tuple[str, ...]],
    findings: Findings,
) -> tuple[list[Status], list[WriteBack]]:
    statuses, write_backs = [], []
    by_owner = {served.owner: served for served in routes}
    errors = {
        finding.object: finding.message for finding in sorted(findings, reverse=True) if finding.severity == "error"
    }
    for subject, _ in claimed if context.snapshot.live else ():
        served = by_owner.get(subject.owner)
        # Until its route is back, the status is the only record of a broken object's lease.
        addresses = restored.get(subject.owner, ())
        if served:
            addresses = served.route.leases or (context.settings.balancers[served.balancer].address,)
            addresses = (CLOUD_ADDRESS,) if served.balancer in context.allocating else addresses
        elif not addresses:
            addresses = _while_held(subject, context)
        key, balancer = (served.key, served.balancer) if served else (None, "")
        is_leased = bool(served and served.route.leases and balancer not in context.allocating)
        source = SOURCES[subject.kind]
        if isinstance(subject, WithStatus) and source.has_status(subject, context.settings):
            heir = None if subject.owner in errors else context.settings.balancers.get(balancer)
            if addresses and _may_write(subject, addresses, heir, is_leased, findings):
                statuses.append(Status(subject, addresses, key, balancer))
        elif isinstance(subject, ConfigMap):
            data = source.write_back(subject, addresses, errors.get(subject.owner), findings)
            write_backs += [] if data is None else [WriteBack(subject, data, key, balancer)]
    return statuses, write_backs


def _while_held(subject: Namespaced, context: Context) -> tuple[str, ...]:
    """The addresses of an object whose only route is one that a guard keeps."""
    for stored in context.own_routes.get(subject.owner, ()):
        if route := context.kept.get(stored.key):
            return subject.status.addresses if isinstance(subject, WithStatus) and subject.status.ours else route.leases
    return ()


def _may_write(
    subject: WithStatus, addresses: tuple[str, ...], heir: Balancer | None, is_leased: bool, findings: Findings
) -> bool:
    """`heir` is the balancer that serves the object, unless it has an error: DNS must not move to a closed route."""
    current = subject.status
    if current.ours or not current.addresses:
        return True
    is_handed_over = bool(heir and set(current.addresses) <= set(heir.take_over_from))
    if current.addresses == addresses:
        return is_handed_over and current.is_vip
    if not is_handed_over:
        where = "an address that the cloud gives it" if CLOUD_ADDRESS in addresses else ", ".join(addresses)
        findings.warn(
            subject.owner,
            f"another controller wrote {', '.join(current.addresses)!r} to its status, which is left alone; it is "
            f"served on {where}; stop that controller, mend any error, and list that in the balancer's takeOverFrom"
            + ("; to keep that address, add it to the balancer's pool first" if is_leased else ""),
        )
    return is_handed_over


def kept_addresses(plan: Plan, snapshot: Snapshot, agents: Mapping[str, Agent]) -> Iterator[Status]:
    """For Services that have kept another controller's address, and still lack `ipMode: Proxy`.

    With that mode the nodes stop taking the address's packets, so it waits until an agent is there to take them.
    """
    running = {agent.balancer for agent in agents.values() if not agent.problem}
    planned = {status.subject.owner for status in plan.statuses}
    for served in plan.routes if snapshot.live else ():
        route = served.route
        if route.kind != "Service" or served.balancer not in running or served.owner in planned or served.held:
            continue
        service = snapshot.services.get(f"{route.namespace}/{route.name}")
        if service and service.status.is_vip and set(service.status.addresses) == set(route.leases):
            yield Status(service, route.leases, served.key, served.balancer)
