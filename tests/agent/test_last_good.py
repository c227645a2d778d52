"""What the agent serves while Consul shows a change half made. The clock is an argument."""

import itertools

import pytest

from exporter.agent.last_good import LastGood, Selection
from exporter.targets.haproxy.reader import Reader
from tests.builders import PREFIX, endpoint_slice, ingress, service
from tests.rig.balancer import ROOT, group, route, route_key

WEB = route_key("web")


@pytest.fixture
def see():
    memory = LastGood(Reader(PREFIX, "edge"), grace=600, settle=3, served=Selection())

    def see(values, now):
        memory.served = memory.choose(values, now)
        return memory.served

    return see


def without(values, *keys):
    return {key: value for key, value in values.items() if key not in keys}


def test_a_deleted_route_goes_after_a_short_pause(rig, see):
    see(rig.cluster() | route("web", 1), 1)
    assert see(rig.cluster(), 10).review_at == 13
    assert see(rig.cluster(), 13).values == rig.cluster()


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
