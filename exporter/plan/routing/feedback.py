"""What is written back to the cluster: `status.loadBalancer`, and a ConfigMap's `bind-ip` and `status`."""

from collections.abc import Mapping, Sequence

from exporter.model.findings import Findings
from exporter.model.objects import ConfigMap, Namespaced, WithStatus
from exporter.model.targets import CLOUD_ADDRESS
from exporter.plan.result import ServedRoute, Status, WriteBack
from exporter.plan.routing.context import Context
from exporter.sources.classes import Choice
from exporter.sources.registry import SOURCES


def plan_feedback(
    context: Context,
    claimed: Sequence[tuple[Namespaced, Choice]],
    routes: Sequence[ServedRoute],
    restored: Mapping[str, tuple[str, ...]],
    findings: Findings,
) -> tuple[list[Status], list[WriteBack]]:
    statuses, write_backs = [], []
    by_owner = {each.owner: each for each in routes}
    errors = {each.object: each.message for each in sorted(findings.found, reverse=True) if each.severity == "error"}
    for target, _ in claimed if context.snapshot.live else ():
        served = by_owner.get(target.owner)
        # Until its route is back, the status is the only record of a broken object's lease.
        addresses = restored.get(target.owner, ())
        if served:
            addresses = served.route.leases or (context.configs[served.balancer].address,)
            addresses = (CLOUD_ADDRESS,) if served.balancer in context.allocating else addresses
        key, balancer = (served.key, served.balancer) if served else (None, "")
        is_leased = bool(served and served.route.leases and balancer not in context.allocating)
        source = SOURCES[target.kind]
        if isinstance(target, WithStatus) and source.has_status(target, context.settings):
            if addresses and _may_write(target, addresses, findings, is_leased):
                statuses.append(Status(target, addresses, key, balancer))
        elif isinstance(target, ConfigMap):
            data = source.write_back(target, addresses, errors.get(target.owner), findings)
            write_backs += [] if data is None else [WriteBack(target, data, key, balancer)]
    return statuses, write_backs


def _may_write(target: WithStatus, addresses: tuple[str, ...], findings: Findings, is_leased: bool) -> bool:
    current = target.status
    if current.addresses and not current.ours and current.addresses != addresses:
        where = "an address that the cloud gives it" if CLOUD_ADDRESS in addresses else ", ".join(addresses)
        findings.warn(
            target.owner,
            f"another controller wrote {', '.join(current.addresses)!r} to its status, which is left alone; it is "
            f"served on {where}; stop that controller and clear the status"
            + ("; to keep that address, add it to the balancer's pool first" if is_leased else ""),
        )
    return current.ours or not current.addresses
