"""Warnings that take all of a plan's routes to see. They change nothing that is published."""

from collections.abc import Sequence

from exporter.model.findings import Findings
from exporter.plan.contest import Holder
from exporter.plan.result import ServedRoute
from exporter.plan.routing.context import Context
from exporter.plan.routing.host_sharing import stored_rules
from exporter.plan.routing.hosts import HostRule, HostTable, broader, host_rules
from exporter.plan.routing.stored import StoredRoute


def warn_of_shared_hosts(
    context: Context, routes: Sequence[ServedRoute], foreign: Sequence[StoredRoute], findings: Findings
) -> None:
    """On both objects, where one namespace's rule gets requests that would otherwise reach another's."""
    if len({each.route.namespace for each in routes} | {each.namespace for each in foreign}) < 2:
        return
    rules = [
        rule for each in routes for rule in host_rules(each.route, each.owner, context.claim_configs[each.balancer])
    ]
    rules += [rule for each in foreign for rule in stored_rules(each, context)]
    table = HostTable(rules)
    others: dict[Holder, dict[Holder, tuple[HostRule, HostRule]]] = {}
    for rule in rules:
        for site in (rule.site, broader(rule.site)):
            if other := table.neighbour(site, rule.namespace):
                others.setdefault(rule.holder, {}).setdefault(other.holder, (rule, other))
                others.setdefault(other.holder, {}).setdefault(rule.holder, (other, rule))
    for owner, found in others.items():
        if isinstance(owner, str):
            ours, theirs = next(iter(found.values()))
            more = f" (and with {len(found) - 1} more)" if len(found) > 1 else ""
            findings.warn(
                owner,
                f"its rule for {_named(ours)} overlaps the rule for {_named(theirs)} of {theirs.holder}{more}, so "
                "another namespace gets some of these requests; give each its own hosts, unless that is intended",
            )


def _named(rule: HostRule) -> str:
    return f"{rule.slot.host}{rule.slot.path}" if rule.slot.host else f"{rule.slot.path} on any host"


def warn_of_undrainable(
    context: Context, routes: Sequence[ServedRoute], foreign: Sequence[StoredRoute], findings: Findings
) -> None:
    """With weight 0: the routes whose traffic still comes here."""
    alone = {name for name, each in context.settings.balancers.items() if each.support.one_cluster}
    for name in alone:
        findings.warn(
            f"Balancer/{name}",
            f"weight is 0, but the target {context.settings.balancers[name].target} serves this cluster alone, so its "
            "traffic still comes here; move that by DNS before taking this cluster down",
        )
    served_elsewhere = {
        claim
        for stored in foreign
        if (config := context.config_of(stored)) and config.weight
        for claim in context.stored_claims(stored)
    }
    for each in routes:
        if each.balancer not in alone and not served_elsewhere.issuperset(context.claims_of(each.balancer, each.route)):
            findings.warn(
                each.owner,
                f"weight is 0, but no other cluster can serve its route on balancer {each.balancer}, so its traffic "
                "still comes here; share it from another cluster before taking this one down",
            )
