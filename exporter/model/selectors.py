"""Kubernetes label selectors, in the syntax of `kubectl get -l`."""

import re
from collections.abc import Mapping
from functools import lru_cache

from exporter.frozen import frozen

MAX_LENGTH = 2048
_NAME = r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
_DOMAIN_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
LABEL_KEY = re.compile(rf"((?=[^/]{{1,253}}/){_DOMAIN_LABEL}(\.{_DOMAIN_LABEL})*/)?{_NAME}")
LABEL_VALUE = re.compile(rf"({_NAME})?")
_WORD = r"[^\s,=!<>()]"
_REQUIREMENT = re.compile(
    rf"\s*(?:!\s*(?P<absent>{_WORD}+)|(?P<key>{_WORD}+)"
    rf"(?:\s*(?P<operator>==|!=|=|<|>)\s*(?P<value>{_WORD}*)|\s+(?P<set>in|notin)\s*\((?P<values>[^()]*)\))?)"
    r"\s*(?P<end>,|\Z)"
)
_INTEGER = re.compile(r"[-+]?[0-9]{1,19}")


@frozen
class Requirement:
    key: str
    operator: str  # in, notin, exists, absent, < or >
    values: frozenset[str] = frozenset()

    def matches(self, labels: Mapping[str, str]) -> bool:
        value = labels.get(self.key)
        if value is None:
            return self.operator in ("notin", "absent")
        if self.operator in ("<", ">"):
            if not _INTEGER.fullmatch(value):
                return False
            (limit,) = map(int, self.values)
            return int(value) < limit if self.operator == "<" else int(value) > limit
        if self.operator in ("in", "notin"):
            return (value in self.values) == (self.operator == "in")
        return self.operator == "exists"


@frozen
class Selector:
    requirements: tuple[Requirement, ...]

    def matches(self, labels: Mapping[str, str]) -> bool:
        return all(requirement.matches(labels) for requirement in self.requirements)


@lru_cache(maxsize=1024)
def parse_selector(text: str) -> Selector:
    """Raises ValueError for what Kubernetes would refuse. The empty selector matches everything."""
    if len(text) > MAX_LENGTH:
        raise ValueError(f"the selector is over {MAX_LENGTH} characters long; label the nodes instead")
    requirements = []
    position, more = 0, bool(text.strip())
    while more:
        parsed = _REQUIREMENT.match(text, position)
        if not parsed:
            rest = text[position:].strip()
            raise ValueError(
                f"the selector breaks at {repr(rest[:60]) if rest else 'its end'}; "
                "write terms such as role=edge, zone in (a,b) or !spot, joined by commas"
            )
        requirements.append(_requirement(parsed))
        position, more = parsed.end(), bool(parsed["end"])
    return Selector(tuple(requirements))


def _requirement(parsed: re.Match[str]) -> Requirement:
    key = parsed["absent"] or parsed["key"]
    if not LABEL_KEY.fullmatch(key):
        raise ValueError(f"{key[:80]!r} is not a label name; write one such as role or example.net/role")
    if parsed["set"]:
        operator, values = parsed["set"], [value.strip() for value in parsed["values"].split(",")]
    elif parsed["operator"]:
        operator = {"=": "in", "==": "in", "!=": "notin"}.get(parsed["operator"], parsed["operator"])
        values = [parsed["value"]]
    else:
        operator, values = "absent" if parsed["absent"] else "exists", []
    for value in values:
        if not LABEL_VALUE.fullmatch(value):
            raise ValueError(f"{value[:80]!r} is not a label value; use up to 63 letters, digits, '-', '_' and '.'")
        if operator in ("<", ">") and not _INTEGER.fullmatch(value):
            raise ValueError(f"{value!r} is not an integer, which {operator} needs")
    return Requirement(key, operator, frozenset(values))
