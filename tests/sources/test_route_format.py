"""How a route that needs version 2 is stored, so that every release reads something safe."""

import json

import pytest

from exporter.model.annotations import NGINX
from exporter.model.routes import Route, UnreadableDocument, decode, decode_claims, encode, is_too_new
from tests.builders import ingress, load_balancer, service
from tests.plan.routing import plan_edge, routes

WEB = service("shop/web", 30080, exported=False)
DNS = [{"name": each.lower(), "port": 53, "nodePort": 30053, "protocol": each} for each in ("UDP", "TCP")]


def route_with(notes, path="/"):
    front = ingress("shop/front", ("a.test", path, "web"), annotations={NGINX + k: v for k, v in notes.items()})
    return routes(plan_edge([WEB, front]))["front"]


def as_released(route):
    """The release of version 1 drops the fields that it does not know."""
    stored = json.loads(encode(route))
    assert (stored["version"], stored.pop("newer")["version"]) == (1, 2)
    older = decode(Route, json.dumps(stored))
    assert json.loads(encode(older)) == stored
    assert decode(Route, encode(route)) == decode(Route, encode(route).encode()) == route
    return older


@pytest.mark.parametrize(
    ("notes", "path"),
    [
        ({"denylist-source-range": "10.0.0.1"}, "/"),
        ({"auth-url": "x"}, "/"),
        ({"ssl-passthrough": "true"}, "/"),
        ({"rewrite-target": "/$2"}, "/x(/|$)(.*)"),
    ],
)
def test_what_version_1_cannot_restrict_keeps_its_place_and_has_no_servers(notes, path):
    older = as_released(route_with(notes, path))
    assert {rule.host for each in older.listeners for rule in each.rules} == {"a.test"}
    assert [each.node_port for each in older.backends.values() if each.node_port or each.endpoints] == []


def test_what_only_tunes_a_route_leaves_its_version_1_form_as_it_was():
    assert as_released(route_with({"proxy-read-timeout": "600", "affinity": "cookie"})) == route_with({})


def test_version_1_has_no_canary_and_no_udp_but_keeps_the_lease():
    assert as_released(route_with({"canary": "true", "canary-weight": "50"})).listeners == ()
    older = as_released(routes(plan_edge([load_balancer("shop/dns", ports=DNS)]))["dns"])
    assert [(each.protocol, each.address) for each in older.listeners] == [("tcp", "198.51.100.0")]


def test_a_later_version_is_served_in_its_safe_form_and_claims_all_that_it_lists():
    route = routes(plan_edge([load_balancer("shop/dns", ports=DNS)]))["dns"]
    later = encode(route).replace('"version":2', '"version":3,"quota":1').replace('"udp","address"', '"sctp","address"')
    assert (is_too_new(later), is_too_new(encode(route))) == (True, False)
    assert decode(Route, later) == as_released(route)
    assert [(each.address, each.port) for each in decode_claims(later).listeners] == [("198.51.100.0", 53)] * 2


def test_a_route_with_no_version_1_form_is_never_served_and_still_has_claims():
    route = route_with({})
    later = encode(route).replace('"version":1', '"version":7')
    with pytest.raises(UnreadableDocument, match="format version 7"):
        decode(Route, later)
    assert decode_claims(later).listeners == route.listeners


@pytest.mark.parametrize(
    "junk", ["", "[]", b"\xff", '{"version":2}', '{"listeners":[1]}', '{"newer":{"version":2,"listeners":{"a":1}}}']
)
def test_junk_has_no_claims(junk):
    assert decode_claims(junk) is None
