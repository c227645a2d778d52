"""The annotations that we implement, under our prefix and ingress-nginx's."""

import pytest

from exporter.model.annotations import NGINX, OURS
from exporter.model.route_versions import route_version
from exporter.model.routes import Cookie
from tests.builders import NOW, backend, endpoint_slice, ingress, messages, plan_for, service
from tests.plan.routing import NODES, only_backend, plan_edge, routes

WEB, NEXT = service("shop/web", 30080, exported=False), service("shop/next", 30081, exported=False)
OWNER = "Ingress/shop/front"
TLS = [{"hosts": ["a.test"]}]
CHALLENGE = "/.well-known/acme-challenge/token"
ROOT = ("a.test", "/", "web")


def annotated(notes, prefix=NGINX):
    return {prefix + name: value for name, value in notes.items()}


def planned(notes, *paths, prefix=NGINX, **spec):
    return plan_edge([WEB, NEXT, ingress("shop/front", *paths or [ROOT], annotations=annotated(notes, prefix), **spec)])


def listeners(plan, name="front"):
    return {each.protocol: each for each in routes(plan)[name].listeners}


def test_our_prefix_and_ingress_nginx_s_give_one_route():
    notes = {
        "allowlist-source-range": "10.0.0.0/8, 192.0.2.7,2001:db8::/32",
        "denylist-source-range": "10.1.0.0/16",
        "ssl-redirect": "true",
        "backend-protocol": "GRPCS",
        "proxy-connect-timeout": "3",
        "proxy-read-timeout": "600",
        "affinity": "cookie",
        "session-cookie-name": "route",
        "session-cookie-max-age": "172800",
    }
    plan = planned(notes, tls=TLS)
    assert plan.values == planned(notes, prefix=OURS, tls=TLS).values
    route, web = routes(plan)["front"], only_backend(plan, "front")
    assert route.source_ranges == ("10.0.0.0/8", "192.0.2.7/32", "2001:db8::/32")
    assert route.denied_ranges == ("10.1.0.0/16",)
    assert listeners(plan)["http"].redirect_hosts == ("a.test",)
    assert (web.tls, web.http2, web.connect_timeout, web.read_timeout) == (True, True, 3, 600)
    assert web.cookie == Cookie(name="route", max_age=172800)
    assert "backends: pods" in messages(plan, "warning")[OWNER]


def test_a_cookie_pins_a_pod_without_a_warning():
    pods = [service("shop/web", 30080, {f"{OURS}backends": "pods"}, exported=False)]
    pods.append(endpoint_slice("shop/web", 8080, "10.1.0.1"))
    plan = plan_edge([*pods, ingress("shop/front", ROOT, annotations=annotated({"affinity": "cookie"}))])
    assert only_backend(plan, "front").cookie == Cookie(name="INGRESSCOOKIE")
    assert not plan.findings


@pytest.mark.parametrize(
    "notes",
    [
        {"whitelist-source-range": "0.0.0.0/0,::/0"},
        {"ssl-redirect": "false", "force-ssl-redirect": "false", "ssl-passthrough": "false", "canary": "false"},
        {"backend-protocol": "http", "use-regex": "true", "rewrite-target": "/"},
    ],
)
def test_values_that_ask_for_nothing_change_no_byte(notes):
    plan = planned(notes, tls=TLS)
    assert (plan.values, list(plan.findings)) == (planned({}, tls=TLS).values, [])


def test_an_allow_list_needs_no_new_agent():
    assert route_version(routes(planned({"whitelist-source-range": "10.0.0.0/8"}))["front"]) == 1


@pytest.mark.parametrize(
    ("notes", "seconds", "warns"),
    [
        ({"proxy-read-timeout": " 600s "}, 600, False),
        ({"proxy-read-timeout": "5", "proxy-send-timeout": "900"}, 900, False),
        ({"proxy-send-timeout": "5"}, None, False),
        ({"proxy-read-timeout": "604800"}, 86400, True),
        ({"proxy-read-timeout": "10m"}, None, True),
        ({"proxy-read-timeout": "0"}, None, True),
    ],
)
def test_timeouts(notes, seconds, warns):
    plan = planned(notes)
    assert (only_backend(plan, "front").read_timeout, bool(plan.findings)) == (seconds, warns)


@pytest.mark.parametrize(
    "notes", [{"backend-protocol": "FCGI"}, {"ssl-passthrough": "yes"}, {"canary": "true", "canary-weight": "101"}]
)
def test_a_value_that_cannot_be_served_is_an_error(notes):
    plan = planned(notes)
    assert not plan.routes
    assert list(notes)[-1] in messages(plan)[OWNER]


def test_force_ssl_redirect_needs_no_tls_entry_and_serves_nothing_over_http():
    found = listeners(planned({"force-ssl-redirect": "true"}, ROOT, ("", "/", "next")))
    assert found["http"].redirect_hosts == ("a.test",)
    assert [(rule.host, rule.blocked) for rule in found["http"].rules] == [("a.test", False), (None, True)]
    assert [(rule.host, rule.blocked) for rule in found["https"].rules] == [("a.test", False), (None, False)]


def test_a_balancer_that_stands_in_for_ingress_nginx_says_that_it_does_not_redirect_by_default():
    objects = [*NODES, WEB, ingress("shop/front", ROOT, tls=TLS, ingressClassName="nginx")]
    plan = plan_for(objects, balancers={"nginx": {"address": "192.0.2.1"}}, now=NOW)
    assert "served over HTTP too" in messages(plan, "warning")[OWNER]


@pytest.mark.parametrize(
    ("path", "target", "expected"),
    [
        ("/x(/|$)(.*)", "/$2", ("/x", "prefix", True)),
        ("/a/v1.0(/|$)(.*)", "/$2", ("/a/v1.0", "prefix", True)),
        (r"/v1\.0/(.*)", "/$1", ("/v1.0", "prefix", True)),
        ("/x/?(.*)", "/$1", ("/x", "prefix", True)),
        ("/x(/.*)?$", "$1", ("/x", "prefix", True)),
        ("/(.*)", "/$1", ("/", "prefix", False)),
        ("/?(.*)", "/$1", ("/", "prefix", False)),
        ("/()(.*)", "/$2", ("/", "prefix", False)),
        ("/x(/|$)(.*)", "/x/$2", ("/x", "prefix", False)),
        ("/x(/|$)(.*)", None, ("/x", "prefix", False)),
        ("/x/.*", None, ("/x", "prefix", False)),
        ("/x/*", None, ("/x", "prefix", False)),
        ("/x$", None, ("/x", "exact", False)),
        ("/x$", "/", ("/x", "exact", True)),
        (CHALLENGE, "/$2", (CHALLENGE, "prefix", False)),
    ],
)
def test_the_spellings_of_a_prefix(path, target, expected):
    notes = {"rewrite-target": target} if target else {"use-regex": "true"}
    plan = planned(notes, ("a.test", path, "web", "ImplementationSpecific"))
    (rule,) = listeners(plan)["http"].rules
    assert ((rule.path, rule.match, rule.strip_prefix), rule.blocked, list(plan.findings)) == (expected, False, [])


@pytest.mark.parametrize(
    ("path", "target", "closed"),
    [
        ("/orders/[0-9]+/(.*)", "", "/orders"),
        ("/api(/v1|/v2)", "", "/api"),
        (r"/img/.*\.png", "", "/img"),
        ("/x(/|$)(.*)", "/public/$2", "/x"),
        ("/x(/|$)(.*)", "/$1", "/x"),
        ("/x", "/index.html", "/x"),
        ("/(a|b)", "", None),
    ],
)
def test_any_other_regular_expression_or_rewrite_is_refused_and_the_other_paths_go_ahead(path, target, closed):
    notes = {"use-regex": "true", "rewrite-target": target}
    plan = planned(notes, ("a.test", path, "next"), ("b.test", CHALLENGE, "web"))
    assert {r.path: r.blocked for r in listeners(plan)["http"].rules} == {CHALLENGE: False} | (
        {closed: True} if closed else {}
    )
    assert "is not served" in messages(plan)[OWNER]


def test_a_refused_path_with_an_allow_list_closes_as_much_as_it_may_have_covered():
    plan = planned(
        {"use-regex": "true", "allowlist-source-range": "10.0.0.0/8"},
        ("a.test", "/(a|b)", "web"),
        ("a.test", "/c", "web"),
    )
    assert {r.path: r.blocked for r in listeners(plan)["http"].rules} == {"/": True, "/c": False}


@pytest.mark.parametrize("target", ["/", "/$2"])
def test_a_target_that_drops_the_path_strips_the_prefix_and_says_how_that_differs(target):
    plan = planned({"rewrite-target": target}, ("a.test", "/x", "web"))
    assert listeners(plan)["http"].rules[0].strip_prefix
    assert "only the prefix is stripped" in messages(plan, "warning")[OWNER]


def test_our_own_strip_prefix_spares_the_root_and_a_challenge():
    plan = planned({"strip-prefix": "true"}, ROOT, ("a.test", "/x/", "web"), ("a.test", CHALLENGE, "next"), prefix=OURS)
    assert [rule.path for rule in listeners(plan)["http"].rules if rule.strip_prefix] == ["/x"]


def test_passthrough_takes_the_whole_host_redirects_http_and_leaves_a_solver_plain():
    notes = {"ssl-passthrough": "true", "backend-protocol": "HTTPS", "force-ssl-redirect": "true"}
    plan = planned(notes, ROOT, ("a.test", CHALLENGE, "next", "Exact"), tls=TLS, defaultBackend=backend("web"))
    found, backends = listeners(plan), routes(plan)["front"].backends
    assert [(rule.host, rule.path, rule.passthrough) for rule in found["https"].rules] == [("a.test", "/", True)]
    assert found["http"].redirect_hosts == ("a.test",)
    assert {rule.path: backends[rule.backend].node_port for rule in found["http"].rules} == {
        CHALLENGE: 30081,
        "/": None,
    }
    assert not any(each.tls for each in backends.values())
    assert not plan.findings


@pytest.mark.parametrize("path", [("a.test", "/only", "web"), ("", "/", "web")])
def test_passthrough_cannot_keep_to_a_path_or_do_without_a_host(path):
    plan = planned({"ssl-passthrough": "true"}, path)
    assert all(rule.blocked for each in listeners(plan).values() for rule in each.rules)
    assert "needs a host" in messages(plan)[OWNER]


def canary(notes, path="/", ref="shop/a-canary"):
    return ingress(ref, ("a.test", path, "next"), annotations=annotated(notes), created=2000)


@pytest.mark.parametrize(
    ("notes", "percent"),
    [
        ({"canary": "true"}, 0),
        ({"canary": "true", "canary-weight": "20"}, 20),
        ({"canary-weight": "20"}, 20),
        ({"canary": "true", "canary-weight": "19", "canary-weight-total": "1000"}, 1),
        ({"canary": "true", "canary-by-header": "x-canary"}, 0),
        ({"canary": "true", "canary-weight": "20", "auth-url": "https://login.test"}, 0),
    ],
)
def test_an_older_canary_takes_only_its_share(notes, percent):
    plan = plan_edge([WEB, NEXT, canary(notes), ingress("shop/front", ROOT, created=2001)])
    assert [rule.canary for rule in listeners(plan, "a-canary")["http"].rules] == [percent]
    assert [rule.canary for rule in listeners(plan)["http"].rules] == [None]
    assert OWNER not in messages(plan)


def test_a_canary_reads_its_path_and_reaches_its_backend_as_its_main_ingress_does():
    path = "/x(/|$)(.*)"
    notes = annotated({"rewrite-target": "/$2", "backend-protocol": "HTTPS", "proxy-read-timeout": "600"})
    main = ingress("shop/front", ("a.test", path, "web"), annotations=notes, tls=TLS)
    plan = plan_edge([WEB, NEXT, main, canary({"canary": "true", "canary-weight": "5"}, path)])
    assert {each.protocol: each.rules[0].path for each in routes(plan)["a-canary"].listeners} == {
        "http": "/x",
        "https": "/x",
    }
    assert (only_backend(plan, "a-canary").tls, only_backend(plan, "a-canary").read_timeout) == (True, 600)
    assert not plan.findings


def test_a_canary_of_another_namespace_has_no_main_ingress():
    stranger = [canary({"canary": "true", "canary-weight": "100"}, ref="other/c"), service("other/next", 30082)]
    plan = plan_edge([WEB, ingress("shop/front", ROOT), *stranger])
    assert "no other Ingress of its namespace" in messages(plan, "warning")["Ingress/other/c"]
    assert OWNER not in messages(plan)


def test_a_tls_host_under_a_wildcard_keeps_its_paths_while_a_solver_is_in_place():
    plan = planned({}, ("*.test", "/", "web"), ("a.test", CHALLENGE, "next", "Exact"), tls=TLS)
    assert {(rule.host, rule.path) for rule in listeners(plan)["https"].rules} == {
        ("a.test", "/"),
        ("a.test", CHALLENGE),
    }
