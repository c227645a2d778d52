"""Changes of a balancer's settings that take steps and wait for a person: other addresses, and another name."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from exporter.frozen import frozen
from exporter.model.findings import Finding, Findings, listed
from exporter.model.keys import balancer_prefix, config_key, parse_key
from exporter.model.objects import Namespaced
from exporter.model.published import Entry, Published, changes
from exporter.model.settings import Settings
from exporter.model.targets import CLOUD_ADDRESS
from exporter.planner.context import Context, StoredRoute, default_backend_owner, route_owner
from exporter.planner.guards import FEW_OBJECTS, Guards
from exporter.planner.leases import Leases
from exporter.planner.records import published_by_this_cluster
from exporter.planner.result import Plan, Verdict
from exporter.sources.base import Choice

# What waits when the settings would give live objects another address.

_MOST_NAMED = 5


def old_addresses(context: Context, findings: Findings) -> Iterator[Verdict]:
    """A balancer goes on serving the addresses that it has moved from, until their end is approved."""
    for name, move in context.moves.items():
        if move.ending.approved:
            yield move.ending
            continue
        advice = (
            f"it can give that up once {', '.join(move.behind)} of the other clusters has the new address too"
            if move.behind
            else f"once no client uses the old address, give it up with: {move.ending.command}"
        )
        address = context.settings.balancers[name].address
        findings.warn(
            default_backend_owner(name), f"it is on {address}, and also serves {', '.join(move.old)}; {advice}"
        )


def readdressed_clouds(context: Context) -> Iterator[Verdict]:
    """A cloud or a device serves one address at a time."""
    settings = context.settings
    for name, config in context.configs.items():
        key = config_key(settings.kv_prefix, name, settings.cluster_id)
        if not (settings.balancers[name].support.one_cluster and key in context.stored_configs):
            continue
        old = context.stored_configs[key][1].address
        if old != config.address and CLOUD_ADDRESS not in (old, config.address):
            reason = (
                f"balancer {name} would move from {old} to {config.address}, and the target "
                f"{settings.balancers[name].target} cannot serve both meanwhile."
            )
            yield context.guards.verdict("address", "stop", reason, [name, old, config.address], [key])


def defaults_so_far(context: Context) -> tuple[str, ...]:
    """For the marker. An object that is on any other balancer, and has no class, has dropped that itself."""
    settings = context.settings
    if len(settings.balancers) < 2 or not settings.default_balancer:
        return ()
    published = [place.balancer for place, _ in context.stored_configs.values() if place.cluster == settings.cluster_id]
    earlier = context.marker.defaults or (published if len(published) == 1 else ())
    return tuple(sorted({settings.default_balancer, *filter(None, map(settings.classes.get, earlier))}))


class Handovers:
    """The objects without a class that the settings hand from one balancer to another. None of them asked for that."""

    def __init__(self, context: Context, claimed: Sequence[tuple[Namespaced, Choice]], leases: Leases) -> None:
        self._context, self._leases = context, leases
        self._classless = {
            subject.owner: choice.balancer for subject, choice in claimed if choice.balancer and choice.by_default
        }
        self._routes = [stored for routes in context.own_routes.values() for stored in routes]
        removed = sorted({stored.balancer for stored in self._routes} - context.configs.keys())
        self.verdicts = {name: verdict for name in removed if (verdict := self._of_removal(name))}

    def waiting(self, findings: Findings) -> set[str]:
        """The owners that stay where they are until their change of address is approved."""
        owners, defaults = set(), defaults_so_far(self._context)
        for stored in (stored for stored in self._routes if stored.owner in self._classless):
            is_leased = stored.occupant and stored.occupant.leases
            is_in_question = stored.balancer in self.verdicts or is_leased or stored.balancer in defaults
            if not (is_in_question and (lost := self._lost(stored))):
                continue
            # One approval moves all that share the balancer's own address.
            guard, subject = ("lease", stored.owner) if is_leased else ("default", self._classless[stored.owner])
            verdict = self.verdicts.get(stored.balancer) or self._context.guards.verdict(
                guard, "hold", "", [subject, lost]
            )
            if verdict.approved and verdict.digest:
                self._leases.approvals.add(verdict.digest)
                continue
            owners.add(stored.owner)
            findings.error(
                stored.owner,
                f"its address would change, since the default balancer is now {self._classless[stored.owner]}, so it "
                f"stays on balancer {stored.balancer}; give it a class, or approve the change with: {verdict.command}",
            )
        return owners

    def _lost(self, stored: StoredRoute) -> list[str]:
        """The addresses of a route that its object would not have on the default balancer."""
        context, new = self._context, self._classless[stored.owner]
        if not stored.occupant or any(other.balancer == new for other in context.own_routes[stored.owner]):
            return []
        if stored.occupant.leases:
            return [address for address in stored.occupant.leases if not self._leases.is_leasable(address, new)]
        old = context.config_of(stored)
        is_same = old and old.address != CLOUD_ADDRESS and context.configs[new].address in old.addresses
        return [old.address] if old and not is_same else []

    def _of_removal(self, name: str) -> Verdict | None:
        """Its routes may be few among the cluster's objects, and still be all of its traffic."""
        routes = [stored for stored in self._routes if stored.balancer == name]
        handed = [stored for stored in routes if stored.owner in self._classless]
        if not handed and (len(routes) <= FEW_OBJECTS or self._context.settings.max_delete_percent >= 100):
            return None
        keys = sorted(stored.key for stored in routes)
        reason = f"balancer {name} is not in the settings, so all its {len(keys)} routes would be deleted."
        if moving := [stored.owner for stored in handed if self._lost(stored)]:
            reason += f" The address of {listed(moving, _MOST_NAMED)} would change."
        if handed:
            reason += f" To rename a balancer, list {name} under its aliases."
        return self._context.guards.verdict("balancer", "hold", reason, keys, keys)


# A balancer that is being renamed, with its old name under `aliases`. The planner sees one balancer, with every
# cluster's keys under the new name. An agent follows one name, so this cluster's keys are then copied to the old one
# too, until a person approves the end of that.


@frozen
class Rename:
    old: str
    new: str
    has_old_keys: bool  # this cluster has
    behind: tuple[str, ...]  # the other clusters that publish only under the old name


def renames_under_way(settings: Settings, published: Published) -> list[Rename]:
    renames, prefix = [], settings.kv_prefix
    for name, balancer in settings.balancers.items():
        for alias in balancer.aliases:
            folder = balancer_prefix(prefix, alias)
            places = (parse_key(prefix, key) for key in published.entries if key.startswith(folder))
            if clusters := {place.cluster for place in places if place}:
                others = sorted(clusters - {settings.cluster_id})
                behind = tuple(other for other in others if config_key(prefix, name, other) not in published.entries)
                renames.append(Rename(alias, name, settings.cluster_id in clusters, behind))
    return renames


def under_new_names(published: Published, renames: list[Rename], kv_prefix: str) -> Published:
    """Where a key is under both names, the new one counts."""
    entries = dict(published.entries)
    for rename in renames:
        old, new = (balancer_prefix(kv_prefix, name) for name in (rename.old, rename.new))
        for key in [key for key in entries if key.startswith(old)]:
            entries.setdefault(new + key.removeprefix(old), entries.pop(key))
    return replace(published, entries=entries)


def rename_verdicts(renames: list[Rename], guards: Guards) -> dict[Rename, Verdict]:
    """For each, the one that lets this cluster's keys under the old name go."""
    verdicts = {}
    for rename in (rename for rename in renames if rename.has_old_keys):
        balancer, subject = guards.settings.balancers[rename.new], [rename.old, rename.new]
        if balancer.support.one_cluster or balancer.kubernetes:
            reason = (
                f"the {'DaemonSet' if balancer.kubernetes else 'resources'} of balancer {rename.old} would be "
                f"replaced, with a gap in traffic, if it were named {rename.new}. Keep the name {rename.old}, and "
                f"list {rename.new} under its aliases."
            )
            verdicts[rename] = guards.verdict("rename", "stop", reason, subject)
        elif not rename.behind:
            reason = f"agents that still follow the name {rename.old} lose this cluster's routes."
            verdicts[rename] = guards.verdict("rename", "hold", reason, subject)
    return verdicts


def with_old_names(plan: Plan, renames: list[Rename], guards: Guards, published: Published) -> Plan:
    """`plan` was made from `under_new_names`, and `published` is what Consul really holds."""
    settings, verdicts = guards.settings, rename_verdicts(renames, guards)
    entries, findings = dict(plan.entries), list(plan.findings)
    for rename in (rename for rename in renames if rename.has_old_keys):
        verdict = verdicts.get(rename)
        if not (verdict and (verdict.approved or verdict.action == "stop")):
            entries |= _copies(plan.entries, rename, settings.kv_prefix)
            findings.append(Finding("warning", default_backend_owner(rename.new), _next_step(rename, verdict)))

    # The planner has compared these folders with keys that it was only shown.
    names = (name for rename in renames for name in (rename.old, rename.new))
    folders = tuple(balancer_prefix(settings.kv_prefix, name) for name in names)
    before = _published_in(folders, settings, published, entries)
    after = {key: entry for key, entry in entries.items() if key.startswith(folders)}
    differing = [*(change for change in plan.changes if not change.key.startswith(folders)), *changes(before, after)]
    in_state = before.keys() if guards.stack.keys is None else guards.stack.keys
    orphans = [key for key in before if key not in after and key not in in_state]
    return replace(
        plan,
        settings=settings,
        entries=dict(sorted(entries.items())),
        changes=tuple(sorted(differing, key=lambda change: change.key)),
        findings=tuple(sorted(findings)),
        verdicts=(*plan.verdicts, *(v for v in verdicts.values() if v.approved or v.action == "stop")),
        orphans=(*orphans, *(key for key in plan.orphans if not key.startswith(folders))),
    )


def _copies(entries: Mapping[str, Entry], rename: Rename, kv_prefix: str) -> Iterator[tuple[str, Entry]]:
    old, new = (balancer_prefix(kv_prefix, name) for name in (rename.old, rename.new))
    return ((old + key.removeprefix(new), entry) for key, entry in entries.items() if key.startswith(new))


def _published_in(
    folders: tuple[str, ...], settings: Settings, published: Published, wanted: Mapping[str, Entry]
) -> dict[str, Entry]:
    """This cluster's keys there. One without flags that nothing wants is another program's."""
    ours = {
        key: entry
        for key, entry in published.entries.items()
        if key.startswith(folders) and (entry.flags or key in wanted)
    }
    owners = {
        key: route_owner(place)
        for key in ours
        if (place := parse_key(settings.kv_prefix, key))
        if place.part == "routes" and place.cluster == settings.cluster_id
    }
    return published_by_this_cluster(settings, Published(ours), owners)


def _next_step(rename: Rename, ending: Verdict | None) -> str:
    also = f"its keys are also published under its old name, {rename.old}"
    if ending is None:
        return f"{also}; keep the agents on that name until it is renamed in {', '.join(rename.behind)} too"
    return f"{also}; once every agent runs with --balancer {rename.new}, end that with: {ending.command}"
