"""What the tests of `sync` and `watch` share."""

import time

from tests.builders import config_map, load_balancer, node, service

EDGE = {"address": "127.0.1.1", "default": True}
EVERYTHING = {
    "clusterId": "prod",
    "catalog": True,
    "balancers": {"edge": EDGE | {"kubernetes": {"image": "agent:1", "consulAddress": "consul.example:8500"}}},
    "pools": {"edge": ["127.0.2.0/24"]},
}


def one_of_each():
    return [
        node("n1", "127.0.0.2"),
        service("shop/web", 30001),
        load_balancer("shop/lb", 30002),
        config_map("shop/tcp", {"target-service-name": "web"}),
    ]


def updates(stack):
    """Counted in the file backend, since asking the CLI takes a while."""
    return len(list((stack.project.home / "state").glob(f".pulumi/history/**/{stack.name}/*.history.json")))


def locks(stack):
    return list((stack.project.home / "state").glob(".pulumi/locks/**/*.json"))


def wait_for(condition, seconds=90, explain=lambda: ""):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out\n{explain()}"
        time.sleep(0.02)
    return result
