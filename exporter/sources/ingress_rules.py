"""An Ingress's rules, whichever listener takes them."""

from dataclasses import replace

from exporter.model import annotations
from exporter.model.fields import normal_path
from exporter.model.findings import Broken, quoted
from exporter.model.objects import Ingress, IngressBackend, IngressPath
from exporter.model.routes import Match, Rule
from exporter.sources.backends import BackendMaker
from exporter.sources.draft import checked_host
from exporter.sources.ingress_paths import (
    REWRITE_TARGET,
    ParsedPath,
    is_challenge,
    plain_path,
    refused_path,
    regex_path,
    uses_regex,
)
from exporter.sources.restrictions import Access, blocked_rule


def backend_name(backend: IngressBackend) -> str:
    return f"{backend.service}.{backend.port}" if backend.service else "none"


def ingress_rules(ingress: Ingress, access: Access, maker: BackendMaker) -> list[Rule]:
    found: dict[tuple[str | None, str, Match], tuple[str, Rule]] = {}
    refused = []
    for path in ingress.paths:
        host = checked_host(path.host, "a rule's host") if path.host else None
        read = _reading(ingress, path, access)
        name = backend_name(path.backend)
        rule = Rule(backend=name, host=host, path=read.path, match=read.match, strip_prefix=read.strip_prefix)
        if read.warning:
            maker.findings.warn(ingress.owner, read.warning)
        if read.refusal:
            maker.findings.error(ingress.owner, read.refusal)
            refused.append(blocked_rule(rule))
            continue
        spelt = normal_path(path.path)
        written, earlier = found.setdefault(_place(rule), (spelt, rule))
        # The prefixes /a and /a/ match alike, and the API gives the longer one precedence.
        if len(spelt) > len(written):
            found[_place(rule)] = (spelt, rule)
        elif spelt == written and earlier != rule:
            maker.findings.warn(
                ingress.owner,
                f"the path {quoted(path.host + path.path)} is listed twice, and the first is used; remove one",
            )
    # A refused path must not go to a broader rule's backend. Only a restriction is worth closing the whole host for.
    for rule in refused:
        if rule.path != "/" or not access.is_open or not found:
            found.setdefault(_place(rule), ("", rule))
    rules = [rule for _, rule in found.values()]
    if ingress.default_backend:
        hosts = [*dict.fromkeys(checked_host(host, "a rule's host") for host in ingress.hosts), None]
        rules += [Rule(backend=backend_name(ingress.default_backend), host=host, match="default") for host in hosts]
    return rules


def _place(rule: Rule) -> tuple[str | None, str, Match]:
    return rule.host, normal_path(rule.path), rule.match


def _reading(ingress: Ingress, path: IngressPath, access: Access) -> ParsedPath:
    notes = ingress.annotations
    strips = annotations.boolean(notes, annotations.STRIP_PREFIX, False)
    try:
        read = regex_path(path, notes.get(REWRITE_TARGET, "").strip()) if uses_regex(notes) else plain_path(path)
    except Broken:
        if access.is_open:
            raise
        return refused_path(path, "is not a URL path", "start it with / and percent-encode spaces and the like")
    return replace(read, strip_prefix=True) if strips and read.path != "/" and not is_challenge(read.path) else read
