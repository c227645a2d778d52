"""Merges the clusters' routes into frontends. Of two routes that clash, the lowest undrained clusterId wins.

Routes affect each other only through their claims and through the sites that they share. So a change settles clashes
again only if it touches one, and merges again only the sites of the routes whose winnings it changed.
"""

from collections.abc import Collection, Hashable, Iterable
from typing import NamedTuple

from exporter.haproxy.backends import proxies_of, ranges_of
from exporter.haproxy.gateways import Gateways
from exporter.haproxy.memo import Memo, once_for_each, united
from exporter.haproxy.reader import ClusterRoute, Documents
from exporter.haproxy.sites import NO_SITE, Door, Entrant, Reach, Site, SiteKey, Win, fenced_doors, merge_site, wins_on
from exporter.haproxy.table import BackendIndex, Frontend, Merged, MergedRule, changed_slices, secure_view
from exporter.model.claims import Claim, Slot, http_listener_claim, listener_claims, rule_claims
from exporter.model.features import AllowClients
from exporter.model.match import RuleKey, wildcard_of
from exporter.model.route import BalancerConfig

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
        leaving: list[tuple[Entrant | None, Iterable[Claim]]] = [
            (leaver, _every_claim(leaver.source)) for leaver in gone
        ]
        coming: list[tuple[Entrant | None, Iterable[Claim]]] = [(comer, _every_claim(comer.source)) for comer in new]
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
        for resource in [claim for claim in touched if not self._claimants[claim]]:
            del self._claimants[resource]
        if not contested and self._contested.isdisjoint(touched):
            return set()
        self._contested = (self._contested - touched) | contested
        before = self.losses
        self._settle()
        return {loser for loser, _ in before.items() ^ self.losses.items()} - set(gone)

    def is_open_to_hosts(self, door: Door) -> bool:
        """Whether no route wants that port for itself, or for another protocol."""
        return self._claimants.get(Slot("port", *door.socket), {}).keys() <= {(door.protocol, None)}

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
        for entrant in sorted(
            {contender for side in sides for contender in side if contender}, key=lambda contender: contender.rank
        ):
            source = entrant.source
            lost: set[tuple[int, int | None]] = set()
            for place, needs in enumerate(_needs_in_contests(source)):
                if take(needs.claims, source):
                    lost |= {(place, number) for number, claims in enumerate(needs.by_rule) if not take(claims, source)}
                else:
                    lost.add((place, None))
            if lost:
                self.losses[entrant] = frozenset(lost)


def _needs(source: ClusterRoute) -> list[_Needs]:
    """Clusters with different lists of clients share a rule, since each backend has its own. A UDP port has one."""
    cluster, config, needs = source.cluster, source.config, []
    # The lists' digest is as good as the lists, and quick to hash.
    digests = tuple(AllowClients.model_construct(ranges=(ranges.name,)) for ranges in ranges_of(source.route))
    for listener in source.route.listeners:
        route = source.route
        if digests:
            route = route.model_copy(update={"filters": digests if listener.protocol == "udp" else ()})
        by_rule = [rule_claims(route, listener, rule, cluster, config) for rule in listener.rules]
        needs.append(_Needs(listener_claims(route, listener, cluster, config), by_rule))
    return needs


_needs_in_contests = once_for_each(_needs)  # Each contest is settled again whenever another one changes.


def _every_claim(source: ClusterRoute) -> set[Claim]:
    return {claim for needs in _needs(source) for claims in (needs.claims, *needs.by_rule) for claim in claims}


_DISPUTED_PROXIES = (
    "the clusters' trustedProxies differ, so a client's address is taken only from the proxies that all of them trust; "
    "give every stack the same list"
)
_DISPUTED_SENDERS = (
    "the clusters' lists of acceptProxyProtocol differ, so a PROXY header is taken only from the networks in all of "
    "them; give every stack the same list"
)
_DISPUTED_HEADERS = (
    "the clusters' hsts, requestHeaders or responseHeaders differ, so those of all apply, and the lowest clusterId "
    "decides a header that several set; give every stack the same"
)
Changes = dict[Door, dict[RuleKey, MergedRule | None]]  # the rules that change, with None for one that goes


class Merger:
    """Keeps its work between calls. `may_share` is whether Ingresses may share backends."""

    def __init__(self, may_share: bool = True) -> None:
        self.may_share = may_share
        self._always: set[Door] = set()
        self._by_default: set[tuple[Door | None, str]] = set()  # the default certificate's names, at each door
        self._sources: set[ClusterRoute] = set()
        self._held: set[str] = set()
        self._refused: set[str] = set()
        self._entrants: dict[str, Entrant] = {}
        self._clashes = Clashes()
        self._wins: dict[Entrant, list[Win]] = {}
        self._wins_by_site: dict[SiteKey, dict[Entrant, list[Win]]] = {}
        self._sites: dict[SiteKey, Site] = {}
        self._site_warnings: dict[SiteKey, list[str]] = {}
        self._hostless: dict[Door, Reach] = {}
        self._fences: dict[Door, set[str]] = {}
        self._slices: dict[Door, dict[int, Frontend]] = {}
        self._frontends: dict[Door, Frontend] = {}
        self._gateways = Gateways()
        self._backends = BackendIndex()
        self._memo = Memo()

    def merge(
        self,
        documents: Documents,
        held: Collection[str] = (),
        refused: Collection[str] = (),
        default_hosts: Collection[str] = (),
    ) -> Merged:
        """Routes whose keys are in `held` are no longer published, so they lose to every route that is."""
        gone, new = self._enter(documents.sources, set(held), set(refused))
        reseated = self._clashes.update(gone, new, documents.configs.values())
        by_default = self._served_by_default(documents.configs.values(), default_hosts)
        if by_default != self._by_default:
            self._by_default, reseated = by_default, set(self._entrants.values())
        dirty = {site for entrant in (*gone, *reseated) for site in self._withdraw(entrant)}
        dirty |= {site for entrant in {*new, *reseated} for site in self._award(entrant)}
        configs = documents.configs.values()
        always = {Door((address, config.http_port), "http") for config in configs for address in config.addresses}
        self._update_frontends(self._merge_sites(dirty), always)

        by_door = self._gateways.frontends() | self._frontends
        fixed = [config.address for config in configs][:1]
        others = sorted(({door.socket[0] for door in by_door} | self._gateways.addresses) - set(fixed))
        notes = sorted({warning for warnings in self._site_warnings.values() for warning in warnings})
        frontends = [by_door[door] for door in sorted(by_door)]
        backends = self._backends.update(frontends)
        self._memo.next_round()
        senders = frozenset(config.accept_proxy_protocol for config in configs)
        proxies = self._memo.call(proxies_of, frozenset(config.trusted_proxies for config in configs), senders)
        other_scheme = self._other_scheme(configs) if proxies else {}
        warnings = [*self._clashes.warnings, *notes, *self._gateways.warnings]
        if proxies.naming_client != proxies.naming_scheme:
            warnings.append(_DISPUTED_PROXIES)
        if len(senders) > 1:
            warnings.append(_DISPUTED_SENDERS)
        if len({(config.headers, config.hsts) for config in configs}) > 1:
            warnings.append(_DISPUTED_HEADERS)
        headers = tuple(dict.fromkeys(change for config in reversed(configs) for change in config.headers))
        hsts = next((config.hsts for config in configs if config.hsts), None)
        limit = self._backends.node_limit
        return Merged(frontends, fixed + others, warnings, backends, limit, proxies, other_scheme, headers, hsts)

    def _served_by_default(
        self, configs: Iterable[BalancerConfig], hosts: Collection[str]
    ) -> set[tuple[Door | None, str]]:
        doors = (Door((address, config.https_port), "https") for config in configs for address in config.addresses)
        return {(door, host) for door in doors for host in hosts if self._clashes.is_open_to_hosts(door)}

    def _with_default_certificate(self, win: Win) -> Win:
        host = win.key.host if self._by_default else None
        is_covered = host and any((win.secure_door, name) in self._by_default for name in (host, wildcard_of(host)))
        return win._replace(always_secure=True) if is_covered else win

    def _other_scheme(self, configs: Collection[BalancerConfig]) -> dict[str, Frontend]:
        secure_doors = {
            Door((address, config.http_port), "http"): Door((address, config.https_port), "https")
            for config in configs
            for address in config.addresses
        }
        others: dict[str, Frontend] = {}
        for door, plain in self._frontends.items():
            if door.protocol != "http":
                continue
            secure, secure_slices = None, {}
            if door in secure_doors and (secure := self._frontends.get(secure_doors[door])):
                others[secure.name], secure_slices = plain, self._slices[secure_doors[door]]
            elif door not in secure_doors and not any(rule.redirect_port for rule in plain.targets.values()):
                continue
            numbers = sorted({*self._slices[door], *secure_slices})
            pairs = [(self._slices[door].get(number), secure_slices.get(number)) for number in numbers]
            others[plain.name] = secure_view(plain, secure, pairs, self._memo)
        return others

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
        self._gateways.withdraw(entrant)
        sites = {win.site for win in self._wins.pop(entrant, ())}
        for site in sites:
            del self._wins_by_site[site][entrant]
        return sites

    def _award(self, entrant: Entrant) -> set[SiteKey]:
        lost = self._clashes.losses.get(entrant, frozenset())
        wins = self._wins[entrant] = []
        for place, listener in enumerate(entrant.source.route.listeners):
            if (place, None) in lost:
                continue
            if listener.gateway:
                self._gateways.enter(entrant, listener, listener.gateway)
            else:
                won = [rule for number, rule in enumerate(listener.rules) if (place, number) not in lost]
                wins += map(self._with_default_certificate, wins_on(entrant, listener, won))
        for win in wins:
            self._wins_by_site.setdefault(win.site, {}).setdefault(entrant, []).append(win)
        return {win.site for win in wins}

    def _merge_sites(self, dirty: set[SiteKey]) -> Changes:
        changes: Changes = {}
        hosts = {site for site in dirty if isinstance(site, str) and not site.startswith("*")}
        # A host gets HTTPS from its wildcard, so wildcards come first.
        moved = {site for site in dirty - hosts if self._merge_site(site, changes)}
        if moved:
            hosts |= {site for site in self._sites if isinstance(site, str) and wildcard_of(site) in moved} - dirty
        for host in hosts:
            self._merge_site(host, changes)
        old_hostless = self._hostless
        if doors := [site for site in moved if isinstance(site, Door)]:
            reaches = old_hostless | {door: self._sites.get(door, NO_SITE).reach for door in doors}
            self._hostless = {door: reach for door, reach in reaches.items() if reach.tenants}
        affected = {*dirty, *hosts, *(self._sites if self._hostless != old_hostless else ())}
        for site in affected:
            if isinstance(site, str):
                self._fence(site, changes)
        return changes

    def _wildcard_over(self, key: SiteKey) -> Reach:
        is_host = isinstance(key, str) and not key.startswith("*")
        return (self._sites.get(wildcard_of(str(key)), NO_SITE) if is_host else NO_SITE).reach

    def _fence(self, host: str, changes: Changes) -> None:
        wildcard = self._wildcard_over(host)
        if not (wildcard.tenants or self._hostless or self._fences):
            return
        doors = fenced_doors(self._sites.get(host, NO_SITE), [wildcard, *self._hostless.values()])
        for door in doors.symmetric_difference(door for door, hosts in self._fences.items() if host in hosts):
            self._fences.setdefault(door, set()).symmetric_difference_update([host])
            if not self._fences[door]:
                del self._fences[door]
            changes.setdefault(door, {})

    def _merge_site(self, key: SiteKey, changes: Changes) -> bool:
        """Whether its reach has changed."""
        old = self._sites.pop(key, NO_SITE)
        new = merge_site((win for wins in self._wins_by_site[key].values() for win in wins), self._wildcard_over(key))
        for (door, rule_key), rule in (dict.fromkeys(old.rules) | new.rules).items():
            changes.setdefault(door, {})[rule_key] = rule
        self._site_warnings.pop(key, None)
        if new.warnings:
            self._site_warnings[key] = new.warnings
        if self._wins_by_site[key]:
            self._sites[key] = new
        else:
            del self._wins_by_site[key]
        return new.reach != old.reach

    def _update_frontends(self, changes: Changes, always: set[Door]) -> None:
        """The doors in `always` are open even without rules."""
        for door in changes.keys() | (always ^ self._always):
            self._frontends.pop(door, None)
            slices = changed_slices(*door, self._slices.pop(door, {}), changes.get(door, {}))
            if slices or door in always:
                targets = united(slice_.targets for slice_ in slices.values())
                exclusive = door not in always and all(rule.exclusive for rule in targets.values())
                divided = tuple(slices.values()) if len(slices) > 1 else ()
                fenced = frozenset(self._fences.get(door, ()))
                self._slices[door], self._frontends[door] = slices, Frontend(*door, exclusive, targets, divided, fenced)
        self._always = always
