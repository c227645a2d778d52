"""What a cloud does, under default settings, with other spellings, other tenants, plain HTTP and a hold."""

import itertools
import re
from dataclasses import replace
from urllib.parse import unquote

import pytest

from exporter.model.features import Feature
from exporter.model.targets import Built, target_named
from tests.builders import backend, ingress, load_balancer
from tests.clouds.planned import NGINX, apps, planned
from tests.clouds.readers import READERS, STREAM_READERS

WEB, API, SOLVER, STRANGER = 30000, 30001, 30002, 30003
APPS = [*apps(["web", "api", "solver"]), apps(["a", "b", "c", "other"], "blog")[-1]]
REFUSED = (400, 403, 404, 503)
INSIDER = "192.0.2.8"
LISTED = {f"{NGINX}allowlist-source-range": "192.0.2.0/24"}
LOGIN = {f"{NGINX}auth-type": "basic"}
NO_HTTP = {"kubernetes.io/ingress.allow-http": "false"}
KEEPS_HTTP = {f"{NGINX}ssl-redirect": "false"}
CHALLENGE = "/.well-known/acme-challenge/token"
SHOP = ingress("shop/web", ("shop.test", "/", "web"))
SPECIFIC = "ImplementationSpecific"

on_each = pytest.mark.parametrize("target", READERS)
restricted = pytest.mark.parametrize("notes", [LISTED, LOGIN], ids=["listed", "closed"])


def tls(*hosts):
    return [{"hosts": list(hosts)}]


class Cloud:
    def __init__(self, target, *objects, before=None, **balancer):
        options = {"certificates": ["https://barbican.test/1"]} if target == "octavia" else None
        self.target = target
        self.result = planned(target, [*objects, *APPS], before and before.result, options, **balancer)

    def get(self, host, path="/", port=80, **client):
        return READERS[self.target](self.result, host, path, port, **client)

    def let_in(self, host, paths, port=80):
        return [path for path in paths if self.get(host, path, port) not in REFUSED]


@on_each
@restricted
@pytest.mark.parametrize("named", ["a.shop.test", "*.shop.test"])
def test_no_spelling_of_a_host_falls_to_a_broader_rule(target, notes, named):
    wider = ingress("shop/all", (None, "/", "web"), ("*.test", "/", "web"))
    cloud = Cloud(target, ingress("shop/admin", (named, "/", "web"), annotations=notes), wider)
    endings = itertools.product(
        ["", ".", ".."], ["", ":", ":80", ":080", ":443", ":8443", ":8080", ":1", ":abc", ":a:80", ":1.1"]
    )
    hosts = [name + dots + port for dots, port in endings for name in ("a.shop.test", "A.Shop.TEST")]
    assert [host for host in hosts if cloud.get(host) not in REFUSED] == []
    assert {cloud.get(host) for host in ("other.example", "other.example:80", "192.0.2.1", "192.0.2.10:80")} == {WEB}


@restricted
@pytest.mark.parametrize("other", ["open.test", "*.apps.test"])
def test_a_list_of_hosts_takes_no_restricted_one_through_another_on_octavia(notes, other):
    admin = ingress("shop/admin", ("shop.test", "/admin", "web"), annotations=notes)
    cloud, name = Cloud("octavia", admin, ingress("shop/web", (other, "/", "web"))), other.replace("*", "a")
    assert {cloud.get(host, "/admin") for host in (f"shop.test:80,{name}", f"{name}, shop.test")} == {503}
    assert {cloud.get(host, "/admin") for host in (name, f"{name.upper()}.:80")} == {WEB}


def as_a_server_reads(path):
    kept = []
    for segment in unquote(re.sub(r";[^/\\]*", "", path)).replace("\\", "/").split("/"):
        kept = kept[:-1] if segment == ".." else [*kept, segment] if segment not in ("", ".") else kept
    return "/" + "/".join(kept)


def spellings(path):
    """With one oddity or two, at each place."""
    slashes = ["//", "/./", "/%2e/", "/.%2F", "/.;x/", "/;x/", ";x/", "%2F", "%2f", "%5C", "%5c", "\\", "/%2F"]
    slashes += [f"/x/{up}" for up in ("../", "%2e%2E/", ".%2e/", "..;x/", "..%2F", "..%5c", "..\\")] + ["/x%2F../"]

    def respelt(text):
        for place, character in enumerate(text):
            others = slashes if character == "/" else {f"%{ord(character):02x}", f"%{ord(character):02X}"}
            yield from (text[:place] + other + text[place + 1 :] for other in others)
        yield f"{text};x"

    once = set(respelt(path))
    twice = {again for text in sorted(once)[::9] for again in respelt(text)}
    return sorted(text for text in once | twice if text.startswith("/") and as_a_server_reads(text) == path)


@on_each
@restricted
@pytest.mark.parametrize(
    ("host", "opened", "path", "kind"),
    [
        ("shop.test", "/", "/admin", "Prefix"),
        ("shop.test", "/", "/v1/log.in", "Exact"),
        ("*.test", "/v1", "/v1/login", SPECIFIC),
        (None, "/", "/admin", "Prefix"),
    ],
)
def test_no_spelling_of_a_path_passes_its_restriction(target, notes, host, opened, path, kind):
    admin = ingress("shop/admin", (host, path, "web", kind), annotations=notes)
    cloud = Cloud(target, ingress("shop/web", (host, opened, "web"), (host, "/x", "api")), admin)
    assert cloud.let_in("shop.test", [path, *spellings(path)]) == []
    ordinary = ["/v1/a", "/v1/projects/a%2Fb", "/v1/cart;id=1", "/v1/a//b", "/v1/a%20b", "/v1/.env", "/v1/a..b"]
    assert {cloud.get("shop.test", each) for each in ordinary} == {WEB}
    if notes is LISTED and target != "octavia":
        assert cloud.get("shop.test", path, client=INSIDER) == WEB
    assert "Ingress/shop/web" not in cloud.result.errors


@on_each
@pytest.mark.parametrize("opened", ["/public", "/.well-known/acme-challenge/token"])
def test_an_open_path_is_no_way_up_into_a_restricted_host(target, opened):
    listed = ingress("shop/admin", ("shop.test", "/", "web"), annotations=LISTED)
    cloud = Cloud(target, listed, ingress("shop/web", ("shop.test", opened, "web")))
    assert cloud.get("shop.test", f"{opened}/a") == WEB
    assert cloud.let_in("shop.test", [opened + up * 3 + "/a" for up in ("/..", "/%2e%2e", "/..;", "/..%2F.")]) == []


@on_each
def test_a_wider_list_is_no_way_around_a_narrower_one(target):
    wide = {f"{NGINX}denylist-source-range": "203.0.113.0/24"}
    admin = ingress("shop/admin", ("shop.test", "/admin", "web"), annotations=LISTED)
    cloud = Cloud(target, ingress("shop/web", ("shop.test", "/", "web"), annotations=wide), admin)
    assert cloud.let_in("shop.test", spellings("/admin")) == []


def test_a_canary_is_no_way_around_a_restricted_path():
    notes = {f"{NGINX}canary": "true", f"{NGINX}canary-weight": "10"}
    admin = ingress("shop/admin", ("shop.test", "/admin", "web"), annotations=LISTED)
    cloud = Cloud("gce", SHOP, admin, ingress("shop/next", ("shop.test", "/", "api"), annotations=notes))
    assert cloud.let_in("shop.test", spellings("/admin")) == []


@pytest.mark.parametrize("target", ["octavia", "gce"])
def test_a_restricted_path_that_is_written_with_escapes_holds_without_them(target):
    admin = ingress("shop/admin", ("shop.test", "/%7eadmin/caf%c3%a9", "web"), annotations=LISTED)
    paths = [f"/{start}admin/caf{end}" for start in ("~", "%7e", "%7E") for end in ("%c3%a9", "%C3%A9", "%C3%a9")]
    assert Cloud(target, SHOP, admin).let_in("shop.test", paths) == []


@on_each
@restricted
@pytest.mark.parametrize("path", ["/admin", "/v1/Ops/x"])
def test_a_restricted_regular_expression_holds_in_any_letter_case(target, notes, path):
    notes = notes | {f"{NGINX}use-regex": "true"}
    cloud = Cloud(target, SHOP, ingress("shop/admin", ("shop.test", path, "web", SPECIFIC), annotations=notes))
    ways = (
        {letter, letter.swapcase(), f"%{ord(letter.upper()):X}", f"%{ord(letter.lower()):x}"} for letter in path[1:]
    )
    cases = ["/" + "".join(letters) for letters in itertools.product(*map(sorted, ways))]
    assert cloud.let_in("shop.test", [*cases[:: len(cases) // 1000 + 1], path.upper(), f"{path.upper()}/a"]) == []
    assert {cloud.get("shop.test", other) for other in ("/", "/About", "/ADS", "/V2", "/v1/Orders")} == {WEB}


@on_each
def test_a_long_restricted_path_holds(target):
    path = "/reports" + "/quarterly-figures" * 8
    cloud = Cloud(target, SHOP, ingress("shop/admin", ("shop.test", path, "web"), annotations=LISTED))
    assert cloud.let_in("shop.test", spellings(path)[::97]) == [] and cloud.get("shop.test", "/reports/daily") == WEB
    assert cloud.get("shop.test", path, client=INSIDER) == (503 if target == "octavia" else WEB)


@pytest.mark.parametrize("target", ["octavia", "gce"])
def test_too_many_restricted_paths_close_only_the_open_rules_of_their_own_namespace(target):
    admin = ingress("shop/admin", *(("shop.test", f"/v1/{n}/admin", "web") for n in range(60)), annotations=LOGIN)
    objects = [ingress("shop/web", ("shop.test", "/v1", "web")), ingress("blog/web", ("shop.test", "/", "other"))]
    cloud = Cloud(target, admin, *objects, hostSharing="any")
    assert cloud.let_in("shop.test", ["/v1/a", "/v1/7//admin"]) == [] and cloud.get("shop.test") == STRANGER
    assert "more spellings" in cloud.result.errors["Ingress/shop/web"]


@on_each
def test_a_strangers_restriction_takes_no_request_from_a_hosts_other_tenant(target):
    closed = ingress("blog/admin", ("shop.test", "/admin", "other"), annotations=LOGIN)
    cloud = Cloud(target, SHOP, closed, hostSharing="any")
    assert {cloud.get("shop.test", path) for path in ("/", "//a", "/%61", "/a/../b")} == {WEB}


@on_each
def test_the_longest_path_wins_whether_or_not_it_is_partial(target):
    paths = [("/", "web", "Prefix"), ("/wp", "api", SPECIFIC), ("/wp-admin", "solver", "Prefix")]
    paths += [("/wp-admin/a", "web", SPECIFIC), ("/wpx", "web", "Exact")]
    cloud = Cloud(target, ingress("shop/web", *(("shop.test", *each) for each in paths)))
    wanted = {"/w": WEB, "/wp": API, "/wp.php": API, "/wp/a": API, "/wp-admins": API, "/wp-admin/b": SOLVER}
    wanted |= {"/wp-admin/ab": WEB, "/wpx": WEB, "/wpxy": API}
    assert {path: cloud.get("shop.test", path) for path in wanted} == wanted


@on_each
@restricted
def test_a_restriction_on_a_partial_path_holds(target, notes):
    cloud = Cloud(target, SHOP, ingress("shop/login", ("shop.test", "/wp-login", "web", SPECIFIC), annotations=notes))
    assert cloud.let_in("shop.test", ["/wp-login.php", "//wp-login.php", "/wp-log"]) == ["/wp-log"]


def test_a_path_that_becomes_partial_changes_octavias_rules_in_place():
    def names(kind):
        paths = [("shop.test", f"/section-{number:03}", "api", kind) for number in range(200)]
        result = Cloud("octavia", ingress("shop/web", ("shop.test", "/", "web"), *paths)).result
        return {each.name: re.findall(r"section-\d+", each.inputs.get("value", "")) for each in result.built.resources}

    assert names(SPECIFIC) == names("Prefix")
    paths = [("shop.test", "/api", "api", SPECIFIC), ("shop.test", "/api-docs", "web", SPECIFIC)]
    result = Cloud("octavia", ingress("shop/web", *paths)).result
    rules = {(each.inputs["value"], each.inputs["invert"]): each for each in result.all("L7RuleV2")}
    assert rules["^(/api-docs)", True].id in result.before(rules["^(/api)", False])


@on_each
def test_a_host_with_tls_redirects_but_for_solvers_and_those_that_keep_http(target):
    objects = [
        ingress("shop/web", ("shop.test", "/", "web"), tls=tls("shop.test")),
        ingress("shop/api", ("shop.test", "/api", "api"), ("plain.test", "/", "api")),
        ingress("shop/hook", ("shop.test", "/hook", "api"), annotations=KEEPS_HTTP),
        ingress("shop/solver", ("shop.test", CHALLENGE, "solver", SPECIFIC)),
    ]
    cloud = Cloud(target, *objects)
    assert [cloud.get("shop.test", path) for path in ("/", "/api", "/hook", CHALLENGE)] == [308, 308, API, SOLVER]
    assert [cloud.get("shop.test", path, 443) for path in ("/", "/api")] == [WEB, API]
    assert cloud.get("plain.test") == API
    assert [Cloud(target, *objects, sslRedirect=False).get("shop.test", path) for path in ("/", "/api")] == [WEB, API]


@on_each
def test_only_a_namespaces_own_wildcard_brings_tls_to_a_host(target):
    wild = ingress("shop/wild", ("*.apps.test", "/", "web"), tls=tls("*.apps.test"))
    own = ingress("shop/api", ("api.apps.test", "/", "api"))
    other = ingress("blog/web", ("blog.apps.test", "/", "other"))
    cloud = Cloud(target, wild, own, other, before=Cloud(target, other))
    assert [cloud.get("api.apps.test", "/", port) for port in (80, 443)] == [308, API]
    assert cloud.get("blog.apps.test") == STRANGER and cloud.get("blog.apps.test", "/", 443) in REFUSED


@pytest.mark.parametrize(("target", "ports"), [("octavia", {}), ("gce", {"httpsPort": 8443})])
@pytest.mark.parametrize("host", ["*.apps.test", None])
def test_what_cannot_be_redirected_is_served_over_https_alone(target, ports, host):
    web = ingress("shop/web", (host, "/", "web"), ("shop.test", "/", "api"), tls=[{}])
    cloud, secure = Cloud(target, web, **ports), ports.get("httpsPort", 443)
    assert cloud.get("a.apps.test") in REFUSED and cloud.get("a.apps.test", "/", secure) == WEB
    assert [cloud.get("shop.test", "/", port) for port in (80, secure)] == [308, API]
    assert "is not served over HTTP" in cloud.result.warnings["Ingress/shop/web"] and not cloud.result.errors


@pytest.mark.parametrize("notes", [{}, {"service-exporter/strip-prefix": "nonsense"}], ids=["sound", "broken"])
def test_a_target_with_no_redirect_at_all_closes_only_http(monkeypatch, notes):
    target = target_named("f5")
    support = replace(target.support, features=target.support.features - {Feature.REDIRECT})
    monkeypatch.setattr(type(target), "support", support)
    paths = [("shop.test", "/", "web"), ("shop.test", CHALLENGE, "solver", "Exact"), ("plain.test", "/", "api")]
    before = Cloud("f5", ingress("shop/web", *paths, annotations=KEEPS_HTTP, tls=tls("shop.test")), sslRedirect=False)
    notes = {f"{NGINX}ssl-redirect": "true"} | notes
    web = ingress("shop/web", *paths, annotations=notes, tls=tls("shop.test"))
    cloud = Cloud("f5", web, before=before, sslRedirect=False)
    assert [cloud.get("shop.test", "/", port) for port in (80, 443)] == [503, WEB]
    assert (cloud.get("shop.test", CHALLENGE), cloud.get("plain.test")) == (SOLVER, API)
    is_broken = "service-exporter/strip-prefix" in notes
    assert cloud.result.errors if is_broken else "not served over HTTP" in cloud.result.warnings["Ingress/shop/web"]


@on_each
@pytest.mark.parametrize("named", ["a.shop.test", "*.shop.test"])
@pytest.mark.parametrize(
    "broader",
    [
        {"paths": [("*.test", "/", "other")]},
        {"paths": [(None, "/", "other"), (None, "/x", "other")]},
        {"paths": [], "defaultBackend": backend("other")},
    ],
    ids=["wildcard", "hostless", "default"],
)
def test_a_host_never_falls_to_another_namespace_on_another_port(target, named, broader):
    spec = {key: value for key, value in broader.items() if key != "paths"}
    other = ingress("blog/all", *broader["paths"], annotations=KEEPS_HTTP, tls=[{}], **spec)
    plain = ingress("shop/web", (named, "/", "web"))
    secure = ingress("shop/web", (named, "/", "web"), annotations=NO_HTTP, tls=tls(named))
    for own, has, lacks in ((plain, 80, 443), (secure, 443, 80)):
        cloud = Cloud(target, own, other, before=Cloud(target, own))
        assert cloud.get("a.shop.test", "/", has) == WEB and cloud.get("b.test", "/", lacks) == STRANGER
        for host in ("a.shop.test", "a.shop.test.", "A.shop.test:8443"):
            assert cloud.let_in(host, ["/", "/x"], lacks) == []
    with_default = Cloud(target, plain, other, before=Cloud(target, plain), defaultBackend="shop/api:80")
    assert with_default.get("a.shop.test", "/", 443) == API


@on_each
def test_a_strangers_solver_changes_nothing_else_for_a_host(target):
    own = ingress("shop/web", ("shop.test", "/", "web"))
    other = ingress("blog/all", ("shop.test", CHALLENGE, "other", "Exact"), (None, "/", "other"), tls=[{}])
    cloud = Cloud(target, own, other, before=Cloud(target, own))
    assert cloud.get("shop.test") == WEB and cloud.get("shop.test", "/", 443) in REFUSED


def while_held(target, objects, before):
    """A run that ends in a guard's hold makes its creates and updates, and deletes nothing."""
    after = planned(target, objects, before)
    by_id = {each.id: each for each in (*before.built.resources, *after.built.resources)}
    return replace(after, built=Built(tuple(by_id.values())))


@pytest.mark.parametrize("target", ["octavia", "alibaba"])
@pytest.mark.parametrize("staying", ["192.0.2.0/24", "2001:db8::/32"])
@pytest.mark.parametrize("notes", [{}, {"service-exporter/backends": "nonsense"}], ids=["sound", "broken"])
def test_a_range_that_a_service_removes_is_refused_during_a_hold(target, staying, notes):
    def admits(result, client):
        return STREAM_READERS[target](result, 80, client)

    before = planned(target, [load_balancer("shop/db", 30500, loadBalancerSourceRanges=[staying, "198.51.100.0/24"])])
    held = while_held(target, [load_balancer("shop/db", 30500, notes, loadBalancerSourceRanges=[staying])], before)
    assert admits(before, "198.51.100.7") and not admits(held, "198.51.100.7")
    assert bool(admits(held, INSIDER)) == (":" not in staying)


@pytest.mark.parametrize("target", STREAM_READERS)
def test_a_service_closes_during_a_hold(target):
    before = planned(target, [load_balancer("shop/db", 30500)])
    notes = {"service.beta.kubernetes.io/aws-load-balancer-security-groups": "sg-1"}
    held = while_held(target, [load_balancer("shop/db", 30500, notes)], before)
    assert (STREAM_READERS[target](before, 80), STREAM_READERS[target](held, 80)) == (30500, None)


@pytest.mark.parametrize("target", ["gce", "f5"])
@pytest.mark.parametrize("notes", [{}, {f"{NGINX}ssl-redirect": "nonsense"}], ids=["sound", "broken"])
def test_the_lists_that_an_ingress_narrows_apply_during_a_hold(target, notes):
    def listed(allowed, denied, **more):
        lists = {f"{NGINX}allowlist-source-range": allowed, f"{NGINX}denylist-source-range": denied}
        return [ingress("shop/web", ("shop.test", "/", "web"), annotations=lists | more), *APPS]

    before = planned(target, listed("192.0.2.0/24,198.51.100.0/24", "192.0.2.1"))
    held = while_held(target, listed("192.0.2.0/24", "192.0.2.1,192.0.2.2", **notes), before)
    assert bool(held.errors) == bool(notes)
    clients = ("198.51.100.7", "192.0.2.2", INSIDER)
    assert [READERS[target](held, "shop.test", "/", client=each) for each in clients] == [403, 403, WEB]
