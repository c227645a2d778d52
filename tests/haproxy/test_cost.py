"""What an object, a cluster and a change cost a balancer."""

import random
import re
import weakref
from collections import Counter

import pytest

from exporter.haproxy import merge, reader, sections
from exporter.haproxy.certificates import Certificates
from exporter.haproxy.maps import slots_for
from exporter.haproxy.placement import Spares, ports_of
from exporter.haproxy.reader import Reader
from exporter.haproxy.rendering import Circumstances, Renderer, RenderOptions, render_balancer
from exporter.haproxy.templating import Overrides
from exporter.model.codec import encode
from exporter.model.features import client_lists
from exporter.model.route import Backend, Endpoint, Listener, Route
from tests.builders import PREFIX, ingress, messages, node, service
from tests.haproxy.random_routes import random_route
from tests.rig.balancer import group, ingress_route, route, route_key, rule, tcp, udp

NO_BLOCKS = Overrides({})
ONE_CERTIFICATE = Certificates(names=("default.pem",))


def renderer(overrides=NO_BLOCKS):
    kept = Renderer(Reader(PREFIX, "edge"), RenderOptions())
    return lambda values, **known: kept.render(values, overrides, ONE_CERTIFICATE, Circumstances(**known))


def size(rendered):
    return sum(map(len, rendered.files.values()))


def addresses(count):
    return [f"127.1.{n // 250}.{n % 250 + 1}" for n in range(count)]


def pods(*numbers):
    return {"web": {"group": None, "endpoints": tuple(Endpoint(address=f"127.2.0.{n}", port=80) for n in numbers)}}


def test_redirected_hosts_are_written_once(rig):
    def rendered(count):
        rules = [rule(f"web{n}", f"web{n}.test") for n in range(count)]
        fields = {"backends": {each.backend: 30000 for each in rules}, "redirect": tuple(each.host for each in rules)}
        return renderer()(rig.cluster() | ingress_route("web", *rules, protocols=("http", "https"), **fields))

    assert size(rendered(1500)) < 11 * size(rendered(150)) < 2_000_000


@pytest.mark.parametrize("protocol", ["http", "tcp", "udp"])
def test_source_ranges_are_written_once(rig, protocol):
    ranges = tuple(f"10.{n // 250}.{n % 250}.0/24" for n in range(3000))
    value = Route(
        version=1,
        kind="Service",
        namespace="shop",
        name="web",
        listeners=tuple(
            Listener(protocol=protocol, address="127.0.9.1", port=n, rules=(rule(f"p{n}", None),))
            for n in range(1001, 1301)
        ),
        backends={f"p{n}": Backend(service="shop/web", group="all", node_port=30000 + n) for n in range(1001, 1301)},
    )
    short, long = (
        renderer()(rig.cluster() | {route_key("web"): encode(value.model_copy(update={"filters": client_lists(some)}))})
        for some in (ranges[:1], ranges)
    )
    assert "".join(long.files.values()).count("10.3.3.0/24") == 1
    # Over all 300 ports, a range costs its own text and a few words around it.
    assert size(long) - size(short) < 3 * len("".join(ranges))


def test_a_large_balancer_picks_nodes_steadily_but_probes_all_for_a_local_service(rig):
    nodes, render = addresses(300), renderer()
    values = rig.cluster(nodes=nodes) | route("local", 29999, backend={"all_nodes": True})
    for number in range(400):
        values |= route(f"web{number}", 30000 + number)

    def servers(rendered):
        return {(name, server.address) for name, each in rendered.sections.items() for server in each.servers}

    before = servers(render(values))
    assert Counter(Counter(name for name, _ in before).values()) == {64: 400, 300: 1}
    assert len({address for name, address in before if "local" not in name}) == 300
    after = servers(render(values | group(*nodes[1:])))
    assert {address for _, address in before - after} == {nodes[0]}
    assert len(after - before) == len(before - after) - 1
    assert len(servers(render(values | rig.cluster(nodes=nodes, max_backends=2)))) == 400 * 2 + 300


def test_the_plan_counts_what_is_rendered_and_warns_before_it_is_too_large(rig):
    def planned(count, **spec):
        notes = {"load-balancer-class": "edge"}
        objects = [node(f"n{number}", address) for number, address in enumerate(addresses(500))]
        for n in range(count):
            objects.append(service(f"t{n}/web", 30000 + n, notes | {"load-balancer-dns-name": f"w{n}.test"}, **spec))
        objects += [ingress(f"t0/in{n}", (f"in{n}.test", "/", "web")) for n in range(5)]
        return rig.plan(objects)

    plan = planned(300)
    figures, rendered = plan.reviews["edge"].size, render_balancer(PREFIX, "edge", plan.values)
    assert figures["backends"] == len(rendered.sections) == 301
    assert figures["servers"] == sum(len(each.servers) for each in rendered.sections.values()) == 301 * 128
    assert not messages(plan, "warning")
    assert "endpoint-nodes" in messages(planned(400, externalTrafficPolicy="Local"), "warning")["Balancer/edge"]


def skeleton(rendered):
    return [line for line in rendered.files["haproxy.cfg"].splitlines() if not line.startswith("    server ")]


def test_ingresses_pods_and_weights_leave_the_skeleton_alone(rig):
    render = renderer()
    values = rig.cluster("a") | rig.cluster("b")
    for cluster in "ab":
        values |= ingress_route("web", rule("web"), cluster=cluster, backends=pods(1, 2))
        values |= route("db", 30001, cluster, listener=tcp(5432), shared=True)
    first = render(values)
    changes = [
        ingress_route("new", rule("web", "new.test"), backends=pods(1, 2), redirect=("new.test",)),
        ingress_route("web", rule("web", path="/moved"), backends=pods(2, 3)),
        ingress_route("web", rule("web"), backends=pods()),
        rig.cluster("b", weight=0),
    ]
    for change in changes:
        changed = render(values | change)
        assert skeleton(changed) == skeleton(first)
        assert changed.files != first.files


def test_a_shared_backend_has_the_pods_of_its_published_routes(rig):
    old = ingress_route("old", rule("web", "old.test"), backends=pods(1, 2))
    values = rig.cluster() | old | ingress_route("new", rule("web"), backends=pods(2, 3))
    for held, expected in (((), "123"), (old.keys(), "23")):
        (section,) = renderer()(values, held=held).sections.values()
        assert "".join(server.address[-1] for server in section.servers) == expected


@pytest.mark.parametrize(
    ("text", "backends"),
    [
        ("{{ route.namespace }}{{ backend.mode }}", 1),
        ("{{ route.name }}", 2),
        ("{{ backend['name'] }}", 2),
        ("x\nstick-table type ip size 1k store http_req_rate(10s)", 2),
        ("x\nhttp-request track-sc2 src table abusers", 2),
    ],
)
def test_a_block_that_tells_routes_apart_gets_a_backend_for_each(rig, text, backends):
    blocks = Overrides({"a.j2": f"{{% block backend %}}description {text}{{% endblock %}}"})
    values = rig.cluster()
    for name in ("one", "two"):
        values |= ingress_route(name, rule("web", f"{name}.test"), backends=pods(1))
    assert len(renderer(blocks)(values).sections) == backends


def test_a_large_balancer_has_one_connection_limit_and_the_operators_wins(rig):
    values = rig.cluster(nodes=addresses(2001)) | route("web", 30000)
    own = Overrides({"a.j2": "{% block global %}maxconn 5000{% endblock %}"})
    for blocks, limit in ((NO_BLOCKS, "100000"), (own, "5000")):
        assert re.findall(r"maxconn (\d+)", renderer(blocks)(values).files["haproxy.cfg"]) == [limit]


def test_one_changed_route_is_the_only_one_decoded_merged_and_rendered(rig, monkeypatch):
    render, values, calls = renderer(), rig.cluster(), Counter()
    for number in range(50):
        values |= route(f"web{number}", 30000 + number)
    render(values)

    def count(module, name):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *given, **named: calls.update([name]) or real(*given, **named))

    count(reader, "read_route")
    count(merge, "merge_site")
    count(sections, "render_template")
    render(values | route("web7", 31000))
    # The templates are those of its backend, its frontend and the file's head.
    assert calls == {"read_route": 1, "merge_site": 1, "render_template": 3}


def test_another_tenants_ports_stay_the_same_units_and_no_file_is_made_until_it_is_needed(rig, monkeypatch):
    render, values = renderer(), rig.cluster() | route("db", 30001, listener=tcp(5432)) | route("web", 30002)
    before = ports_of(render(values))
    monkeypatch.setattr(sections, "map_text", None)
    after = ports_of(render(values | route("new", 30003)), before)
    assert [name for name, unit in after.items() if unit is before[name]] == ["tcp:127.0.0.1:5432"]
    moved = ports_of(render(values | group("127.0.1.2")), after)["tcp:127.0.0.1:5432"]
    assert [server.address for section in moved.backends.values() for server in section.servers] == ["127.0.1.2"]


def test_the_reader_keeps_no_route_that_is_edited_or_deleted(rig):
    kept, values = Reader(PREFIX, "edge"), rig.cluster() | route("edited", 30001) | route("deleted", 30002)
    routes = [weakref.ref(source.route) for source in kept.read(values).sources]
    kept.read(rig.cluster() | route("edited", 30003))
    assert [each() for each in routes] == [None, None]


def test_a_relay_is_kept_through_an_edit_but_not_through_a_new_restriction(rig):
    """The revoker knows a stream's restrictions only by its backend."""
    render, values = renderer(), rig.cluster()
    spares = Spares(render(values), with_relays=True)

    def relay_for(**fields):
        sections = render(values | route("web", 30000, **fields)).sections
        spares.take(chosen := spares.choose(sections.values()), sections)
        return [spare for spare in chosen.values() if spare.is_relay]

    assert [] != relay_for() == relay_for(backend={"connect_timeout": 9}) != relay_for(source_ranges=("10.0.0.0/8",))


@pytest.mark.parametrize("seed", range(4))
def test_rendering_change_by_change_equals_rendering_afresh(rig, seed):
    pick, render = random.Random(seed), renderer()
    apps = {"web": 30001, "api": 30002, "gone": None, "secure": 30003}
    policy = {"ssl_redirect": True, "isolates_hosts": True}
    values = rig.cluster("a", **policy) | rig.cluster("b")
    for _ in range(150):
        routes, cluster = [key for key in values if "/routes/" in key], pick.choice("ab")
        listener = pick.choice([tcp, udp])(pick.choice([5000, *rig.https[1:]]))
        match pick.randrange(10):
            case 0:
                settings = {"weight": pick.choice([0, 1, 5]), "address": pick.choice(["127.0.0.1"] * 4 + ["127.0.0.2"])}
                values |= rig.cluster(cluster, addresses(pick.randrange(3)), **settings, **pick.choice([policy, {}]))
            case 1:
                values |= route("db", 30004, cluster, listener=listener, shared=pick.random() < 0.7)
            case 2 | 3 | 4:
                values.pop(pick.choice([key for key in values if not key.endswith("/a/config")] or [""]), None)
            case _:
                values |= random_route(pick, apps)
        known = {"held": [key for key in routes if pick.random() < 0.1]}
        known["refused"] = {key: "no" for key in routes if pick.random() < 0.05}
        kept, fresh = render(values, **known), renderer()(values, **known)
        for name in ("files", "warnings", "shares", "owners", "sockets", "closed"):
            assert getattr(kept, name) == getattr(fresh, name), name
        assert kept.tls_hosts.keys() == fresh.tls_hosts.keys()


def test_slots_give_each_backend_its_share():
    pick = random.Random(1)
    for _ in range(200):
        shares = {f"b{n}": pick.choice([1, 7, 100, 100, 1000]) for n in range(pick.randint(1, 12))}
        slots, got = slots_for(list(shares.items())), Counter()
        for slot in slots:
            first, second, odds = (slot if ";" in slot else f"{slot};{slot};0").split(";")
            got[first] += int(odds) / 10_000 / len(slots)
            got[second] += (1 - int(odds) / 10_000) / len(slots)
        assert got == pytest.approx({name: share / sum(shares.values()) for name, share in shares.items()}, abs=1e-4)
