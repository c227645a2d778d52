"""Merges the clusters' routes into frontends.

Routes affect each other only through their claims and through the sites that they share. So a change settles clashes
again only if it touches one, and merges again only the sites of the routes whose winnings it changed.
"""

import zlib
from collections.abc import Collection

from exporter.targets.haproxy.clashes import Clashes
from exporter.targets.haproxy.memo import united
from exporter.targets.haproxy.merged import BackendIndex, Frontend, Merged, MergedRule, RuleKey, wildcard_of
from exporter.targets.haproxy.merged import Socket as Socket
from exporter.targets.haproxy.reader import ClusterRoute, Documents
from exporter.targets.haproxy.sites import Door, Entrant, Site, SiteKey, Win, merge_site, wins_on

_SLICES = 32


class Merger:
    """Keeps its work between calls. `may_share` is whether Ingresses may share backends."""

    def __init__(self, may_share: bool = True) -> None:
        self.may_share = may_share
        self._always: set[Door] = set()
        self._sources: set[ClusterRoute] = set()
        self._held: set[str] = set()
        self._refused: set[str] = set()
        self._entrants: dict[str, Entrant] = {}
        self._clashes = Clashes()
        self._wins: dict[Entrant, list[Win]] = {}
        self._wins_by_site: dict[SiteKey, dict[Entrant, list[Win]]] = {}
        self._sites: dict[SiteKey, Site] = {}
        self._site_warnings: dict[SiteKey, list[str]] = {}
        self._slices: dict[Door, dict[int, Frontend]] = {}
        self._frontends: dict[Door, Frontend] = {}
        self._backends = BackendIndex()

    def merge(self, documents: Documents, held: Collection[str] = (), refused: Collection[str] = ()) -> Merged:
        """Routes whose keys are in `held` are no longer published, so they lose to every route that is."""
        gone, new = self._enter(documents.sources, set(held), set(refused))
        reseated = self._clashes.update(gone, new, documents.configs.values())
        dirty = {site for entrant in (*gone, *reseated) for site in self._withdraw(entrant)}
        dirty |= {site for entrant in {*new, *reseated} for site in self._award(entrant)}
        configs = documents.configs.values()
        always = {Door((config.address, config.http_port), "http") for config in configs}
        self._update_frontends(self._merge_sites(dirty), always)

        fixed = [config.address for config in configs][:1]
        others = sorted({door.socket[0] for door in self._frontends} - set(fixed))
        notes = sorted({warning for warnings in self._site_warnings.values() for warning in warnings})
        frontends = [self._frontends[door] for door in sorted(self._frontends)]
        backends = self._backends.update(frontends)
        return Merged(frontends, fixed + others, [*self._clashes.warnings, *notes], backends, self._backends.node_limit)

    def _enter(
        self, sources: list[ClusterRoute], held: set[str], refused: set[str]
    ) -> tuple[list[Entrant], list[Entrant]]:
        """The entrants that leave, and those that come."""
        now = set(sources)
        arrived = {source.key: source for source in now - self._sources}
        left = {source.key for source in self._sources - now}
        for key in (held ^ self._held) | (refused ^ self._refused):
            if key in self._entrants and key not in left:
                arrived[key] = self._entrants[key].source
                left.add(key)
        self._sources, self._held, self._refused = now, held, refused
        gone = [self._entrants.pop(key) for key in left]
        new = {key: Entrant(source, key in held, key in refused, self.may_share) for key, source in arrived.items()}
        self._entrants |= new
        return gone, list(new.values())

    def _withdraw(self, entrant: Entrant) -> set[SiteKey]:
        sites = {win.site for win in self._wins.pop(entrant, ())}
        for site in sites:
            del self._wins_by_site[site][entrant]
        return sites

    def _award(self, entrant: Entrant) -> set[SiteKey]:
        lost = self._clashes.losses.get(entrant, frozenset())
        wins = self._wins[entrant] = []
        for place, listener in enumerate(entrant.source.route.listeners):
            if (place, None) not in lost:
                won = [rule for number, rule in enumerate(listener.rules) if (place, number) not in lost]
                wins += wins_on(entrant, listener, won)
        for win in wins:
            self._wins_by_site.setdefault(win.site, {}).setdefault(entrant, []).append(win)
        return {win.site for win in wins}

    def _merge_sites(self, dirty: set[SiteKey]) -> dict[Door, dict[RuleKey, MergedRule | None]]:
        """The rules that change, with None for one that goes."""
        changes: dict[Door, dict[RuleKey, MergedRule | None]] = {}
        wildcards = {site for site in dirty if isinstance(site, str) and site.startswith("*")}
        # A host gets HTTPS from its wildcard, so wildcards come first.
        moved = {site for site in wildcards if self._merge_site(site, frozenset(), changes)}
        if moved:
            dirty = dirty | {site for site in self._sites if isinstance(site, str) and wildcard_of(site) in moved}
        for site in dirty - wildcards:
            parent = self._sites.get(wildcard_of(site)) if isinstance(site, str) else None
            self._merge_site(site, parent.secure_doors if parent else frozenset(), changes)
        return changes

    def _merge_site(
        self, key: SiteKey, wildcard_doors: frozenset[Door], changes: dict[Door, dict[RuleKey, MergedRule | None]]
    ) -> bool:
        """Whether its secure doors have changed."""
        old = self._sites.pop(key, Site({}, frozenset(), []))
        new = merge_site((win for wins in self._wins_by_site[key].values() for win in wins), wildcard_doors)
        for (door, rule_key), rule in (dict.fromkeys(old.rules) | new.rules).items():
            changes.setdefault(door, {})[rule_key] = rule
        self._site_warnings.pop(key, None)
        if new.warnings:
            self._site_warnings[key] = new.warnings
        if self._wins_by_site[key]:
            self._sites[key] = new
        else:
            del self._wins_by_site[key]
        return new.secure_doors != old.secure_doors

    def _update_frontends(self, changes: dict[Door, dict[RuleKey, MergedRule | None]], always: set[Door]) -> None:
        """The doors in `always` are open even without rules."""
        for door in changes.keys() | (always ^ self._always):
            self._frontends.pop(door, None)
            slices = _changed_slices(door, self._slices.pop(door, {}), changes.get(door, {}))
            if slices or door in always:
                targets = united(each.targets for each in slices.values())
                exclusive = door not in always and all(rule.exclusive for rule in targets.values())
                divided = tuple(slices.values()) if len(slices) > 1 else ()
                self._slices[door], self._frontends[door] = slices, Frontend(*door, exclusive, targets, divided)
        self._always = always


def _changed_slices(
    door: Door, slices: dict[int, Frontend], changes: dict[RuleKey, MergedRule | None]
) -> dict[int, Frontend]:
    """All the rules of a host lie in one slice, and no slice is empty."""
    edited: dict[int, dict[RuleKey, MergedRule]] = {}
    for key, rule in changes.items():
        number = zlib.crc32((key.host or "").encode()) % _SLICES
        if number not in edited:
            edited[number] = dict(slices[number].targets) if number in slices else {}
        if rule:
            edited[number][key] = rule
        else:
            del edited[number][key]
    slices = slices | {number: Frontend(*door, targets=targets) for number, targets in edited.items()}
    return {number: each for number, each in slices.items() if each.targets}
