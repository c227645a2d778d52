"""An Ingress's paths and host annotations as rules, and which of them are served over HTTP and which over TLS."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from exporter.frozen import frozen
from exporter.model import annotations
from exporter.model.annotations import BOOLEANS, spelling
from exporter.model.features import AnyFilter, Closed, Feature, Redirect, RedirectToHttps, StripPrefix
from exporter.model.findings import Broken, Findings, quoted
from exporter.model.match import covers, is_challenge, key_of, normal_path, takes_every_path, wildcard_of
from exporter.model.objects import Ingress, IngressBackend, IngressPath, Snapshot
from exporter.model.route import Conditions, Listener, Match, Route, Rule
from exporter.model.settings import Balancer, Settings
from exporter.model.values import HOST_PATTERN, MAX_PATH_LENGTH, checked_pattern
from exporter.sources.backends import BackendMaker
from exporter.sources.base import checked_host, checked_path, for_ingress
from exporter.sources.ingress_annotations import NO_SERVERS, Asked, has_groups, target_filter, url_template
from exporter.sources.restrictions import Access, blocked_name, blocked_rule, ingress_access, with_blocked

MAX_PATTERNS = 200  # of one Ingress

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


@frozen
class ParsedPath:
    path: str
    match: Match = "prefix"
    strip_prefix: bool = False
    warning: str = ""
    refusal: str = ""  # then `path` is the plain start of what was asked for
    partial: bool = False  # as in a Rule
    stem: str = ""  # the start of every path that it stands for, if that ends within a segment
    pattern: str = ""  # a regular expression that spells no prefix. Then `path` is the segments that it starts with.
    change: AnyFilter | None = None  # what its rewrite target does, if that is more than to strip a prefix


def is_canary(notes: Mapping[str, str]) -> bool:
    """In doubt it is one, since it could otherwise win the whole host."""
    name = spelling(notes, "canary")
    return annotations.BOOLEANS.get(notes[name], True) if name in notes else spelling(notes, "canary-weight") in notes


def _rewriting(notes: Mapping[str, str], ending: str) -> str:
    """Without a prefix these names mean other things to other controllers."""
    return notes.get(annotations.OURS + ending, notes.get(annotations.NGINX + ending, "")).strip()


def _uses_regex(notes: Mapping[str, str]) -> bool:
    return bool(_rewriting(notes, "rewrite-target")) or annotations.BOOLEANS.get(_rewriting(notes, "use-regex"), False)


def _looks_like_regex(path: IngressPath) -> bool:
    return path.type == "ImplementationSpecific" and bool(re.search(r"[.\]][*+]", path.path))


def _plain_path(path: IngressPath) -> ParsedPath:
    text = checked_path(path.path, "a rule's path")
    if path.type == "Exact":
        return ParsedPath(text, "exact")
    warning, partial = "", False
    if path.type == "ImplementationSpecific":
        if _looks_like_regex(path):
            warning = f"the path {quoted(path.path)} is matched as plain text, not as a regular expression; simplify it"
        else:
            text = text.removesuffix("*")
        partial = _ends_mid_segment(text)
    return ParsedPath(text.rstrip("/") or "/", warning=warning, partial=partial)


def _ends_mid_segment(start: str) -> bool:
    """A solver's path is exempt from restrictions, so it must take nothing more."""
    return not (start.endswith("/") or is_challenge(f"{start}/"))


def _regex_path(path: IngressPath, target: str) -> ParsedPath:
    """`target` is the rewrite target, if there is one."""
    start, rest = _split(path.path)
    if is_challenge(start) and not rest:
        return _plain_path(path)
    exact = rest == "$" or (path.type == "Exact" and not rest)
    rest = rest.removesuffix("$")
    if rest not in _RESTS or (exact and rest) or (not start.startswith("/") and start):
        return _refused_path(path, "is a regular expression", "write a plain prefix, or /prefix(/|$)(.*)")
    start = checked_path(start or "/", "a rule's path")
    prefix = start.rstrip("/")
    partial = rest in ("", ".*", "(.*)", "()(.*)") and _ends_mid_segment(start)
    kept = ParsedPath(start, "exact") if exact else ParsedPath(prefix or "/", partial=partial)
    stripped = _stripped(kept) if prefix else kept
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
        return replace(stripped, warning=f"{warning}; write /prefix(/|$)(.*) with the target /$2")
    return ParsedPath(
        kept.path,
        kept.match,
        partial=kept.partial,
        refusal=f"the path {quoted(path.path)} is rewritten to {quoted(target)}, and only stripping its prefix is "
        "supported, so it is not served; write /prefix(/|$)(.*) with the target /$2, or rewrite in a gateway",
    )


def _general_path(path: IngressPath, notes: Mapping[str, str], refused: ParsedPath) -> ParsedPath:
    """For one that is more than a prefix to keep or to strip."""
    target = "" if (text := _rewriting(notes, "rewrite-target")) == path.path else text
    prefix = notes.get(spelling(notes, "x-forwarded-prefix"), "").strip()
    needs_groups = "(" in path.path and has_groups(target + prefix)
    read = _regex_path(path, "")
    try:
        if read.refusal or needs_groups:
            # What follows a "|" outside any group need not start as the rest does.
            ungrouped, count = re.subn(r"\\.|\[[^\]]*\]", "", path.path)[0], 1
            while count:
                ungrouped, count = re.subn(r"\([^()]*\)", "", ungrouped)
            start = "/" if "|" in ungrouped else _refused_path(path, "", "").path
            if is_challenge(f"{start}/"):
                raise ValueError("it lies among the paths of ACME challenges")
            read = ParsedPath(start, pattern=checked_pattern(path.path))
    except ValueError as error:
        advice = "write a regular expression in RE2's syntax"
        return replace(refused, refusal=f"the path {quoted(path.path)} is not served, since {error}; {advice}")
    try:
        return replace(
            read, change=target_filter(target, path.path if needs_groups else None, prefix) if target else None
        )
    except ValueError as error:
        return replace(refused, refusal=f"the path {quoted(path.path)} is not served with that rewrite-target; {error}")


def _refused_path(path: IngressPath, problem: str, advice: str) -> ParsedPath:
    start, rest = _split(path.path)
    whole = start if rest.startswith(("/", "(/", "$")) else start.rpartition("/")[0]
    usable = whole.startswith("/") and len(whole) <= MAX_PATH_LENGTH
    refusal = f"the path {quoted(path.path)} {problem}, so it is not served; {advice}"
    stem = start[:-1] if rest.startswith(("*", "?", "{")) else start  # those can leave out the last character
    # A group's alternatives follow the stem, but one outside any group need not.
    has_stem = len(whole) < len(stem) <= MAX_PATH_LENGTH and "|" not in re.sub(r"\([^()]*\)", "", rest)
    stem = stem if has_stem and stem.startswith("/") and _ends_mid_segment(stem) else ""
    return ParsedPath((whole.rstrip("/") if usable else "") or "/", refusal=refusal, stem=stem)


def _stripped(read: ParsedPath) -> ParsedPath:
    """Only whole segments are stripped."""
    return replace(read, strip_prefix=True, partial=False, stem=read.path if read.partial else read.stem)


def _split(pattern: str) -> tuple[str, str]:
    """Its plain start, where a dot is a dot, and the rest."""
    literal = _LITERAL.match(pattern)
    assert literal
    return literal[1].replace("\\", ""), pattern[literal.end() :]


_Place = tuple[str | None, str, Match, str]


def backend_name(backend: IngressBackend) -> str:
    return f"{backend.service}.{backend.port}" if backend.service else "none"


def ingress_rules(ingress: Ingress, access: Access, maker: BackendMaker) -> list[Rule]:
    by_place: dict[_Place, tuple[str, Rule]] = {}
    refused, partial = [], set[_Place]()
    matches_patterns = {Feature.REQUEST_MATCHES, Feature.REWRITE} <= maker.support.features
    readings = [_reading(ingress, path, access, matches_patterns) for path in ingress.paths]
    if (patterns := sum(bool(read.pattern) for read in readings)) > MAX_PATTERNS:
        raise Broken(f"it has over {MAX_PATTERNS} regular expressions; write prefixes, or split it")
    for path, read in zip(ingress.paths, readings, strict=True):
        host = checked_host(path.host, "a rule's host") if path.host else None
        name = backend_name(path.backend)
        rule = Rule(
            backend=name,
            host=host,
            path=read.path,
            match=read.match,
            partial=read.partial,
            filters=(StripPrefix(),) if read.strip_prefix else (read.change,) if read.change else (),
        )
        if patterns:
            when = Conditions(path_regex=f"(?i)(?:{read.pattern}).*") if read.pattern else None
            rule = rule.model_copy(update={"when": when, "written": len(path.path)})
        if read.warning:
            maker.findings.warn(ingress.owner, read.warning)
        if read.refusal:
            maker.findings.error(ingress.owner, read.refusal)
            refused.append(blocked_rule(rule))
            continue
        partial |= {_place(rule)} if rule.partial else set()
        spelt = normal_path(path.path)
        written, earlier = by_place.setdefault(_place(rule), (spelt, rule))
        # The prefixes /a and /a/ match alike, and the API gives the longer one precedence.
        if len(spelt) > len(written):
            by_place[_place(rule)] = (spelt, rule)
        elif spelt == written and earlier != rule:
            maker.findings.warn(
                ingress.owner,
                f"the path {quoted(path.host + path.path)} is listed twice, and the first is used; remove one",
            )
    # A refused path must not go to a broader rule's backend. Only a restriction is worth closing the whole host for.
    for rule in refused:
        if rule.path != "/" or not access.is_open or not by_place:
            by_place.setdefault(_place(rule), ("", rule))
    rules = [_widened(rule, partial) for _, rule in by_place.values()]
    if ingress.default_backend:
        hosts = [*dict.fromkeys(checked_host(host, "a rule's host") for host in ingress.hosts), None]
        rules += [Rule(backend=backend_name(ingress.default_backend), host=host, match="default") for host in hosts]
    return rules


def with_partial_paths(ingress: Ingress, access: Access, route: Route) -> Route:
    """An older route, whose restriction covers as much of each path as the Ingress now asks."""
    if access.is_open:
        return route
    partial = set()
    for path in ingress.paths:
        with suppress(Broken):
            if (read := _reading(ingress, path, access)).partial:
                partial.add((path.host.lower().removesuffix(".") or None, normal_path(read.path), read.match, ""))

    listeners = (
        listener.model_copy(update={"rules": tuple(_widened(rule, partial) for rule in listener.rules)})
        for listener in route.listeners
    )
    return route.model_copy(update={"listeners": tuple(listeners)})


def in_any_case(ingress: Ingress, rule: Rule) -> Rule:
    """For a restricted rule. ingress-nginx ignores case even where a regular expression only spells a prefix."""
    is_spelt = not (rule.when or is_challenge(rule.path)) and rule.path.lower() != rule.path.upper()
    if is_spelt and _uses_regex(ingress.annotations):
        return rule.model_copy(update={"any_case": True})
    return rule


def with_any_case(ingress: Ingress, route: Route, is_restricted: Callable[[Rule], bool]) -> Route:
    """The same for an older route."""

    def marked(listener: Listener) -> Listener:
        rules = (in_any_case(ingress, rule) if is_restricted(rule) else rule for rule in listener.rules)
        return listener.model_copy(update={"rules": tuple(rules)})

    return route.model_copy(update={"listeners": tuple(map(marked, route.listeners))})


def _widened(rule: Rule, partial: Collection[_Place]) -> Rule:
    return rule.model_copy(update={"partial": True}) if _place(rule) in partial else rule


def _place(rule: Rule) -> _Place:
    return rule.host, normal_path(rule.path), rule.match, rule.path_regex


def _reading(ingress: Ingress, path: IngressPath, access: Access, matches_patterns: bool = False) -> ParsedPath:
    notes = ingress.annotations
    strips = annotations.boolean(notes, annotations.STRIP_PREFIX, False)
    # Read as plain text, /admin/.* would restrict nothing.
    is_regex = _uses_regex(notes) or (not access.is_open and _looks_like_regex(path) and not _is_covered(ingress, path))
    try:
        read = _regex_path(path, _rewriting(notes, "rewrite-target")) if is_regex else _plain_path(path)
        has_prefix_groups = read.strip_prefix and has_groups(notes.get(spelling(notes, "x-forwarded-prefix"), ""))
        if (read.refusal or has_prefix_groups) and matches_patterns and _uses_regex(notes):
            read = _general_path(path, notes, read)
    except Broken:
        if access.is_open:
            raise
        return _refused_path(path, "is not a URL path", "start it with / and percent-encode spaces and the like")
    if strips and read.path != "/" and not (read.change or read.pattern) and not is_challenge(read.path):
        read = _stripped(read)
    # A restriction covers every path that its object may have meant.
    return replace(read, path=read.stem, partial=True) if read.stem and not access.is_open else read


def _is_covered(ingress: Ingress, path: IngressPath) -> bool:
    """Whether the Ingress has the root of its host, so that its restrictions hold however the path is read."""
    return any((other.host, other.path) == (path.host, "/") and other.type != "Exact" for other in ingress.paths)


ALLOW_HTTP = "kubernetes.io/ingress.allow-http"
MAX_RULES = 10_000  # more than fit in one Consul value


def is_set(ingress: Ingress, ending: str) -> bool:
    return annotations.boolean(ingress.annotations, spelling(ingress.annotations, ending), False)


def ingress_listeners(
    ingress: Ingress, rules: list[Rule], borrowed: list[Rule], maker: BackendMaker, all_secure: bool
) -> list[Listener]:
    """`borrowed` have TLS from other Ingresses. With `all_secure`, every rule has it, whatever `spec.tls` lists."""
    forced = is_set(ingress, "force-ssl-redirect")
    secure = list(dict.fromkeys([*_secure_rules(ingress, rules, all_secure or forced), *borrowed]))
    secure_hosts = by_host(secure)
    listeners = []
    if annotations.boolean(ingress.annotations, ALLOW_HTTP, True):
        name = spelling(ingress.annotations, "ssl-redirect")
        redirect = annotations.boolean(ingress.annotations, name, maker.balancer.ssl_redirect) or forced
        if name in ingress.annotations and redirect and not secure_hosts:
            maker.findings.warn(ingress.owner, f"{name} has no effect without TLS; add a spec.tls")
        redirected = {host for host in secure_hosts if redirect and (host or not forced)}
        # A redirected host needs rules of its own, even where a wildcard would have served it.
        plain = dict.fromkeys([*rules, *(secure if redirect else ())])
        served = (blocked_rule(r) if forced and not r.host and not is_challenge(r.path) else r for r in plain)
        listeners.append(
            Listener(
                protocol="http",
                rules=_redirecting(served, redirected),
                keeps_http=name in ingress.annotations and not redirect,
            )
        )
    elif secure and (unserved := [host for host in by_host(rules) if host and host not in secure_hosts]):
        maker.findings.warn(
            ingress.owner, f"{', '.join(unserved)} has neither HTTP nor TLS; add it to spec.tls, or remove {ALLOW_HTTP}"
        )
    listeners.append(Listener(protocol="https", rules=tuple(secure)))
    return [listener for listener in listeners if listener.rules]


def passthrough_listeners(ingress: Ingress, rules: list[Rule], maker: BackendMaker) -> list[Listener]:
    """The balancer sees only the host's name, so the backend of "/" gets everything. HTTP is redirected."""
    secure: list[Rule] = []
    plain = [rule for rule in rules if is_challenge(rule.path)]
    hosts = by_host(rule for rule in rules if not is_challenge(rule.path))
    if len(hosts) > 1 and all(rule.match == "default" for rule in hosts.get(None, ())):
        hosts.pop(None, None)
    for host, own in hosts.items():
        root = next((r for r in own if r.path == "/" and r.match != "exact" and not r.blocked), None)
        if not (host and root):
            maker.findings.error(
                ingress.owner,
                f'TLS passthrough needs a host and the path "/", which the rules of {host or "any host"} lack, so '
                "they answer 403; add what is missing",
            )
            secure += map(blocked_rule, own)
            plain += map(blocked_rule, own)
            continue
        if other := next((rule for rule in own if rule.backend != root.backend and rule.match != "default"), None):
            maker.findings.warn(
                ingress.owner,
                f'with TLS passthrough the backend of "/" gets all of {host}; remove the path {quoted(other.path)}',
            )
        secure.append(Rule(backend=root.backend, host=host, passthrough=True))
        plain.append(Rule(backend=blocked_name(root.backend), host=host))
    http = Listener(protocol="http", rules=_redirecting(plain, {rule.host for rule in secure if rule.passthrough}))
    listeners = [http] if annotations.boolean(ingress.annotations, ALLOW_HTTP, True) else []
    return [listener for listener in (*listeners, Listener(protocol="https", rules=tuple(secure))) if listener.rules]


def without_plain_text(ingress: Ingress, route: Route, balancer: Balancer) -> Route:
    """An older route, which no longer serves in the clear what the Ingress now wants encrypted."""
    no_http = annotations.BOOLEANS.get(ingress.annotations.get(ALLOW_HTTP, "")) is False
    passthrough, forced, asked_redirect = (
        annotations.BOOLEANS.get(ingress.annotations.get(spelling(ingress.annotations, ending), ""))
        for ending in ("ssl-passthrough", "force-ssl-redirect", "ssl-redirect")
    )
    redirect = balancer.ssl_redirect if asked_redirect is None else asked_redirect
    listed = {host.lower().removesuffix(".") for hosts in ingress.tls for host in hosts if redirect}
    everywhere = forced or (redirect and not all(ingress.tls))

    def redirected(listener: Listener) -> Listener:
        hosts = by_host(listener.rules)
        asked = {host for host in hosts if host and (everywhere or host in listed or wildcard_of(host) in listed)}
        rules = _redirecting(listener.rules, {*asked, None} if everywhere and not forced else asked)
        return listener.model_copy(update={"rules": rules, "keeps_http": asked_redirect is False and not forced})

    def is_exposed(listener: Listener, rule: Rule) -> bool:
        if is_challenge(rule.path) or rule.passthrough:
            return False
        if listener.protocol == "https":
            return bool(passthrough)
        return no_http or (bool(passthrough or forced) and not (rule.host and rule.redirects))

    listeners = tuple(redirected(listener) if listener.protocol == "http" else listener for listener in route.listeners)
    return with_blocked(route.model_copy(update={"listeners": listeners}), is_exposed)


def _redirecting(rules: Iterable[Rule], hosts: Collection[str | None]) -> tuple[Rule, ...]:
    """Those on the hosts redirect to HTTPS. None stands for the rules that have no host."""

    def is_asked(rule: Rule) -> bool:
        return rule.host in hosts or bool(rule.host and wildcard_of(rule.host) in hosts)

    return tuple(rule.with_filter(RedirectToHttps()) if hosts and is_asked(rule) else rule for rule in rules)


def _secure_rules(ingress: Ingress, rules: list[Rule], all_secure: bool) -> list[Rule]:
    if not all(ingress.tls):
        return rules
    tls_hosts = dict.fromkeys(checked_host(host, "a TLS host") for hosts in ingress.tls for host in hosts)
    secure = [r for r in rules if all_secure or (r.host and (r.host in tls_hosts or wildcard_of(r.host) in tls_hosts))]
    own = by_host(rules)
    # A TLS host without rules of its own gets those that serve it over HTTP.
    for host in tls_hosts:
        if all(is_challenge(rule.path) for rule in own.get(host, ())):
            secure += [r.model_copy(update={"host": host}) for r in own.get(wildcard_of(host), own.get(None, []))]
        if len(secure) > MAX_RULES:
            raise Broken(f"its paths and TLS hosts make over {MAX_RULES} rules; split it")
    return secure


def by_host(rules: Iterable[Rule]) -> dict[str | None, list[Rule]]:
    grouped: dict[str | None, list[Rule]] = {}
    for rule in rules:
        grouped.setdefault(rule.host, []).append(rule)
    return grouped


# The annotations that speak for a whole host. Each adds ordinary rules, which claim their hosts like any other.


def _text(ingress: Ingress, ending: str) -> str:
    return ingress.annotations.get(spelling(ingress.annotations, ending), "").strip()


def _first_host(ingress: Ingress) -> str:
    return next((host.lower().removesuffix(".") for host in ingress.hosts if host), "")


def _is_host(text: str) -> bool:
    return len(text) <= 253 and bool(re.fullmatch(HOST_PATTERN, text))


def _listed_aliases(ingress: Ingress) -> list[str]:
    names = _text(ingress, "server-alias").lower().replace(",", " ").split()
    return list(dict.fromkeys(name.removesuffix(".") for name in names))


def aliases_of(namespace: str, host: str, snapshot: Snapshot) -> set[str]:
    """A name that has rules of its own is no alias."""
    namers = (other for other in snapshot.host_speakers.get((namespace, host), ()) if _first_host(other) == host)
    names = {name for namer in namers for name in _listed_aliases(namer)}
    return {name for name in names if (namespace, name) not in snapshot.ingresses_by_host}


@frozen
class Hosts:
    """One Ingress among the others of its namespace. Where several say the same of a host, the oldest speaks."""

    ingress: Ingress
    asked: Asked
    settings: Settings

    def redirects(self, rules: list[Rule]) -> list[Rule]:
        """Its rules, with those of `app-root` and `from-to-www-redirect`."""
        hosts = by_host(rule for rule in rules if not is_challenge(rule.path))
        roots = list(self._roots(list(hosts)))
        taken = {key_of(rule, "http") for rule in roots}
        kept = [rule for rule in rules if key_of(rule, "http") not in taken] if roots else rules
        return [*kept, *roots, *self._www(list(hosts))]

    def _roots(self, hosts: list[str | None]) -> Iterator[Rule]:
        if not (path := self.asked.usable("app-root", Feature.REDIRECT_TO_URL)):
            return
        try:
            if not path.startswith("/") or path == "/" or has_groups(path):
                raise ValueError("write a path other than /, such as /console")
            redirect = Redirect(target=url_template(f"$scheme://$http_host{path}"))
        except ValueError as error:
            self.asked.warn("app-root", f"which has no effect; {error}")
            return
        for host in hosts:
            if self._speaks(host, "app-root"):
                yield Rule(backend=NO_SERVERS, host=host, match="exact", filters=(redirect,))

    def _www(self, hosts: list[str | None]) -> Iterator[Rule]:
        ending = "from-to-www-redirect"
        if not (self.asked.is_on(ending) and self.asked.usable(ending, Feature.REDIRECT_TO_URL)):
            return
        for host in (host for host in hosts if host and "*" not in host):
            other = host.removeprefix("www.") if host.startswith("www.") else f"www.{host}"
            is_free = _is_host(other) and not self._on(other) and other not in _listed_aliases(self.ingress)
            if is_free and self._speaks(host, ending):
                yield Rule(backend=NO_SERVERS, host=other, filters=(Redirect(host=host, status=308),))

    def with_aliases(self, listeners: list[Listener]) -> list[Listener]:
        """An alias gets the rules of every Ingress of its host, or 403 for those of one that restricts its clients."""
        own = _listed_aliases(self.ingress)
        if wrong := next((name for name in own if not (_is_host(name) and _first_host(self.ingress))), None):
            advice = "list host names, on an Ingress whose first rule has a host"
            self.asked.warn("server-alias", f"of which {quoted(wrong)} is left out; {advice}")
        for host in sorted(self.ingress.ruled_hosts - {""}):
            namers = [other for other in self._speakers(host) if _first_host(other) == host]
            aliases = {name: other for other in reversed(namers) for name in _listed_aliases(other) if _is_host(name)}
            for alias, namer in sorted(aliases.items()):
                if not self._on(alias) and (alias in own or not self._restricts(self.ingress)):
                    listeners = self._with_alias(listeners, host, alias, is_first=namer.name == self.ingress.name)
                if any(len(listener.rules) > MAX_RULES for listener in listeners):
                    raise Broken(f"its paths and its hosts' aliases make over {MAX_RULES} rules; use fewer")
        return listeners

    def _with_alias(self, listeners: list[Listener], host: str, alias: str, is_first: bool) -> list[Listener]:
        """The first to name the alias closes the paths of those that restrict their clients and do not name it.

        It may be broken, so the others close their own rules that could take such a path's requests.
        """
        maker, fenced = replace(self.asked.maker, findings=Findings()), []
        for other in self._on(host):
            if is_canary(other.annotations) or alias in _listed_aliases(other) or not self._restricts(other):
                continue
            if is_first:
                problem = f"and the paths of {other.owner} answer 403 there, since it restricts its clients"
                self.asked.warn("server-alias", f"{problem}; give it the same annotation")
            try:
                rules = ingress_rules(other, ingress_access(other, maker.balancer), maker)
            except Broken:
                return listeners
            fenced += [rule for rule in rules if rule.host == host and not is_challenge(rule.path)]

        def copies(listener: Listener) -> list[Rule]:
            own = [rule for rule in listener.rules if rule.host == host]
            if is_first:
                return [*own, *map(_closed, fenced)] if own else []
            return [_closed(r) if r.canary is None and any(may_take(r, f) for f in fenced) else r for r in own]

        return [_aliased(listener, alias, copies(listener)) for listener in listeners]

    def _restricts(self, ingress: Ingress) -> bool:
        return not ingress_access(ingress, self.asked.maker.balancer).is_open

    def _speaks(self, host: str | None, ending: str) -> bool:
        asking = (other for other in self._speakers(host) if BOOLEANS.get(_text(other, ending), _text(other, ending)))
        return next(asking, self.ingress).name == self.ingress.name

    def _speakers(self, host: str | None) -> list[Ingress]:
        speakers = self.asked.maker.snapshot.host_speakers.get((self.ingress.namespace, host or ""), ())
        return [other for other in speakers if self._is_here(other) and not is_canary(other.annotations)]

    def _on(self, host: str) -> list[Ingress]:
        others = self.asked.maker.snapshot.ingresses_by_host.get((self.ingress.namespace, host), ())
        return list(filter(self._is_here, others))

    def _is_here(self, other: Ingress) -> bool:
        return for_ingress(other, self.settings).balancer == self.asked.maker.balancer_name


def _closed(rule: Rule) -> Rule:
    update = {"backend": NO_SERVERS, "filters": (Closed(),), "standby": None, "passthrough": False}
    return rule.model_copy(update=update)


def may_take(rule: Rule, other: Rule) -> bool:
    return bool(rule.when or other.when) or takes_every_path(rule) or covers(rule, other)


def _aliased(listener: Listener, alias: str, rules: list[Rule]) -> Listener:
    """Of two rules for one path, the later counts."""
    if not rules:
        return listener
    copies = (rule.model_copy(update={"host": alias}) for rule in rules)
    by_key = {key_of(rule, listener.protocol): rule for rule in copies}
    kept = (rule for rule in listener.rules if rule.host != alias or is_challenge(rule.path))
    return listener.model_copy(update={"rules": tuple(dict.fromkeys([*kept, *by_key.values()]))})
