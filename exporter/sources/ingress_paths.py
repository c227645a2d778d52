"""An Ingress's paths. Of ingress-nginx's regular expressions, only those that spell a prefix are served."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from exporter.model import annotations
from exporter.model.fields import ACME_PATH, MAX_PATH_LENGTH
from exporter.model.findings import quoted
from exporter.model.objects import IngressPath
from exporter.model.routes import Match
from exporter.sources.draft import checked_path

REWRITE_TARGET = f"{annotations.NGINX}rewrite-target"
USE_REGEX = f"{annotations.NGINX}use-regex"

_LITERAL = re.compile(
    r"\^?((?:[-A-Za-z0-9._~!&',;=:@%/]|\\[-./])*?)(?=\.[*+?]|/[*?]|[^-A-Za-z0-9._~!&',;=:@%/\\]|\\[^-./]|\\?\Z)"
)
# What can follow a prefix, and the target that gives the backend the rest of the path.
_RESTS = {
    "(/|$)(.*)": "/$2",
    "($|/)(.*)": "/$2",
    "(?:/|$)(.*)": "/$1",
    "/?(.*)": "/$1",
    "/*(.*)": "/$1",
    "(.*)": "/$1",
    "()(.*)": "/$2",
    "(/.*)": "$1",
    "(/.*)?": "$1",
    "(/.*|$)": "$1",
} | dict.fromkeys(("", ".*", "/*", "/?", "/?.*", "(/|$)", "(/|$).*"), "")


@dataclass(frozen=True)
class ParsedPath:
    path: str
    match: Match = "prefix"
    strip_prefix: bool = False
    warning: str = ""
    refusal: str = ""  # then `path` is the plain start of what was asked for


def is_challenge(path: str) -> bool:
    return path.startswith(ACME_PATH)


def uses_regex(notes: Mapping[str, str]) -> bool:
    return bool(notes.get(REWRITE_TARGET, "").strip()) or annotations.BOOLEANS.get(notes.get(USE_REGEX, ""), False)


def plain_path(path: IngressPath) -> ParsedPath:
    text = checked_path(path.path, "a rule's path")
    if path.type == "Exact":
        return ParsedPath(text, "exact")
    warning = ""
    if path.type == "ImplementationSpecific":
        text = text.removesuffix("/*")
        if re.search(r"\.[*+]|\][*+]", text):
            warning = f"the path {quoted(path.path)} is matched as plain text, not as a regular expression; simplify it"
    return ParsedPath(text.rstrip("/") or "/", warning=warning)


def regex_path(path: IngressPath, target: str) -> ParsedPath:
    """`target` is the rewrite target, if there is one."""
    start, rest = _split(path.path)
    if is_challenge(start) and not rest:
        return plain_path(path)
    exact = rest == "$" or (path.type == "Exact" and not rest)
    rest = rest.removesuffix("$")
    if rest not in _RESTS or (exact and rest) or (not start.startswith("/") and start):
        return refused_path(path, "is a regular expression", "write a plain prefix, or /prefix(/|$)(.*)")
    start = checked_path(start or "/", "a rule's path")
    prefix = start.rstrip("/")
    kept = ParsedPath(start, "exact") if exact else ParsedPath(prefix or "/")
    stripped = ParsedPath(kept.path, kept.match, strip_prefix=bool(prefix))
    remainder = _RESTS[rest]
    if rest == "(.*)" and prefix == start and target in ("$1", prefix + "$1"):
        remainder = "$1"
    if target in ("", path.path) or (remainder and target == prefix + remainder):
        return kept
    if target == remainder or (exact and target == "/"):
        return stripped
    # A group that the path does not have stands for nothing.
    if target == "/" or ("(" not in rest and re.fullmatch(r"/\$[1-9]", target)):
        warning = (
            f"ingress-nginx turns every path under {quoted(kept.path)} into /, and here only the prefix is stripped"
        )
        return ParsedPath(kept.path, kept.match, bool(prefix), f"{warning}; write /prefix(/|$)(.*) with the target /$2")
    return ParsedPath(
        kept.path,
        kept.match,
        refusal=f"the path {quoted(path.path)} is rewritten to {quoted(target)}, and only stripping its prefix is "
        "supported, so it is not served; write /prefix(/|$)(.*) with the target /$2, or rewrite in a gateway",
    )


def refused_path(path: IngressPath, problem: str, advice: str) -> ParsedPath:
    start, rest = _split(path.path)
    whole = start if rest.startswith(("/", "(/", "$")) else start.rpartition("/")[0]
    usable = whole.startswith("/") and len(whole) <= MAX_PATH_LENGTH
    refusal = f"the path {quoted(path.path)} {problem}, so it is not served; {advice}"
    return ParsedPath((whole.rstrip("/") if usable else "") or "/", refusal=refusal)


def _split(pattern: str) -> tuple[str, str]:
    """Its plain start, where a dot is a dot, and the rest."""
    found = _LITERAL.match(pattern)
    assert found
    return found[1].replace("\\", ""), pattern[found.end() :]
