"""Settles clashes between published routes. The lowest clusterId that is not drained wins."""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

from exporter.model.claims import Claim, http_listener_claim, listener_claims, rule_claims
from exporter.model.routes import BalancerConfig
from exporter.targets.haproxy.memo import once_for_each
from exporter.targets.haproxy.ranges import ranges_of
from exporter.targets.haproxy.reader import ClusterRoute
from exporter.targets.haproxy.sites import Entrant

# The place of a listener in its route, and of a rule in that listener. None stands for all its rules.
Losses = frozenset[tuple[int, int | None]]


class _Needs(NamedTuple):
    claims: list[Claim]
    by_rule: list[list[Claim]]


class Clashes:
    """Who claims what, and what each entrant loses to another."""

    def __init__(self) -> None:
        self.losses: dict[Entrant, Losses] = {}
        self.warnings: list[str] = []
        self._reserved: list[Claim] = []
        self._claimants: dict[Hashable, dict[Hashable, set[Entrant | None]]] = {}  # None is the balancer itself
        self._contested: set[Hashable] = set()

    def update(self, gone: list[Entrant], new: list[Entrant], configs: Iterable[BalancerConfig]) -> set[Entrant]:
        """The entrants whose losses have changed, apart from those that are gone."""
        reserved = list(dict.fromkeys(map(http_listener_claim, configs)))
        leaving: list[tuple[Entrant | None, Iterable[Claim]]] = [(each, _every_claim(each.source)) for each in gone]
        coming: list[tuple[Entrant | None, Iterable[Claim]]] = [(each, _every_claim(each.source)) for each in new]
        if reserved != self._reserved:
            leaving.append((None, self._reserved))
            coming.append((None, reserved))
            self._reserved = reserved
        touched = set()
        for entrant, claims in leaving:
            for resource, terms in claims:
                touched.add(resource)
                self._claimants[resource][terms].remove(entrant)
                if not self._claimants[resource][terms]:
                    del self._claimants[resource][terms]
        for entrant, claims in coming:
            for resource, terms in claims:
                touched.add(resource)
                self._claimants.setdefault(resource, {}).setdefault(terms, set()).add(entrant)
        contested = {resource for resource in touched if len(self._claimants[resource]) > 1}
        for resource in [each for each in touched if not self._claimants[each]]:
            del self._claimants[resource]
        if not contested and self._contested.isdisjoint(touched):
            return set()
        self._contested = (self._contested - touched) | contested
        before = self.losses
        self._settle()
        return {each for each, _ in before.items() ^ self.losses.items()} - set(gone)

    def _settle(self) -> None:
        holders: dict[Hashable, tuple[Hashable, object]] = {
            resource: (terms, "the balancer's HTTP listener") for resource, terms in self._reserved
        }
        self.losses, self.warnings = {}, []

        def take(claims: list[Claim], source: ClusterRoute) -> bool:
            for resource, terms in claims:
                if resource in holders and holders[resource][0] != terms:
                    self.warnings.append(f"{source} does not get {resource}: it is held by {holders[resource][1]}")
                    return False
            for resource, terms in claims:
                holders.setdefault(resource, (terms, source))
            return True

        sides = (side for resource in self._contested for side in self._claimants[resource].values())
        for entrant in sorted({each for side in sides for each in side if each}, key=lambda each: each.rank):
            source = entrant.source
            lost: set[tuple[int, int | None]] = set()
            for place, needs in enumerate(_needs(source)):
                if take(needs.claims, source):
                    lost |= {(place, number) for number, each in enumerate(needs.by_rule) if not take(each, source)}
                else:
                    lost.add((place, None))
            if lost:
                self.losses[entrant] = frozenset(lost)


@once_for_each
def _needs(source: ClusterRoute) -> list[_Needs]:
    route, cluster, config = source.route, source.cluster, source.config
    # Every rule's claim holds the route's lists. Their digest is as good, and quick to hash for each rule.
    for ranges in ranges_of(route):
        route = route.model_copy(update={"source_ranges": (ranges.name,), "denied_ranges": ()})
    return [
        _Needs(
            listener_claims(route, listener, cluster, config),
            [rule_claims(route, listener, rule, cluster, config) for rule in listener.rules],
        )
        for listener in route.listeners
    ]


def _every_claim(source: ClusterRoute) -> set[Claim]:
    return {claim for needs in _needs(source) for claims in (needs.claims, *needs.by_rule) for claim in claims}
