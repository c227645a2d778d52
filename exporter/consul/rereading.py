"""Reads a large prefix again, fetching only the keys near those that changed.

Consul cannot list what changed, but it gives any prefix an index, which is that of the last write under it. So the
keys are split by their next character, each part is asked for its index, and only parts that moved are split further.
"""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import groupby

from exporter.consul.client import CONNECTIONS, ConsulClient, KeyListing, KeyValue
from exporter.errors import ExporterError

FEW_KEYS = 256  # fetching these costs about as much as asking two or three parts for their index
MOST_REQUESTS = 150  # past that, one whole listing is quicker


@dataclass(frozen=True)
class _Branch:
    prefix: str
    names: Sequence[str]  # sorted
    is_single: bool = False  # just the key of that name, which longer names start with


def reread(
    client: ConsulClient, known: Mapping[str, KeyValue], since: int, names: Sequence[str], index: int
) -> KeyListing | None:
    """The keys as they were at `index`, when they had those `names`. They were `known` at the index `since`.

    None if they must be listed whole: too much has changed, one of them changed again meanwhile, or Consul went back.
    """
    try:
        return _reread(client, known, since, names, index) if names and index > since else None
    except ExporterError:
        # Newer versions of Consul refuse some prefixes that are no key's whole name. A real fault shows in the list.
        return None


def _reread(
    client: ConsulClient, known: Mapping[str, KeyValue], since: int, names: Sequence[str], index: int
) -> KeyListing | None:
    def visit(branch: _Branch) -> list[KeyValue] | list[_Branch] | None:
        if branch.is_single:
            found = client.get(branch.prefix)
            return [found] if found and found.modify_index <= index else None
        if all(name in known for name in branch.names):
            entries = [known[name] for name in branch.names]
            # An index below that of a known key means that Consul was restored.
            if max(each.modify_index for each in entries) <= client.index_of(branch.prefix) <= since:
                return entries
        if len(branch.names) > FEW_KEYS:
            return list(_split(branch.names))
        listing = client.list(branch.prefix, checked=False)
        is_same_moment = listing.index <= index and len(listing.entries) == len(branch.names)
        return listing.entries if is_same_moment else None

    entries: list[KeyValue] = []
    level, requests = list(_split(sorted(names))), 0
    with ThreadPoolExecutor(CONNECTIONS) as pool:
        while level:
            if (requests := requests + len(level)) > MOST_REQUESTS:
                return None
            results, level = list(pool.map(visit, level)), []
            for result in results:
                if result is None:
                    return None
                level += [each for each in result if isinstance(each, _Branch)]
                entries += [each for each in result if isinstance(each, KeyValue)]
    return KeyListing(sorted(entries, key=lambda each: each.key), index)


def _split(names: Sequence[str]) -> Iterator[_Branch]:
    first, last = min(names), max(names)
    shared = first[: next((at for at, (one, other) in enumerate(zip(first, last, strict=False)) if one != other), None)]
    for prefix, group in groupby(names, lambda name: name[: len(shared) + 1]):
        yield _Branch(prefix, list(group), is_single=prefix == shared)
