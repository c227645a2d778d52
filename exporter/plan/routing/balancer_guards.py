"""The guards that concern a whole balancer."""

from collections.abc import Iterator

from exporter.model.balancer_keys import config_key
from exporter.plan.guards.verdicts import FEW_OBJECTS
from exporter.plan.result import Verdict
from exporter.plan.routing.context import Context
from exporter.plan.routing.other_clusters import leased_addresses, overlapping_pools, unshareable_addresses


def balancer_verdicts(context: Context) -> Iterator[Verdict]:
    yield from overlapping_pools(context)
    yield from leased_addresses(context)
    yield from unshareable_addresses(context)
    yield from _lost_from_state(context)
    yield from _removed_balancers(context)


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


def _removed_balancers(context: Context) -> Iterator[Verdict]:
    """Its routes may be few among the cluster's objects, and still be all of its traffic."""
    routes = [stored for found in context.own_routes.values() for stored in found]
    for name in sorted({stored.balancer for stored in routes} - context.configs.keys()):
        keys = sorted(stored.key for stored in routes if stored.balancer == name)
        if len(keys) > FEW_OBJECTS and context.settings.max_delete_percent < 100:
            reason = f"balancer {name} is not in the settings, so all its {len(keys)} routes would be deleted."
            yield context.guards.verdict("balancer", "hold", reason, keys, keys)
