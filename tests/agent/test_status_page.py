"""What the status page says, and that its shares are those of real traffic."""

import re
from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest

from exporter.agent.health import LiveBackend, LiveCertificate, LiveHealth, LiveRoute, LiveServer, fetch_health, percent
from exporter.agent.status_page import status_page
from exporter.haproxy.rendering import RenderOptions, render_balancer
from exporter.model.features import Redirect
from exporter.model.route import HealthCheck, WeightedBackend
from exporter.report.diagnosis import explain_traffic, parse_question
from exporter.report.routes import RouteFilter, route_rows, served_balancers
from tests.builders import PREFIX, ingress, node, service
from tests.rig import gateways
from tests.rig.balancer import NODE, ingress_route, route, rule, udp
from tests.rig.page import Page
from tests.rig.servers import UdpApp, ask_udp, eventually, fetch
from tests.sandbox import free_port

NOW = datetime(2030, 1, 1, tzinfo=UTC)
REFUSED = "0 of 1 servers pass TCP connect: connection refused"


def shares_in(row):
    return [float(share) / 100 for share in re.findall(r"([\d.]+)% ", row.text)]


def test_the_shares_on_the_page_and_in_the_commands_are_those_of_real_traffic(live):
    clusters = {"a": 256, "b": 128, "c": 1}
    apps, dead = {name: live.app(name).port for name in clusters}, free_port()
    values = {}
    for name, weight in clusters.items():
        backends = {"web": apps[name], "api": dead if name == "a" else apps[name], "old": dead}
        rules = [rule(key, f"{key}.test") for key in backends]
        values |= live.cluster(name, weight=weight) | ingress_route("site", *rules, cluster=name, backends=backends)
    ports = {"blind": free_port(), "half": free_port(), "sticky": free_port()}
    for name in "ac":
        server = live.serve(UdpApp(name, NODE, free_port())).server_address[1]
        checks = {"blind": dead, "half": dead if name == "a" else apps[name], "sticky": apps[name]}
        for key, port in ports.items():
            backend = {"check": HealthCheck(port=checks[key]), "affinity": 60 if key == "sticky" else None}
            values |= route(key, server, name, listener=udp(port), backend=backend, shared=True)
    door = gateways.listener()
    live_one, other = (gateways.backend(live.app(name)) for name in ("one", "other"))
    backends = {"one": live_one, "dead": other.model_copy(update={"node_port": dead}), "bad": gateways.INVALID}
    rules = [
        gateways.rule("dead", "/lost", others=(WeightedBackend(backend="one"),)),
        gateways.rule("one", "/kept", weight=3, others=(WeightedBackend(backend="dead"),)),
        gateways.rule("one", "/bad", weight=3, others=(WeightedBackend(backend="bad"),)),
        gateways.rule("bad", "/away", Redirect(scheme="https")),
    ]
    values |= gateways.gateway(door) | gateways.attached("shop/split", door, *rules, backends=backends)
    live.publish(values)
    agent = live.agent().ready()

    def settled():
        health = fetch_health(f"127.0.0.1:{agent.port}")
        servers = [server for served in health.routes for backend in served.backends for server in backend.servers]
        return sum(server.failure == "connection refused" and server.state == "down" for server in servers) == 8

    eventually(settled, 60)
    eventually(lambda: {ask_udp(("127.0.0.1", ports["half"])) for _ in range(5)} == {"c"})
    page = Page(agent.get("/").text)
    fleet = served_balancers(PREFIX, values, [fetch_health(f"127.0.0.1:{agent.port}")])
    rows = route_rows(fleet, RouteFilter())

    def check(row, listed, answers, names, within):
        seen = [answers[name] / answers.total() for name in names]
        assert shares_in(row) == pytest.approx(seen, abs=within)
        assert shares_in(row) == pytest.approx([backend["share"] for backend in listed["backends"]], abs=0.005)

    for host, state in (("web.test", "up"), ("api.test", "degraded"), ("old.test", "down")):
        [listed] = [row for row in rows if row["host"] == host]
        check(page.route(host), listed, live.count(300 if state == "up" else 100, host), "abc", 0.14)
        assert page.route(host).state == state
    assert shares_in(page.route("api.test")) == [0, 0.992, 0.008]

    # nginx takes turns, so a whole round shows even the smallest share.
    for key, datagrams in (("blind", 514), ("half", 10)):
        [listed] = [row for row in rows if row["port"] == ports[key]]
        answers = Counter(ask_udp(("127.0.0.1", ports[key]), f"127.0.5.{1 + n % 200}") for n in range(datagrams))
        check(page.route(f"127.0.0.1:{ports[key]} "), listed, answers, "ac", 0.003)
    assert shares_in(page.route(f"127.0.0.1:{ports['blind']} ")) == [0.996, 0.004]
    assert shares_in(page.route(f"127.0.0.1:{ports['sticky']} ")) == [0.95, 0.05]  # a hash ring has coarser weights

    divided = ("/lost", 0.5, 503, "50%"), ("/kept", 0.75, 503, "25%"), ("/bad", 0.75, 500, "25%")
    for path, answer, status, failing in divided:
        answers = live.count(200, where=gateways.place(door), path=path)
        assert answers.keys() == {"one", status} and answers["one"] / 200 == pytest.approx(answer, abs=0.18)
        assert f"{door.port}{path} {failing} of its traffic fails" in page.text
    assert fetch(gateways.place(door), "web.test", "/away").status == 302
    assert [row.state for row in page.items["routes"] if "/away redirected" in row.text] == ["up"]

    def explained(url):
        return "\n".join(line for line, _ in explain_traffic(parse_question(url), fleet))

    assert "cluster a (0%)" in explained("api.test") and "cluster b (99.2%)" in explained("api.test")
    assert "50% of its traffic fails" in explained(f"http://{gateways.ADDRESS}:{door.port}/lost")
    blind = explained(f"udp://127.0.0.1:{ports['blind']}")
    assert "cluster c (0.4%)" in blind and "Fails" not in blind

    worst, *others = page.items["problems"]
    assert (worst.state, worst.text) == ("down", f"old.test a, b, c: {REFUSED} Ingress/shop/site")
    assert worst.links == ["#q=old.test", "#q=Ingress%2Fshop%2Fsite"]
    assert [problem.state for problem in others] == ["degraded"] * 6
    assert page.items["routes"][0] is page.route("old.test")


def page_for(rig, *values, down=(), tls=(), text="connection refused"):
    """As if the checks had failed for the Services in `down`, each with its cluster."""
    values = {key: value for some in values for key, value in some.items()}
    rendered, routes = render_balancer(PREFIX, "edge", values, RenderOptions(certificates=rig.certificates())), {}
    for use in rendered.backends:
        source, fails = use.source, (use.backend.service, use.source.cluster) in down
        servers = [LiveServer("n", "n", "down" if fails else "up", text if fails else None)]
        live = LiveRoute(source.route.object, source.cluster, source.key, False, None, [], [], not source.config.weight)
        backend = LiveBackend(use.key, use.name, use.backend.service, 1, "TCP connect", servers)
        routes.setdefault(source.key, live).backends.append(backend)
    warnings = [*rendered.warnings, *filter(None, (host.warning for host in tls))]
    health = LiveHealth("edge", True, None, warnings, [], list(routes.values()), list(tls))
    return Page(status_page(health, rendered, NOW).text)


def test_a_fault_is_said_once_and_a_drain_is_no_fault(rig):
    values = [rig.cluster("a"), rig.cluster("b", weight=0)]
    for cluster in "ab":
        values.append(
            ingress_route("two", rule("x", "x.test"), rule("x", "y.test"), cluster=cluster, backends={"x": 1})
        )
        values.append(ingress_route("well", rule("w", "well.test"), cluster=cluster, backends={"w": 2}))
    values.append(ingress_route("only", rule("o", "only.test"), cluster="b", backends={"o": 3}))
    values.append(ingress_route("shut", rule("o", "shut.test", "/admin", blocked=True), backends={"o": 3}))
    page = page_for(rig, *values, down={("shop/x", "a"), ("shop/w", "b")})
    assert page.said("problems") == [
        ("down", "shut.test/admin closed, because it asks for a restriction that is not enforced Ingress/shop/shut"),
        ("down", f"x.test, y.test a: {REFUSED}; b: drained, so it takes no traffic Ingress/shop/two"),
    ]
    assert "Drained: b" in page.text
    assert (page.route("well.test").state, shares_in(page.route("well.test"))) == ("up", [1, 0])
    assert page.route("only.test").text.endswith("b 100% 1 of 1 servers up drained, but no other cluster serves it")


def test_a_host_whose_login_is_down_is_down(rig):
    asks = {"nginx.ingress.kubernetes.io/auth-url": "http://login.shop.svc/check"}
    objects = [
        node("n1", NODE),
        service("shop/web", 30080, exported=False),
        service("shop/login", 30081, exported=False),
    ]
    plan = rig.plan([*objects, ingress("shop/site", ("web.test", "/", "web"), annotations=asks)], clusterId="a")
    assert page_for(rig, plan.values).route("web.test").state == "up"
    page = page_for(rig, plan.values, down={("shop/login", "a")})
    assert ("down", f"web.test a: its login shop/login fails: {REFUSED} Ingress/shop/site") in page.said("problems")


def test_certificates_come_by_expiry_and_their_faults_mark_their_routes(rig):
    days = {"a.test": 90, "b.test": 3, "c.test": None, "d.test": 30}
    tls = [
        LiveCertificate(host, ["Ingress/shop/site"], "tls", NOW + timedelta(left), None)
        if left
        else LiveCertificate(host, ["Ingress/shop/site"], None, None, "has no certificate")
        for host, left in days.items()
    ]
    rules = [rule("web", host) for host in days]
    site = ingress_route("site", *rules, protocols=("http", "https"), redirect=days, backends={"web": 1})
    page = page_for(rig, rig.cluster(), site, gateways.gateway(gateways.listener(443, "g.test", "https")), tls=tls)
    assert [text.split()[0] for _, text in page.said("certificates")] == [f"{name}.test" for name in "cgbda"]
    assert [(state, text[0]) for state, text in page.said("routes")] == [
        ("down", "c"),
        ("degraded", "b"),
        ("up", "a"),
        ("up", "d"),
    ]
    assert page.said("problems") == [
        ("down", "c.test has no certificate Ingress/shop/site"),
        ("down", "g.test has no usable certificate Gateway/infra/edge"),
        ("degraded", "b.test has a certificate that expires on 2030-01-04 Ingress/shop/site"),
    ]
    assert ("a", {"href": "#certificates"}) in page.tags


def test_the_page_keeps_tenants_text_as_text_and_needs_nothing_from_outside(rig):
    door = gateways.listener()

    def page_with(text):
        matching = gateways.rule("bad", headers={"X-Any": text})
        values = [rig.cluster(), route("web", 1), gateways.gateway(door)]
        values.append(gateways.attached("shop/any", door, matching, backends={"bad": gateways.INVALID}))
        tls = [LiveCertificate(text, [text], text, None, text)]
        return page_for(rig, *values, down={("shop/web", "a")}, tls=tls, text=text)

    hostile = """"'></title></script><img src=x onerror=alert(1)>{{ 7 * 7 }}&amp;"""
    plain, page = page_with("plain"), page_with(hostile)
    assert [(tag, *names) for tag, names in page.tags] == [(tag, *names) for tag, names in plain.tags]
    assert page.text == plain.text.replace("'plain'", repr(hostile)).replace("plain", hostile)
    links = {attributes.get(name) or "#" for _, attributes in page.tags for name in ("src", "href")}
    assert {link for link in links if link[0] != "#"} == {"data:,", "health.json", "status", "metrics"}


def test_only_nothing_is_0_percent_and_only_everything_is_100():
    shares = [0, 1e-5, 1 / 257, 0.5, 256 / 257, 1 - 1e-5, 0.1 + 0.2 + 0.7]
    assert list(map(percent, shares)) == ["0%", "<0.1%", "0.4%", "50%", "99.6%", ">99.9%", "100%"]
