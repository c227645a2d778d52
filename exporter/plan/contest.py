"""Settles who gets a key, host, port or address that several objects ask for.

The incumbent keeps what it still asks for, and everything if it is broken. Among newcomers the first bid wins.
A loser is broken: it keeps what it had, which can in turn defeat a newcomer.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from exporter.model.claims import Claim

Part = Sequence[Claim]  # granted whole or not at all, and known by its first claim


@dataclass(frozen=True)
class Bid:
    owner: str
    needs: Part
    any_of: Sequence[Part] = ()  # each by itself, but at least one
    extras: Sequence[Part] = ()  # each by itself

    @property
    def claims(self) -> list[Claim]:
        return [claim for part in (self.needs, *self.any_of, *self.extras) for claim in part]


@dataclass(frozen=True)
class Clash:
    resource: str
    holder: str


class Ledger:
    """Who holds each resource, on what terms."""

    def __init__(self, holdings: Iterable[tuple[str, Claim]] = ()) -> None:
        self._holders: dict[str, dict[Hashable, list[str]]] = {}
        for holder, claim in holdings:
            self.grant(holder, claim)

    def __contains__(self, resource: str) -> bool:
        return resource in self._holders

    def grant(self, holder: str, claim: Claim) -> None:
        self._holders.setdefault(claim.resource, {}).setdefault(claim.terms, []).append(holder)

    def clash(self, asker: str, claim: Claim) -> Clash | None:
        for terms, holders in self._holders.get(claim.resource, {}).items():
            if terms != claim.terms and (other := next((each for each in holders if each != asker), None)):
                return Clash(claim.resource, other)
        return None


@dataclass
class Settlement:
    ledger: Ledger
    losers: dict[str, Clash]
    denied: dict[str, dict[Claim, Clash]] = field(default_factory=dict)  # the parts that a winner did not get


@dataclass(frozen=True)
class Incumbents:
    claims: Mapping[str, Sequence[Claim]]  # what each owner has published
    if_broken: Callable[[str], Sequence[Claim]]  # the part of that which it would keep


def settle(
    bids: Sequence[Bid], incumbents: Incumbents, broken: Collection[str], elsewhere: Ledger | None = None
) -> Settlement:
    """`bids` come the oldest first. `elsewhere` holds other clusters' claims, which stop only newcomers."""
    known_losers: dict[str, Clash] = {}
    while True:
        outcome, upset = _round(bids, incumbents, broken, elsewhere or Ledger(), known_losers)
        if not upset:
            return outcome
        known_losers |= upset


def _round(
    bids: Sequence[Bid],
    incumbents: Incumbents,
    broken: Collection[str],
    elsewhere: Ledger,
    known_losers: Mapping[str, Clash],
) -> tuple[Settlement, dict[str, Clash]]:
    """Also returns the losers that this round has treated wrongly, so that it must be run again."""
    ledger = Ledger((each, claim) for each in sorted({*broken, *known_losers}) for claim in incumbents.if_broken(each))
    bids = [bid for bid in bids if bid.owner not in known_losers]
    kept = _seat_incumbents(bids, incumbents.claims, ledger)
    outcome, upset = Settlement(ledger, dict(known_losers)), {}
    for bid in bids:
        clashes = {
            claim: clash
            for claim in bid.claims
            if (bid.owner, claim) not in kept
            and (clash := ledger.clash(bid.owner, claim) or elsewhere.clash(bid.owner, claim))
        }
        parts = (*bid.any_of, *bid.extras)
        denied = {part[0]: clashes[claim] for part in parts for claim in reversed(part) if claim in clashes}
        fatal = [clashes[claim] for claim in bid.needs if claim in clashes]
        if bid.any_of and all(part[0] in denied for part in bid.any_of):
            fatal.append(denied[bid.any_of[0][0]])
        if fatal:
            outcome.losers[bid.owner] = fatal[0]
            granted = incumbents.if_broken(bid.owner)
            gives_up = len(granted) < len(incumbents.claims.get(bid.owner, ()))
            if gives_up or any(ledger.clash(bid.owner, claim) for claim in granted):
                upset[bid.owner] = fatal[0]
        else:
            granted = [*bid.needs, *(claim for part in parts if part[0] not in denied for claim in part)]
            outcome.denied[bid.owner] = denied
        for claim in granted:
            ledger.grant(bid.owner, claim)
    return outcome, upset


def _seat_incumbents(
    bids: Sequence[Bid], incumbents: Mapping[str, Sequence[Claim]], ledger: Ledger
) -> set[tuple[str, Claim]]:
    """Unchanged claims first, then those on the same resource with new terms."""
    kept = set()
    for unchanged_only in (True, False):
        for bid in bids:
            had = dict(incumbents.get(bid.owner, ()))
            for claim in bid.claims if had else ():
                is_due = claim.resource in had and (had[claim.resource] == claim.terms) == unchanged_only
                if is_due and not ledger.clash(bid.owner, claim):
                    ledger.grant(bid.owner, claim)
                    kept.add((bid.owner, claim))
    return kept
