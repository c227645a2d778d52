"""Operators' template blocks, and tenants' text in the files."""

import json
import random
import socket
import subprocess

import pytest

from exporter.errors import ExporterError
from exporter.haproxy.rendering import RenderOptions, render_balancer
from tests.agent.routes import metric
from tests.builders import PREFIX, ingress, node, service
from tests.rig.balancer import NODE, ingress_route, route, route_key, rule, tcp, write_files
from tests.rig.servers import eventually, fetch, throughout
from tests.sandbox import free_port

ALLOW_LIST = """
{% block backend %}
{{ super() }}
{% if attributes.allow is defined %}
    {% for network in attributes.allow %}
    acl allowed src -n {{ network }}
    {% endfor %}
    tcp-request content reject unless allowed
{% endif %}
{% endblock %}
"""
HEADERS = """
{% block backend %}{% if "note" in attributes %}
    http-request set-header X-Bare {{ attributes.note }}
    http-request set-header X-Quoted "<{{ attributes.note }}>"
{% endif %}{% endblock %}
"""
PIECES = ["\n", "\r", " ", "\t", '"', "'", "\\", "#", "$HOME", "${PATH}", "%[src]", "%", "{", "}", "-f", "if", ","]
PIECES += [")", "é", "\0", "\x85", "\u2028", "a", "b", "/", ";", "|", "\n    server extra 127.0.0.1:1", "\\x0a", "{{"]


def hostile(pick):
    return "".join(pick.choices(PIECES, k=pick.randint(0, 3)))


def test_each_block_takes_effect(rig):
    web, port = rig.app("web"), free_port()
    tuning = """
    {% block global %}set-var proc.site str(north){% endblock %}
    {% block defaults %}http-error status 503 content-type text/plain string resting{% endblock %}
    {% block frontend %}
    {% if frontend.mode == "http" %}http-request set-header X-Site %[var(proc.site)]:{{ frontend.port }}{% endif %}
    {% if attributes.closed %}tcp-request connection reject{% endif %}
    {% endblock %}
    """
    haproxy = rig.haproxy(
        rig.cluster() | route("web", web.port, attributes={"allow": ["127.0.0.1"], "colour": "red"}),
        route("empty", None) | route("db", web.port, listener=tcp(port), attributes={"closed": True}),
        templates=rig.templates(tuning=tuning, allow=ALLOW_LIST),
    )
    assert rig.get().headers["x-site"] == [f"north:{rig.http[1]}"]
    assert rig.get(source="127.0.8.8").name is None
    assert rig.get("empty.test").text == "resting"
    assert fetch(("127.0.0.1", port)).status is None
    assert haproxy.warnings == [
        "Service/shop/web in cluster a has attributes that no template uses, so they have no effect: 'colour'"
    ]


@pytest.mark.parametrize(
    "block",
    [
        "timeout server 300ms",
        "timeout server 300ms\n.if defined(PATH)\ncache own\ntotal-max-size 1\n.endif",
        "defaults own\ntimeout connect 3s\ntimeout client 1m\ntimeout server 300ms",
    ],
)
def test_the_defaults_block_reaches_every_backend_whatever_sections_it_starts(rig, block):
    with socket.create_server((NODE, 0)) as silent:
        port = silent.getsockname()[1]
        routes = route("plain", port) | route("listed", port, source_ranges=("127.0.0.0/8",))
        rig.haproxy(
            rig.cluster() | routes, templates=rig.templates(own=f"{{% block defaults %}}{block}{{% endblock %}}")
        )
        assert [rig.get(host).status for host in ("plain.test", "listed.test")] == [504, 504]


@pytest.mark.parametrize("counter", [0, 2])
def test_a_rate_limit_in_a_backend_still_counts_each_ingress_apart(live, counter):
    """As it did in the first release, which gave every Ingress a backend of its own."""
    limit = f"""
    {{% block backend %}}
    stick-table type ip size 1k expire 1m store http_req_cnt
    http-request track-sc{counter} src
    http-request deny deny_status 429 if {{ sc{counter}_http_req_cnt gt 2 }}
    {{% endblock %}}
    """
    apps = {"web": live.app("web").port}
    live.publish(live.cluster(), *(ingress_route(name, rule("web", f"{name}.test"), backends=apps) for name in "ab"))
    agent = live.agent("--templates", live.templates(limit=limit)).ready()
    assert (live.count(4, "a.test"), live.count(2, "b.test")) == ({"web": 2, 429: 2}, {"web": 2})
    eventually(lambda: metric(agent, "route_requests_total", object="Ingress/shop/a") == 4)


def test_each_cluster_applies_its_own_attributes_and_a_difference_is_reported(rig):
    values = rig.cluster("a") | rig.cluster("b")
    for cluster in "ab":
        values |= route("web", rig.app(cluster).port, cluster, shared=True, attributes={"note": cluster})
    haproxy = rig.haproxy(values, templates=rig.templates(headers=HEADERS))
    assert {(each.name, *each.headers["x-bare"]) for each in (rig.get() for _ in range(40))} == {("a", "a"), ("b", "b")}
    assert "other attributes than in cluster a" in haproxy.warnings[0]


def test_hostile_attributes_arrive_as_text_or_are_refused(rig):
    pick, web = random.Random(1), rig.app("web")
    notes = [*PIECES, *(hostile(pick) for _ in range(300)), [], {"a": 1}, None]
    routes = (route(f"web{number}", web.port, attributes={"note": note}) for number, note in enumerate(notes))
    rig.haproxy(rig.cluster(), *routes, templates=rig.templates(headers=HEADERS))
    accepted = 0
    for number, note in enumerate(notes):
        answer = rig.get(f"web{number}.test")
        if answer.status != 503:
            accepted += 1
            assert answer.headers["x-quoted"] == [f"<{note}>".encode().decode("latin-1")]
            assert answer.headers["x-bare"][0].strip() == note.strip().encode().decode("latin-1")
        assert answer.status == 503 or note not in ("\n", "-f", "if", "}", "")
    assert accepted > 100


@pytest.mark.parametrize("seed", range(5))
def test_hostile_objects_add_no_directive(rig, seed):
    pick, folder = random.Random(seed), rig.templates(headers=HEADERS)

    def render(text):
        objects = [node("one", NODE)]
        for number in range(60):
            notes = {
                "load-balancer-class": "edge",
                "load-balancer-dns-name": f"web{number}{text()}.test",
                "load-balancer-health-check-path": f"/{text()}",
                "custom-attrs": json.dumps({"note": text() or "x", text(): text()}),
            }
            objects.append(service(f"shop/web{number}", 30000 + number, notes))
            objects.append(ingress(f"shop/web{number}", (f"in{number}{text()}.test", f"/{text()}", f"web{number}")))
        return render_balancer(PREFIX, "edge", rig.plan(objects, errors=True).values, RenderOptions(folder))

    def directives(rendered):
        return {
            " ".join(line.split()[: 2 if "http-" in line else 1]) for line in rendered.files["haproxy.cfg"].split("\n")
        }

    rendered = render(lambda: hostile(pick) if pick.random() < 0.5 else "")
    subprocess.run(["haproxy", "-c", "-f", write_files(rig.folder / "out", rendered.files)], check=True)
    assert directives(rendered) == directives(render(lambda: ""))
    assert len(rendered.backends) > 30
    assert rendered.files["haproxy.cfg"].count("\n    server ") == sum(len(each.servers) for each in rendered.backends)
    entries = [line.split() for line in rendered.files["paths.map"].splitlines() if not line.startswith("#")]
    assert [len(entry) for entry in entries] == [2] * len(rendered.backends)
    assert all(warning.isprintable() for warning in rendered.warnings)


def test_a_route_that_haproxy_refuses_does_not_block_the_rest(live):
    web, other = live.app("web"), live.app("other")
    live.publish(live.cluster(), route("web", web.port, attributes={"allow": ["127.0.0.1"]}))
    agent = live.agent("--templates", live.templates(allow=ALLOW_LIST)).ready()
    junk = {"allow": ["127.0.0.0/99"]}
    live.publish(route("web", web.port, attributes=junk), route("new", other.port, attributes=junk))
    live.publish(route("flag", other.port, attributes={"allow": ["-f"]}), route("fine", other.port))
    live.until(lambda: live.get("fine.test").name == "other")
    assert (live.get().name, live.get(source="127.0.8.8").name) == ("web", None)
    assert (live.get("new.test").status, live.get("flag.test").status) == (503, 503)
    eventually(lambda: agent.warned("shop/web keeps its last good attributes: HAProxy refuses it"))
    live.publish(route("new", other.port))
    live.until(lambda: live.get("new.test").name == "other")
    # Its backend moves on, behind the last good allow-list.
    live.publish(route("web", live.app("moved").port, attributes={"allow": ["localhost"]}))
    live.until(lambda: live.get().name == "moved")
    assert live.get(source="127.0.8.8").name is None


def test_a_route_that_inherits_a_frontend_and_fails_in_it_does_not_block_the_rest(live):
    web, listener = live.app("web"), tcp(free_port())
    timeout = "{% block frontend %}{% if attributes.max %}timeout client {{ attributes.max }}{% endif %}{% endblock %}"
    for cluster, value in (("a", "5s"), ("b", "five")):
        shared = route("db", web.port, cluster, listener=listener, shared=True, attributes={"max": value})
        live.publish(live.cluster(cluster), shared)
    agent = live.agent("--templates", live.templates(tuning=timeout)).ready()
    live.consul.delete(route_key("db"))
    eventually(lambda: agent.warned("shop/db has no servers"))
    live.publish(route("new", web.port))
    live.until(lambda: live.get("new.test").name == "web")


def test_a_new_agent_whose_templates_fail_every_route_is_not_healthy(live):
    live.publish(live.cluster(), route("web", live.app("web").port))
    agent = live.agent("--templates", live.templates(tuning="{% block backend %}timeout servr 5m{% endblock %}"))
    eventually(lambda: "every route is refused" in agent.log)
    assert agent.get("/healthz").status == 503


def test_broken_templates_leave_the_last_good_ones_in_use(live):
    web = live.app("web")
    live.publish(live.cluster(), route("web", web.port, attributes={"note": "hello"}))
    options = ["--templates", live.templates(tuning=HEADERS)]
    agent = live.agent(*options).ready()
    live.templates(tuning="{% block backend %}no such keyword{% endblock %}")
    eventually(lambda: agent.warned("the last good templates stay in use"))
    agent.stop()
    agent = live.agent(*options).ready()
    live.publish(route("new", web.port))
    live.until(lambda: live.get("new.test").name == "web")
    throughout(lambda: live.get().headers["x-bare"] == ["hello"], 0.2)
    live.templates(tuning=HEADERS.replace("X-Bare", "X-New"))
    live.until(lambda: live.get().headers.get("x-new") == ["hello"])


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("{% block backends %}{% endblock %}", "there is no block backends"),
        ("timeout client 5s", "line 1: this is outside a block"),
        ("{% block global %}\n{% if %}{% endblock %}", "tuning.j2, line 2"),
        ("{% block global %}{{ 1 | nothing }}{% endblock %}", "No filter named 'nothing'"),
        ("{% block global %}maxconn {{ typo }}{% endblock %}", "block global of tuning.j2"),
    ],
)
def test_mistakes_in_a_template_are_named(rig, text, problem):
    with pytest.raises(ExporterError, match=problem):
        render_balancer(PREFIX, "edge", rig.cluster(), RenderOptions(rig.templates(tuning=text)))


def test_the_files_do_not_depend_on_the_order_of_keys_or_name_a_path(rig):
    values = rig.cluster("a") | rig.cluster("b") | route("web", 1, shared=True) | route("web", 2, "b", shared=True)
    files = render_balancer(PREFIX, "edge", values).files
    assert render_balancer(PREFIX, "edge", dict(reversed(values.items())) | {"other/key": "x"}).files == files
    assert " /" not in files["haproxy.cfg"]
