"""A canary is an Ingress that takes a share of another one's requests, and never a host or a path of its own."""

import re
from collections.abc import Mapping

from exporter.model import annotations
from exporter.model.annotations import describe, spelling
from exporter.model.findings import Broken, quoted
from exporter.model.objects import Ingress
from exporter.sources.backends import BackendMaker


def is_canary(notes: Mapping[str, str]) -> bool:
    """In doubt it is one, since it could otherwise win the whole host."""
    name = spelling(notes, "canary")
    return annotations.BOOLEANS.get(notes[name], True) if name in notes else spelling(notes, "canary-weight") in notes


def canary_percent(notes: Mapping[str, str]) -> int | None:
    """Rounded down. None for an Ingress that is no canary."""
    if not is_canary(notes):
        return None
    annotations.boolean(notes, spelling(notes, "canary"), True)
    weight, total = _number(notes, "canary-weight", 0), _number(notes, "canary-weight-total", 100)
    if not total or weight > total:
        raise Broken(f"its canary-weight is {weight} of {total}; give it a weight from 0 to a total above 0")
    return weight * 100 // total


def main_of(canary: Ingress, maker: BackendMaker) -> Ingress | None:
    """The Ingress whose requests it shares, from which it takes what it does not say itself."""
    found = None
    for path in canary.paths:
        others = maker.snapshot.ingresses_by_path.get((canary.namespace, path.host, path.path.rstrip("/")), ())
        if main := next((each for each in others if not is_canary(each.annotations)), None):
            found = found or main
        else:
            maker.findings.warn(
                canary.owner,
                f"it is a canary, and no other Ingress of its namespace here has {quoted(path.host + path.path)}, so "
                "that path may get nothing; give both the same host and path",
            )
    return found


def _number(notes: Mapping[str, str], ending: str, default: int) -> int:
    name = spelling(notes, ending)
    if name in notes and not re.fullmatch("[0-9]{1,9}", notes[name].strip()):
        raise Broken(f'{describe(notes, name)}, which is not a whole number; write one such as "10"')
    return int(notes.get(name, default))
