"""Settles who gets a key, host, port or address that several objects ask for.

1. A broken object keeps all that it has published.
2. An incumbent keeps what it has published and still asks for.
3. The rest goes to the first contender that asks. Another cluster's claim stops a newcomer too.
4. A loser counts as broken. If what it then keeps has gone to another, the contest is run again from step 1.

    Object   Has   Asks for   First round             Second round
    a        x     x          keeps x                 keeps x
    b        y     x          loses, and keeps y      keeps y, as it is now broken
    c        -     y          gets y (it is oldest)   loses
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from exporter.frozen import frozen
from exporter.model.claims import Claim

Part = Sequence[Claim]  # granted whole or not at all, and known by its first claim


class ForeignOwner(NamedTuple):
    owner: str
    cluster: str

    def __str__(self) -> str:
        return f"{self.owner} of cluster {self.cluster}"


Holder = str | ForeignOwner


@frozen
class Contender:
    owner: str
    needs: Part
    any_of: Sequence[Part] = ()  # each by itself, but at least one
    extras: Sequence[Part] = ()  # each by itself
    inherits: Collection[Hashable] = ()  # resources for which other clusters' claims do not stop it
    outlives: Collection[Holder] = ()  # other clusters' objects that are gone, and do not stop it either
    barred: Mapping[Claim, "Clash"] = field(default_factory=dict)  # what it may not have, even as the incumbent

    @cached_property
    def claims(self) -> list[Claim]:
        return [claim for part in (self.needs, *self.any_of, *self.extras) for claim in part]


@frozen
class Clash:
    resource: Hashable
    holder: Holder
    by_policy: bool = False  # the holder has not the same resource, but requests that it would take

    @property
    def local_holder(self) -> str:
        """Empty if the holder is in another cluster."""
        return self.holder if isinstance(self.holder, str) else ""


class Ledger:
    """Who has each resource, on what terms."""

    def __init__(self, holdings: Iterable[tuple[Holder, Claim]] = ()) -> None:
        self._holders: dict[Hashable, dict[Hashable, list[Holder]]] = {}
        for holder, claim in holdings:
            self.grant(holder, claim)

    def __contains__(self, resource: Hashable) -> bool:
        return resource in self._holders

    @property
    def is_empty(self) -> bool:
        return not self._holders

    def grant(self, holder: Holder, claim: Claim) -> None:
        self._holders.setdefault(claim.resource, {}).setdefault(claim.terms, []).append(holder)

    def holders(self, claim: Claim) -> Sequence[Holder]:
        """Those who have its resource on the same terms."""
        return self._holders.get(claim.resource, {}).get(claim.terms, ())

    def clash(self, asker: str, claim: Claim, ignoring: Collection[Holder] = ()) -> Clash | None:
        for terms, holders in self._holders.get(claim.resource, {}).items():
            for other in holders if terms != claim.terms else ():
                if other != asker and other not in ignoring:
                    return Clash(claim.resource, other)
        return None


@dataclass
class Settlement:
    ledger: Ledger
    losers: dict[str, Clash]
    denied: dict[str, dict[Claim, Clash]] = field(default_factory=dict)  # the parts that a winner did not get


@frozen
class Incumbents:
    claims: Mapping[str, Sequence[Claim]]  # what each owner has published
    if_broken: Callable[[str], Sequence[Claim]]  # the part of that which it would keep


def settle(
    bids: Sequence[Contender], incumbents: Incumbents, broken: Collection[str], elsewhere: Ledger | None = None
) -> Settlement:
    """Among newcomers, the earlier of `bids` wins. `elsewhere` has other clusters' claims."""
    known_losers: dict[str, Clash] = {}
    while True:
        outcome, misjudged = _round(bids, incumbents, broken, elsewhere or Ledger(), known_losers)
        if not misjudged:
            return outcome
        known_losers |= misjudged


def _round(
    contenders: Sequence[Contender],
    incumbents: Incumbents,
    broken: Collection[str],
    elsewhere: Ledger,
    known_losers: Mapping[str, Clash],
) -> tuple[Settlement, dict[str, Clash]]:
    """Also returns the losers that this round should have treated as broken from its start."""
    ledger = Ledger(
        (owner, claim) for owner in sorted({*broken, *known_losers}) for claim in incumbents.if_broken(owner)
    )
    contenders = [contender for contender in contenders if contender.owner not in known_losers]
    seated = _seat_incumbents(contenders, incumbents.claims, ledger)
    outcome, misjudged = Settlement(ledger, dict(known_losers)), {}
    for contender in contenders:
        owner, has = contender.owner, seated.get(contender.owner, ())
        new = [claim for claim in contender.claims if claim not in has]
        clashes = {claim: clash for claim in new if (clash := _clash(contender, claim, ledger, elsewhere))}
        granted: Sequence[Claim] = new
        denied, fatal = _judge(contender, {**contender.barred, **clashes})
        if fatal:
            outcome.losers[owner] = fatal
            granted = incumbents.if_broken(owner)
            gives_up = len(granted) < len(incumbents.claims.get(owner, ()))
            if gives_up or any(ledger.clash(owner, claim) for claim in granted):
                misjudged[owner] = fatal
        else:
            outcome.denied[owner] = denied
            if denied:
                parts = (part for part in (*contender.any_of, *contender.extras) if part[0] not in denied)
                granted = [*contender.needs, *(claim for part in parts for claim in part)]
        for claim in granted:
            ledger.grant(owner, claim)
    return outcome, misjudged


def _clash(contender: Contender, claim: Claim, ledger: Ledger, elsewhere: Ledger) -> Clash | None:
    here = ledger.clash(contender.owner, claim)
    if here or claim.resource in contender.inherits:
        return here
    return elsewhere.clash(contender.owner, claim, ignoring=contender.outlives)


def _judge(contender: Contender, clashes: Mapping[Claim, Clash]) -> tuple[dict[Claim, Clash], Clash | None]:
    """The parts that it does not get, and the clash that makes it a loser, if one does."""
    if not clashes:
        return {}, None
    parts = (*contender.any_of, *contender.extras)
    denied = {part[0]: clashes[claim] for part in parts for claim in reversed(part) if claim in clashes}
    fatal = [clashes[claim] for claim in contender.needs if claim in clashes]
    if contender.any_of and all(part[0] in denied for part in contender.any_of):
        fatal.append(denied[contender.any_of[0][0]])
    return denied, next(iter(fatal), None)


def _seat_incumbents(
    contenders: Sequence[Contender], published: Mapping[str, Sequence[Claim]], ledger: Ledger
) -> dict[str, set[Claim]]:
    """Unchanged claims first, then those on the same resource with new terms."""
    seated: dict[str, set[Claim]] = {}
    changed: list[tuple[str, Claim]] = []

    def seat(owner: str, claim: Claim) -> None:
        if not ledger.clash(owner, claim):
            ledger.grant(owner, claim)
            seated.setdefault(owner, set()).add(claim)

    for contender in contenders:
        had = dict(published.get(contender.owner, ()))
        for claim in dict.fromkeys(contender.claims) if had else ():
            if claim.resource not in had:
                continue
            if had[claim.resource] == claim.terms:
                seat(contender.owner, claim)
            else:
                changed.append((contender.owner, claim))
    for owner, claim in changed:
        seat(owner, claim)
    return seated
