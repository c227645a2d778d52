"""What the agent serves while Consul shows a change half made. The clock is an argument."""

import itertools
import random
from dataclasses import replace

import pytest

from exporter.agent.last_good import LastGood, Selection
from exporter.haproxy.reader import Reader
from exporter.model.published import as_retired, standings
from tests.builders import PREFIX, endpoint_slice, ingress, service
from tests.rig.balancer import ROOT, group, ingress_route, route, route_key, rule

WEB = route_key("web")


@pytest.fixture
def see():
    memory = LastGood(Reader(PREFIX, "edge"), grace=600, settle=3, served=Selection())

    def see(values, now, outdated=()):
        memory.served = memory.choose(values, now, outdated)
        return memory.served

    return see


def without(values, *keys):
    return {key: value for key, value in values.items() if key not in keys}


def test_a_deleted_route_goes_after_a_short_pause(rig, see):
    see(rig.cluster() | route("web", 1), 1)
    assert see(rig.cluster(), 10).review_at == 13
    assert see(rig.cluster(), 13).values == rig.cluster()
    see(rig.cluster() | route("web", 1), 14)
    assert see(rig.cluster(), 20).review_at == 23


def on_host(name, host, path="/", **fields):
    return ingress_route(name, rule("web", host, path), backends={"web": 1}, **fields)


@pytest.mark.parametrize("seconds_early", [10, 0, -1])
@pytest.mark.parametrize(
    ("old", "new", "makes_way"),
    [
        (on_host("old", "a.test", "/api"), on_host("new", "a.test"), True),
        (on_host("old", "a.test"), on_host("new", "*.test"), True),
        (on_host("old", None), on_host("new", "a.test"), True),
        (on_host("old", "a.test"), on_host("new", "b.test"), False),
        (on_host("old", "a.test", "/api"), on_host("new", "a.test", namespace="blog"), False),
        (on_host("old", "a.test", "/api"), on_host("new", "a.test", cluster="b"), False),
        (on_host("old", "a.test", "/admin", source_ranges=("10.0.0.0/8",)), on_host("new", "a.test"), False),
    ],
)
def test_a_deleted_route_makes_way_at_once_for_a_new_one_on_its_host(rig, see, old, new, makes_way, seconds_early):
    rest = rig.cluster("a") | rig.cluster("b")
    see(rest | old, 1)
    if seconds_early > 0:
        see(rest | old | new, 100 - seconds_early)
    elif seconds_early < 0:
        see(rest, 100 + seconds_early)
    assert see(rest | new, 100).values == rest | new | ({} if makes_way else old)


@pytest.mark.parametrize("arrives", [1, 50])
def test_a_route_that_is_not_new_hastens_no_deletion(rig, see, arrives):
    old, other = on_host("old", "a.test", "/api"), on_host("other", "a.test")
    see(rig.cluster() | old | (other if arrives == 1 else {}), 1)
    see(rig.cluster() | old | other, arrives)
    assert see(rig.cluster() | other, 2 if arrives == 1 else 100).values == rig.cluster() | old | other


def test_a_vanished_cluster_keeps_its_routes_beside_a_new_one(rig, see):
    old, new = on_host("old", "a.test", "/api"), on_host("new", "a.test")
    see(rig.cluster("a") | rig.cluster("b") | old, 1)
    see(rig.cluster("b"), 2)
    assert see(rig.cluster("a") | rig.cluster("b") | new, 3).values.items() >= (old | new).items()


def test_a_stream_of_deletions_cannot_hold_a_route_for_ever(rig, see):
    values = rig.cluster() | {key: value for n in range(40) for key, value in route(f"web{n}", n + 1).items()}
    see(values, 1)
    for number in range(40):
        del values[route_key(f"web{number}")]
        choice = see(values, 10 + number)
    assert route_key("web0") not in choice.values
    assert route_key("web39") in choice.values


@pytest.mark.parametrize("order", list(itertools.permutations(["config", "groups/all", "routes/service/shop/web"])))
def test_a_cluster_vanishes_in_any_order(rig, see, order):
    everything = rig.cluster("a") | route("web", 1) | rig.cluster("b")
    values = dict(everything)
    see(everything, 1)
    for second, key in enumerate(order, start=10):
        del values[f"{ROOT}a/{key}"]
        assert see(values, second).values == everything
    assert see(values, 600).values == everything
    assert see(values, 613).values == rig.cluster("b")


def test_an_empty_consul_is_written_back_one_key_at_a_time(rig, see):
    everything = rig.cluster() | route("web", 1)
    see(everything, 1)
    see({}, 2)
    assert see({}, 100_000).values == everything
    see(rig.cluster(), 100_001)
    assert see(rig.cluster(), 100_500).values == everything
    assert see(rig.cluster(), 100_602).values == rig.cluster()


def test_a_route_waits_for_its_group(rig, see):
    old, new = route("web", 1), route("web", 1, backend={"group": "new"})
    see(rig.cluster() | old, 1)
    values = without(rig.cluster(), f"{ROOT}a/groups/all") | new
    see(values, 2)
    assert see(values, 5000).values == rig.cluster() | old
    values |= group("127.0.1.9", name="new")
    assert see(values, 5001).values[WEB] == new[WEB]


def test_published_routes_keep_their_missing_config(rig, see):
    everything = rig.cluster() | route("web", 1)
    see(everything, 1)
    for now in (2, 5000):
        assert see(without(everything, f"{ROOT}a/config"), now).values == everything


def test_an_old_form_loses_its_servers_when_its_node_port_is_reused(rig, see):
    see(rig.cluster() | route("web", 30001), 1)
    assert not see(rig.cluster() | {WEB: "junk"} | rig.cluster("b") | route("other", 30001, "b"), 2).refused
    choice = see(rig.cluster() | {WEB: "junk"} | route("other", 30001), 3)
    assert choice.refused == {WEB: "its node port 30001 now belongs to 'shop/other'"}


def test_a_kept_route_loses_a_pod_that_another_namespace_now_has(rig, see):
    def on_pod(namespace):
        pod = endpoint_slice(f"{namespace}/web", 8080, "127.0.1.5")
        web = service(f"{namespace}/web", type="ClusterIP", exported=False)
        return rig.plan([pod, web, ingress(f"{namespace}/web", (f"{namespace}.test", "/", "web"))]).values

    see(first := on_pod("shop"), 1)
    (key,) = (key for key in first if "/routes/" in key)
    assert "127.0.1.5" in see(on_pod("other") | {key: "junk"}, 2).refused[key]


def test_a_reused_port_stays_refused_when_the_route_that_showed_it_goes(rig, see):
    see(rig.cluster() | route("web", 30001), 1)
    see(rig.cluster() | {WEB: "junk"} | route("other", 30001), 2)
    for now in (3, 100):
        assert WEB in see(rig.cluster() | {WEB: "junk"}, now).refused
    assert not see(rig.cluster() | route("web", 30002), 101).refused


def test_a_route_that_is_itself_waiting_still_shows_whose_a_port_is(rig, see):
    see(rig.cluster() | route("web", 30001), 1)
    assert WEB in see(rig.cluster() | {WEB: "junk"} | route("other", 30001, backend={"group": "new"}), 2).refused


def test_a_vanished_cluster_loses_the_node_ports_of_nodes_that_another_now_has(rig, see):
    see(rig.cluster() | route("web", 30001) | route("db", 30002), 1)
    others = route("other", 30001, "b") | route("db", 30002, "b")
    assert not see(rig.cluster("b", nodes=["127.0.1.9"]) | others, 2).refused
    assert see(rig.cluster("b") | others, 3).refused.keys() == {WEB}


RANGES = {"source_ranges": ("192.0.2.0/24",)}


@pytest.mark.parametrize(
    ("published", "closed"),
    [
        (route("web", 1, backend={"group": "new"}, **RANGES), True),
        (route("web", 1, backend={"group": "new"}, denied_ranges=("192.0.2.0/24",)), True),
        ({WEB: '{"version": 4}'}, True),
        ({WEB: route("web", 1)[WEB].replace('"nodePort":1', '"nodePort":"one"')}, True),
        (route("web", 1, "b", shared=True, **RANGES), True),
        (route("web", 1, "b", shared=True), False),
        (route("web", 1, backend={"group": "new"}), False),
        ({WEB: "junk"}, False),
    ],
)
def test_an_old_form_is_closed_when_the_new_one_may_restrict(rig, see, published, closed):
    clusters = rig.cluster("a") | rig.cluster("b")
    see(clusters | (old := route("web", 1, shared=True)), 1)
    choice = see(clusters | published, 2)
    assert (choice.values[WEB], WEB in choice.refused) == (old[WEB], closed)


def test_a_failing_attribute_that_the_last_good_form_lacks_closes_the_route(rig):
    memory = LastGood(Reader(PREFIX, "edge"), grace=600, settle=3, served=Selection(rig.cluster() | route("web", 1)))
    asking = route("web", 1, attributes={"allow": ["typo"]})
    memory.rejected[WEB, asking[WEB]] = "HAProxy refuses it"
    assert memory.choose(rig.cluster() | asking, 1).refused == {WEB: "HAProxy refuses it"}


def test_a_route_of_a_later_version_takes_the_place_of_its_last_good_form_and_is_closed(rig, see):
    see(rig.cluster() | route("web", 1), 1)
    later = {WEB: route("web", 1)[WEB].replace('"version":3', '"version":4,"login":true')}
    documents = Reader(PREFIX, "edge").read(see(rig.cluster() | later, 2).values)
    assert [rule.blocked for source in documents.sources for rule in source.route.listeners[0].rules] == [True]
    assert "upgrade the agent" in documents.warnings[0]


@pytest.mark.parametrize("order", list(itertools.permutations(["config", "groups/all", "routes/service/shop/web"])))
def test_a_retired_cluster_gets_no_grace(rig, see, order):
    values = rig.cluster("a") | route("web", 1) | rig.cluster("b")
    see(values, 1)
    values[f"{ROOT}a/config"] = values[f"{ROOT}a/config"].removesuffix("}") + ',"retired":true}'
    assert WEB not in see(values, 2).values
    for key in order:
        del values[f"{ROOT}a/{key}"]
        assert WEB not in (choice := see(values, 3)).values
    assert (choice.values, choice.notes) == (rig.cluster("b"), [])


def test_a_drain_holds_while_consul_loses_the_cluster_and_ends_with_its_key(rig, see):
    def standing(values, now):
        return standings(PREFIX, see(values, now).values, values)

    values, drain = rig.cluster("a") | route("web", 1) | rig.cluster("b"), {f"{ROOT}a/drain": ""}
    assert standing(values | drain, 1) == {"a": "drained", "b": "serving"}
    assert standing(rig.cluster("b"), 2) == {"a": "vanished", "b": "serving"}
    assert '"weight": 0' in see(rig.cluster("b"), 3).values[f"{ROOT}a/config"]
    assert standing(values, 4) == {"a": "serving", "b": "serving"}


def test_what_a_restore_took_back_is_kept_but_yields_to_new_writes(rig, see):
    newer, restored = rig.cluster() | route("web", 30001, **RANGES), rig.cluster() | route("web", 1) | route("gone", 2)
    see(newer, 1)
    outdated = [WEB, route_key("gone")]
    for now in (2, 500):
        choice = see(restored, now, outdated)
        assert (choice.values, choice.held, choice.refused) == (newer, [WEB], {})
    assert WEB in see(restored | route("other", 30001), 501, outdated).refused
    see(restored, 600)
    assert see(restored, 603).values == restored


def test_a_route_that_is_written_after_its_cluster_retired_is_not_served(rig, see):
    config = f"{ROOT}b/config"
    values = rig.cluster("a") | {config: as_retired(rig.cluster("b")[config])}
    see(values, 1)
    to_pods = route("web", None, "b", backend={"group": None, "pods": True})
    assert see(values | to_pods, 2).values == values
    assert see(rig.cluster("a") | rig.cluster("b") | to_pods, 3).values.items() >= to_pods.items()


@pytest.mark.parametrize("seed", range(20))
def test_the_shortcut_for_written_routes_chooses_as_weighing_every_key_does(rig, seed):
    everything = rig.cluster("a") | rig.cluster("b")
    forms = {key: [value] for key, value in everything.items()}
    forms[f"{ROOT}b/config"].append(as_retired(everything[f"{ROOT}b/config"]))
    forms[f"{ROOT}b/drain"] = ["{}"]
    for cluster, name, port in itertools.product("ab", ["web", "api", "shop"], [1, 2]):
        for key, value in route(name, port, cluster=cluster).items():
            forms.setdefault(key, []).append(value)
    quick, thorough = (LastGood(Reader(PREFIX, "edge"), grace=8, settle=3, served=Selection()) for _ in range(2))
    draw = random.Random(seed)
    for now in range(1, 300):
        key, fate = draw.choice(sorted(forms)), draw.random()
        everything = without(everything, key) | ({key: draw.choice(forms[key])} if fate > 0.04 else {})
        everything |= {key: "junk"} if fate > 0.99 else {}
        quick.served = quick.choose(everything, now)
        # The shortcut is taken only from the very object that was last chosen.
        thorough.served = replace(thorough.choose(everything, now))
        assert replace(quick.served, notes=sorted(quick.served.notes)) == replace(
            thorough.served, notes=sorted(thorough.served.notes)
        )
