"""What is written back to the cluster: `status.loadBalancer`, and a ConfigMap's `bind-ip` and `status`."""

from collections.abc import Mapping, Sequence

from exporter.model.findings import Findings
from exporter.model.objects import ConfigMap, Ingress, Service
from exporter.plan.result import ServedRoute, Status, WriteBack
from exporter.plan.routing.context import Context
from exporter.sources.classes import Choice, Claimable, as_load_balancer
from exporter.sources.config_map import ADDRESS_KEY, STATUS_KEY


def plan_feedback(
    context: Context,
    claimed: Sequence[tuple[Claimable, Choice]],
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
        key = served.key if served else None
        if not isinstance(target, ConfigMap):
            if addresses and _has_status(target, context) and _may_write(target, addresses, findings):
                statuses.append(Status(target, addresses, key))
        elif target.unwritable:
            message = (
                f"{ADDRESS_KEY} and {STATUS_KEY} are not written back: {target.unwritable}; see the stack's outputs"
            )
            findings.warn(target.owner, message)
            # Dropping an earlier patch would try to remove its keys, and fail every run.
            if target.patched:
                frozen = {name: target.data[name] for name in (ADDRESS_KEY, STATUS_KEY) if name in target.data}
                write_backs.append(WriteBack(target, frozen, key))
        elif served or target.owner in errors:
            data = {ADDRESS_KEY: addresses[0]} if addresses else {}
            data[STATUS_KEY] = f"ERROR : {errors[target.owner]:.1000}" if target.owner in errors else "SUCCESS"
            write_backs.append(WriteBack(target, data, key))
    return statuses, write_backs


def _has_status(target: Service | Ingress, context: Context) -> bool:
    return isinstance(target, Ingress) or as_load_balancer(target, context.settings).balancer is not None


def _may_write(target: Service | Ingress, addresses: tuple[str, ...], findings: Findings) -> bool:
    current = target.status
    if current.addresses and not current.ours and current.addresses != addresses:
        findings.warn(
            target.owner,
            f"another controller wrote {', '.join(current.addresses)!r} to its status, which is left alone; it is "
            f"served on {', '.join(addresses)}; stop that controller and clear the status",
        )
    return current.ours or not current.addresses
