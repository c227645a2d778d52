"""`hostSharing: namespace`: no new rule takes requests that another namespace is served."""

from collections.abc import Collection, Iterator, Sequence

from exporter.model.claims import Slot
from exporter.plan.contest import ForeignOwner
from exporter.plan.result import ServedRoute
from exporter.plan.routing.context import Context
from exporter.plan.routing.hosts import HostRule, HostTable, broader, host_rules
from exporter.plan.routing.stored import StoredRoute


def stored_rules(stored: StoredRoute, context: Context) -> list[HostRule]:
    route, config = context.kept.get(stored.key) or stored.occupant, context.config_of(stored)
    is_ours = stored.cluster == context.settings.cluster_id
    holder = stored.owner if is_ours else ForeignOwner(stored.owner, stored.cluster)
    return host_rules(route, holder, config) if route and config else []


def intrusions(
    context: Context, served: Sequence[ServedRoute], keeping: Collection[str]
) -> Iterator[tuple[str, Slot, HostRule]]:
    """The owner and slot of each new rule that is refused, with the rule that it would take requests from.

    `served` comes in the order of the contest. `keeping` are the keys of this cluster's routes that stay as they are.
    """
    guarded = {name for name, each in context.settings.balancers.items() if each.host_sharing == "namespace"}
    if not guarded:
        return
    before, table = HostTable(), HostTable()
    published: set[tuple[str, Slot]] = set()
    for stored in context.stored_routes:
        for rule in stored_rules(stored, context):
            published.add((rule.namespace, rule.slot))
            before.add(rule)
            if stored.key in keeping or stored.cluster != context.settings.cluster_id:
                table.add(rule)
    new = []
    for each in served:
        for rule in host_rules(each.route, each.owner, context.claim_configs[each.balancer]):
            if each.balancer in guarded and (rule.namespace, rule.slot) not in published:
                new.append((each.owner, rule, before.is_on(rule.site, rule.namespace)))
            else:
                table.add(rule)
    # A namespace that moves its paths about on a host is still that host's incumbent.
    for owner, rule, had_host in sorted(new, key=lambda each: not each[2]):
        if victim := _victim(rule, table, had_host):
            yield owner, rule.slot, victim
        else:
            table.add(rule)


def _victim(rule: HostRule, table: HostTable, had_host: bool) -> HostRule | None:
    if had_host or table.is_on(rule.site, rule.namespace):
        # Namespaces that shared the host before the setting was made each stay within their own paths.
        serving = table.serving(rule.slot) if table.is_on(rule.site) else None
        return serving if serving and serving.namespace != rule.namespace else None
    return table.neighbour(rule.site if table.is_on(rule.site) else broader(rule.site), rule.namespace)
