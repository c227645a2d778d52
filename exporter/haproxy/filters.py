"""The lines that each filter adds to a backend.

The lists of clients, `Closed` and `RedirectToHttps` have none here: they act before a backend is chosen, or on
connections. Any other filter without an entry closes its rule.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

from exporter.haproxy.login_lines import certificate_lines, login_lines
from exporter.haproxy.words import format_word, word
from exporter.model.features import (
    BodyLimit,
    ClientCertificate,
    Closed,
    Cors,
    ErrorPages,
    Feature,
    Filter,
    HeaderChanges,
    Login,
    Mirror,
    RateLimit,
    Redirect,
    RedirectToHttps,
    RequestHeaders,
    ResponseHeaders,
    Retry,
    Rewrite,
    StripPrefix,
    Timeouts,
    UrlChange,
)
from exporter.model.match import RuleKey, start_of
from exporter.model.route import Rule
from exporter.model.values import filled, parts_in

# The lines that fill parts of a request into a new path, a redirect's URL or the key that picks a server.

_LIMIT = "(*LIMIT_MATCH=10000)"
_SCRATCH = "X-Exporter-Groups"  # only a header can be matched with a pattern that is written as one word
_NORMALIZE = [f"http-request normalize-uri percent-{how}" for how in ("to-uppercase", "decode-unreserved")]
_FETCHES = {
    "scheme": "req.fhdr(x-forwarded-proto)",
    "host": "var(txn.host)",
    "http_host": "req.fhdr(x-forwarded-host)",
    "request_uri": "pathq",
    "uri": "path",
    "args": "query",
    "is_args": "query,length,iif(?,)",
    "and_args": "query,length,iif(&,)",
    "remote_addr": "src",
}
_NAMED_FETCHES = {"http": "req.fhdr", "cookie": "req.cook", "arg": "url_param"}
_SLASH = r"(?:/|\\|%2F|%5C)"


class KeepOut(Filter):
    """Added by the merge, and never stored. It refuses a rewritten path that starts with a match of a pattern."""

    feature = Feature.REWRITE

    type: Literal["keepOut"] = "keepOut"
    patterns: tuple[str, ...]


def log_format(template: str) -> str:
    return filled(template, lambda text: word(text.replace("%", "%%")), lambda name: f"%[{_fetch(name)}]")


def _fetch(name: str) -> str:
    if name.isdigit():
        return f"var(txn.groups),field({int(name) + 1},?)"
    if name in _FETCHES:
        return _FETCHES[name]
    kind, _, key = name.partition("_")
    return f"{_NAMED_FETCHES[kind]}({key.replace('_', '-') if kind == 'http' else key})"


def _capture(pattern: str | None) -> list[str]:
    """No path holds a "?", so that parts the groups. A match that reaches its limit leaves the header as it was."""
    if not pattern:
        return []
    groups = "".join(f"?\\{number}" for number in range(1, 10))
    return [
        *_NORMALIZE,
        f"http-request set-header {_SCRATCH} %[path]",
        f"http-request replace-header {_SCRATCH} {word(f'{_LIMIT}(?i)^(?:{pattern})')} '{groups}'",
        f"http-request set-var(txn.groups) req.fhdr({_SCRATCH})",
        f"http-request del-header {_SCRATCH}",
        "http-request deny deny_status 500 unless { var(txn.groups) -m beg ? }",
    ]


def target_rewrite(rewrite: Rewrite, target: str) -> list[str]:
    lines = _capture(rewrite.pattern)
    if rewrite.forwarded_prefix:
        lines.append(f"http-request set-header X-Forwarded-Prefix {log_format(rewrite.forwarded_prefix)}")
    if target.startswith("/"):
        lines.append(f"http-request set-pathq {log_format(target)}")
    else:
        lines += [f"http-request set-pathq /{log_format(target)}", r"http-request replace-path '^/(/.*)' '\1'"]
    if any(name.isdigit() or "uri" in name for name in parts_in(target)):
        # With /static/$1, the request /files../admin must not become /static/../admin.
        climbs = word(rf"{_SLASH}(?:\.|%2E){{2}}(?:{_SLASH}|;|%00|$)")
        lines.append(f"http-request deny if {{ path -m reg -i {climbs} }}")
    return lines


def target_redirect(redirect: Redirect, target: str) -> list[str]:
    return [*_capture(redirect.pattern), f"http-request redirect code {redirect.status} location {log_format(target)}"]


def keep_out(keep: KeepOut, _: int) -> list[str]:
    """It tests the path as a lax server reads it. A match that reaches its limit refuses the request too."""
    loosen = r"regsub('%2F|%5C|\\\\','/',g),regsub(';[^/]*','',g),regsub('/(\\.?(/|\$))+','/',g)"
    lines = [
        "http-request set-var(txn.rewritten) pathq",
        *_NORMALIZE,
        f'http-request set-var(txn.lax) "path,{loosen}"',
        "http-request set-pathq %[var(txn.rewritten)]",
    ]
    for pattern in keep.patterns:
        lines.append(f"http-request deny unless {{ var(txn.lax) -m reg {word(f'{_LIMIT}^(?!{pattern})')} }}")
    return lines


def rewritten_start(rule: Rule) -> str | None:
    """How every path starts that the rule makes of a client's text. None if it makes none."""
    for given in rule.filters:
        if isinstance(given, StripPrefix):
            return "/"
        if isinstance(given, Rewrite) and given.target and parts_in(given.target.partition("${is_args}")[0]):
            return "/" + re.split(r"[$?]", given.target)[0].removeprefix("/")
    return None


def patterns_within(start: str, restricted: Iterable[tuple[RuleKey, Rule]]) -> tuple[str, ...]:
    """For the rules that a client could steer a path with that start into."""
    patterns = set()
    for key, rule in restricted:
        own = start_of(key.match, key.path, rule.partial)
        if key.when and key.when.path_regex:
            patterns.add(f"(?:{key.when.path_regex})$")
        elif own != start and (own.lower().startswith(start.lower()) if rule.any_case else own.startswith(start)):
            path = f"(?i:{re.escape(key.path)})" if rule.any_case else re.escape(key.path)
            patterns.add(path + ("$" if key.match == "exact" else "" if rule.partial else "(?:/|$)"))
    return tuple(sorted(patterns))


def error_pages(pages: ErrorPages, _: int) -> list[str]:
    """`pages.backend` is HAProxy's name for it by now."""
    if not pages.backend:
        answer = "http-response return status {0} content-type text/plain string {0} if {{ status {0} }}"
        return [answer.format(status) for status in pages.statuses]
    lines = [
        "http-request set-var(txn.page_format) req.fhdr(accept)",
        "http-request set-var(txn.page_id) req.fhdr(x-request-id)",
        "http-request set-var(txn.page_uri) var(txn.path)",
        f"http-response lua.error_page {pages.backend} 0 if {{ status {' '.join(map(str, pages.statuses))} }}",
    ]
    unserved = f"http-request lua.error_page {pages.backend} 503 if {{ nbsrv eq 0 }}"
    return [*lines, unserved] if 503 in pages.statuses else lines


# One renderer for each filter.

_USUAL_PORTS = {"http": 80, "https": 443}
_NO_TIMEOUT = "24d"  # the longest that HAProxy takes


def _strip_prefix(_: StripPrefix, segments: int) -> list[str]:
    return [rf"http-request replace-path '^(/[^/]*){{{segments}}}/?(.*)' '/\2'"]


def _header_changes(changes: HeaderChanges, _: int) -> list[str]:
    rule = "http-request" if isinstance(changes, RequestHeaders) else "http-after-response"
    return [
        *(f"{rule} del-header {word(name)}" for name in changes.remove),
        *(f"{rule} set-header {word(header.name)} {format_word(header.value)}" for header in changes.set),
        *(f"{rule} add-header {word(header.name)} {format_word(header.value)}" for header in changes.add),
    ]


def _new_path(change: UrlChange, segments: int) -> list[str]:
    if change.path:
        return [f"http-request set-path {format_word(change.path)}"]
    if not change.prefix:
        return []
    if not (prefix := change.prefix.rstrip("/")):
        return _strip_prefix(StripPrefix(), segments)
    return [rf"http-request replace-path '^(/[^/]*){{{segments}}}(.*)' {format_word(prefix)}\\2"]


def _rewrite(rewrite: Rewrite, segments: int) -> list[str]:
    if rewrite.target:
        return target_rewrite(rewrite, rewrite.target)
    host = [f"http-request set-header Host {rewrite.host}", f"http-request set-var(txn.sni) str({rewrite.host})"]
    return [*(host if rewrite.host else ()), *_new_path(rewrite, segments)]


def _redirect(redirect: Redirect, segments: int) -> list[str]:
    """The usual port of a scheme is left out."""
    if redirect.target:
        return target_redirect(redirect, redirect.target)
    port = redirect.port or _USUAL_PORTS.get(redirect.scheme or "")
    scheme = redirect.scheme or "%[req.fhdr(x-forwarded-proto)]"
    host = redirect.host or "%[var(txn.to_host)]"
    answer = f"http-request redirect code {redirect.status} location %[var(txn.to),field(1,:)]://{host}"
    behind_proxy = f"http-request set-var-fmt(txn.to) {scheme}:%[var(txn.port)] if {{ var(txn.proxied) -m found }}"
    return [
        *_new_path(redirect, segments),
        """http-request set-var(txn.to_host) "req.fhdr(host),regsub(':[0-9]*\\$','')\"""",
        f"http-request set-var-fmt(txn.to) {scheme}:{port or '%[dst_port]'}",
        *(() if port else (behind_proxy,)),
        f"{answer}%[pathq] if {{ var(txn.to) -m str http:80 https:443 }}",
        f"{answer}:%[var(txn.to),field(2,:)]%[pathq]",
    ]


def _origin_regex(origin: str) -> str:
    if origin == "*":
        return "."
    if origin == "null":
        return "^null$"
    scheme, _, place = origin.partition("://")
    host, _, port = place.partition(":")
    usual = str(_USUAL_PORTS.get(scheme, ""))
    ending = f"(:{usual})?" if port in ("", usual) else f":{port}"
    return f"^{scheme}://{re.escape(host).replace(re.escape('*'), '[-a-z0-9_.]+')}{ending}$"


def _cors(cors: Cors, _: int) -> list[str]:
    """What the server says about other origins is dropped. A browser takes no "*" with credentials, so it is echoed."""
    is_allowed = "{ var(txn.origin) -m found }"
    is_preflight = "{ var(txn.asked_method) -m found }"

    def tell(name: str, value: str, condition: str = "") -> str:
        return f"http-after-response set-header Access-Control-{name} {value} if {is_allowed} {condition}".rstrip()

    def listed(names: Sequence[str], asked: str) -> str:
        return f"%[var(txn.{asked})]" if "*" in names else format_word(", ".join(names))

    origin = "req.fhdr(origin)"
    lines = [
        f"http-request set-var(txn.origin) {origin} if {{ {origin} -m reg -i {word(_origin_regex(allowed))} }}"
        for allowed in cors.origins
    ]
    lines += [
        "http-request set-var(txn.asked_method) req.fhdr(access-control-request-method)"
        f" if METH_OPTIONS {{ {origin} -m found }}",
        "http-request set-var(txn.asked_headers) req.fhdr(access-control-request-headers)",
        f"http-request return status 204 if {is_preflight}",
        "http-after-response del-header access-control- -m beg",
        "http-after-response add-header Vary Origin",
        tell("Allow-Origin", "%[var(txn.origin)]"),
        tell("Max-Age", str(cors.max_age), is_preflight),
    ]
    if cors.credentials:
        lines.append(tell("Allow-Credentials", "true"))
    if cors.methods:
        lines.append(tell("Allow-Methods", listed(cors.methods, "asked_method"), is_preflight))
    if cors.headers:
        lines.append(tell("Allow-Headers", listed(cors.headers, "asked_headers"), is_preflight))
    if cors.expose:
        lines.append(tell("Expose-Headers", format_word(", ".join(cors.expose))))
    return lines


def _mirror(mirror: Mirror, _: int) -> list[str]:
    """`mirror.backend` is HAProxy's name for it by now. A body is copied only if all of it is in the buffer."""
    is_drawn = f"{{ var(txn.draw) -m int lt {mirror.per_million} }}"
    is_whole = "{ var(txn.body_bytes),neg,add(txn.whole_bytes) -m int 0 }"
    return [
        "http-request set-var(txn.draw) rand(1000000)",
        # A stream, such as gRPC's, names no length, and must not be kept waiting.
        f"http-request wait-for-body time 1s if {is_drawn} {{ req.hdr_val(content-length) -m int 1:30000 }}",
        "http-request set-var(txn.body_bytes) req.body_len",
        "http-request set-var(txn.whole_bytes) req.hdr_val(content-length)",
        # In HTTP/2 no header announces a body of unknown length.
        "http-request set-var(txn.whole_bytes,ifnotset) int(0) unless { req.hdr(transfer-encoding) -m found }"
        " || { fc_http_major 2 } !{ method GET HEAD OPTIONS DELETE }",
        f"http-request lua.mirror {mirror.backend} if {is_drawn} {is_whole} {{ var(txn.path) -m found }}",
    ]


def _timeouts(timeouts: Timeouts, _: int) -> list[str]:
    given = [limit for limit in (timeouts.request_ms, timeouts.backend_ms) if limit is not None]
    shortest = min(filter(None, given), default=None)
    return [f"timeout server {f'{shortest}ms' if shortest else _NO_TIMEOUT}"] if given else []


def _retry(retry: Retry, _: int) -> list[str]:
    reasons = ["conn-failure", "empty-response", *map(str, sorted(set(retry.statuses)))]
    return [f"retries {retry.attempts}", f"retry-on {' '.join(reasons)}"]


def _retry_after_timeout(filters: Sequence[Filter]) -> list[str]:
    """HAProxy has no deadline for all attempts together, so one that timed out is repeated only if all of them fit."""
    retries = [given for given in filters if isinstance(given, Retry)]
    limits = [given for given in filters if isinstance(given, Timeouts)]
    if not (retries and limits and (each_attempt := limits[-1].backend_ms)):
        return []
    if 0 < (limits[-1].request_ms or 0) < each_attempt * (retries[-1].attempts + 1):
        return []
    return [f"{_retry(retries[-1], 0)[-1]} response-timeout"]


# Each takes the filter and the number of segments in its rule's path. A tenant's text goes through `word`.
RENDERERS: dict[type[Filter], Callable[[Any, int], list[str]]] = {
    Login: login_lines,
    ClientCertificate: certificate_lines,
    RateLimit: lambda *_: [],  # templates/limits.j2 has the lines of these two
    BodyLimit: lambda *_: [],
    StripPrefix: _strip_prefix,
    RequestHeaders: _header_changes,
    ResponseHeaders: _header_changes,
    Rewrite: _rewrite,
    Redirect: _redirect,
    Cors: _cors,
    Mirror: _mirror,
    ErrorPages: error_pages,
    KeepOut: keep_out,
    Timeouts: _timeouts,
    Retry: _retry,
}


class FilterLines(NamedTuple):
    """An operator's lines go between the two, so they cannot skip a restriction and they see the path as it came."""

    early: list[str]
    late: list[str]


def backend_filters(filters: Iterable[Filter], segments: int) -> tuple[Filter, ...]:
    """Those that leave a backend something to do."""
    done = (Closed, RedirectToHttps) if segments else (Closed, RedirectToHttps, StripPrefix)
    return tuple(given for given in filters if type(given) not in done)


def can_apply(filters: Sequence[Filter], mode: str) -> bool:
    return all(mode == "http" and type(given) in RENDERERS for given in filters)


def filter_lines(filters: Sequence[Filter], segments: int) -> FilterLines:
    lines = FilterLines([], [])
    for place, given in enumerate(filters):
        is_early = any(later.restricts for later in filters[place:])
        (lines.early if is_early else lines.late).extend(RENDERERS[type(given)](given, segments))
    lines.late.extend(_retry_after_timeout(filters))
    return lines
