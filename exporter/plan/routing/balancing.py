"""Plans every key under `balancers/`."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from exporter.model.balancer_keys import config_key, group_name
from exporter.model.claims import route_claims
from exporter.model.findings import Findings
from exporter.model.go_json import without_decomposed
from exporter.model.keys import cluster_owner, size_problem
from exporter.model.objects import Namespaced
from exporter.model.published import Entry, owned
from exporter.model.routes import encode
from exporter.plan.guards.verdicts import FEW_OBJECTS
from exporter.plan.result import ServedRoute, Status, Verdict, WriteBack
from exporter.plan.routing.context import Context
from exporter.plan.routing.drafting import Drafts, draft_routes
from exporter.plan.routing.feedback import plan_feedback
from exporter.plan.routing.groups import Groups
from exporter.plan.routing.holding import refreshed
from exporter.plan.routing.leases import Leases
from exporter.plan.routing.other_clusters import leased_addresses, overlapping_pools, warn_of_disagreements
from exporter.plan.routing.placing import Placer
from exporter.sources.interface import ShownLease
from exporter.sources.registry import SOURCES


@dataclass(frozen=True)
class Balancing:
    entries: dict[str, Entry]
    owners: dict[str, str]  # of published routes
    routes: list[ServedRoute]
    statuses: list[Status]
    write_backs: list[WriteBack]
    verdicts: list[Verdict]
    approvals: set[str]  # the digests that were used
    findings: Findings


def plan_balancers(context: Context, staying: Collection[str] = ()) -> Balancing:
    """`staying` are published keys that a guard keeps although nothing asks for them."""
    findings = Findings()
    groups = {name: Groups(context, name, findings) for name in context.configs}
    drafted = draft_routes(context, groups, findings)
    leases = Leases(context, findings)
    for target, shown, balancer in _shown_leases(drafted):
        leases.restore_shown(target, shown, balancer)
    routes, held = Placer(context, leases, findings).place(drafted.drafts, drafted.broken, staying)

    entries: dict[str, Entry] = {}
    for owner in held - leases.revoked:
        for stored in context.own_routes.get(owner, ()):
            if stored.balancer not in context.configs:
                continue
            if stored.route is None:
                # The agents still serve its last good form, and would drop that if the key went.
                entries[stored.key] = owned(context.published.entries[stored.key].value, owner, held=True)
            elif route := refreshed(stored.route, owner, context, findings):
                routes.append(ServedRoute(stored.balancer, stored.key, owner, route, held=True))
    routes.sort(key=lambda each: each.key)
    entries |= _storable(_documents(context, routes, groups), context, findings)
    if context.settings.weight == 0:
        _warn_of_undrainable(context, routes, findings)
    statuses, write_backs = plan_feedback(context, drafted.claimed, routes, leases.restored, findings)
    owners = {stored.key: owner for owner, found in context.own_routes.items() for stored in found}
    warn_of_disagreements(context, findings)
    verdicts = [*overlapping_pools(context), *leased_addresses(context), *_removed_balancers(context)]
    return Balancing(entries, owners, routes, statuses, write_backs, verdicts, leases.approvals, findings)


def _shown_leases(drafted: Drafts) -> list[tuple[Namespaced, ShownLease, str]]:
    """What only we could have written comes before what a tenant could have."""
    found = [
        (target, shown, choice.balancer)
        for target, choice in drafted.claimed
        if choice.balancer and (shown := SOURCES[target.kind].shown_lease(target, choice))
    ]
    return sorted(found, key=lambda each: each[1].tenant_can_write)


def _documents(
    context: Context, routes: Sequence[ServedRoute], groups: Mapping[str, Groups]
) -> Iterator[tuple[str, Entry]]:
    settings = context.settings
    cluster = cluster_owner(settings.cluster_id)
    for name, config in context.configs.items():
        yield config_key(settings.kv_prefix, name, settings.cluster_id), owned(encode(config), cluster)
    used = {(name, group_name("", ready_only=False)) for name in groups}
    for each in routes:
        owner = cluster if each.route.kind == "Default" else each.owner
        yield each.key, owned(without_decomposed(encode(each.route)), owner, each.held)
        used |= {(each.balancer, backend.group) for backend in each.route.backends.values() if backend.group}
    for balancer, name in used:
        key = groups[balancer].key(name)
        group, last = groups[balancer].get(name), context.published.entries.get(key)
        # A tenant's selector that has lost its nodes breaks that tenant's route. It must not hold the whole cluster.
        if group and not (last and group.selector and not group.nodes and groups[balancer].eligible):
            yield key, owned(without_decomposed(encode(group)), cluster)
        elif last:
            yield key, owned(last.value, cluster, held=True)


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


def _removed_balancers(context: Context) -> Iterator[Verdict]:
    """Its routes may be few among the cluster's objects, and still be all of its traffic."""
    routes = [stored for found in context.own_routes.values() for stored in found]
    for name in sorted({stored.balancer for stored in routes} - context.configs.keys()):
        keys = sorted(stored.key for stored in routes if stored.balancer == name)
        if len(keys) > FEW_OBJECTS and context.settings.max_delete_percent < 100:
            reason = f"balancer {name} is not in the settings, so all its {len(keys)} routes would be deleted."
            yield context.guards.verdict("balancer", "hold", reason, keys, keys)


def _warn_of_undrainable(context: Context, routes: Sequence[ServedRoute], findings: Findings) -> None:
    served_elsewhere = {
        claim
        for stored in context.stored_routes
        if stored.cluster != context.settings.cluster_id and stored.route
        if (config := context.config_of(stored)) and config.weight
        for claim in route_claims(stored.route, stored.cluster, config)
    }
    for each in routes:
        claims = route_claims(each.route, context.settings.cluster_id, context.configs[each.balancer])
        if not served_elsewhere.issuperset(claims):
            findings.warn(
                each.owner,
                f"weight is 0, but no other cluster can serve its route on balancer {each.balancer}, so its traffic "
                "still comes here; share it from another cluster before taking this one down",
            )
