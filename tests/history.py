"""A seeded random history of one cluster, and a plain model of what Consul must hold after each step."""

import json
import random

from tests.builders import PREFIX, node, service

BREAKAGES = [{"exported": "yes"}, {"load-balancer-listen-port": "x"}, {"custom-attrs": "{"}, {"id-prefix": "a//b"}]


class History:
    def __init__(self, seed):
        self._rng = random.Random(seed)
        self._ports = iter(range(30100, 32000))
        self.services = {}  # by name: its node port, id prefix, DNS name and breakage
        self.nodes = {"n0": "127.0.1.1"}

    def step(self):
        """Changes a few objects. No node port is used twice, so a broken Service keeps every key."""
        rng = self._rng
        for _ in range(3):
            name, action = f"s{rng.randrange(6)}", rng.choice(["write", "write", "write", "break", "delete", "node"])
            if action == "write":
                self.services[name] = (next(self._ports), rng.choice(["", "p"]), f"h{rng.randrange(9)}.test", {})
            elif action == "break" and name in self.services:
                self.services[name] = (*self.services[name][:3], rng.choice(BREAKAGES))
            elif action == "delete":
                self.services.pop(name, None)
            elif action == "node" and not self.nodes.pop(f"n{(number := rng.randrange(1, 4))}", None):
                self.nodes[f"n{number}"] = f"127.0.1.{rng.randrange(2, 99)}"

    def objects(self):
        return [node(name, address) for name, address in self.nodes.items()] + [
            service(f"shop/{name}", port, {"id-prefix": prefix, "load-balancer-dns-name": host} | breakage)
            for name, (port, prefix, host, breakage) in self.services.items()
        ]


def check_step(history, before, after):
    """`before` and `after` are Consul's values around one run of the cluster `prod`."""
    ours = {key: value for key, value in after.items() if "/services/" in key and key.endswith("/clusters/prod")}
    for name, (port, prefix, host, breakage) in history.services.items():
        ending = f"prod-shop-{name}-http/clusters/prod"
        keys = {key: ours.pop(key) for key in list(ours) if key.endswith(ending)}
        if breakage:
            assert keys == {key: value for key, value in before.items() if key.endswith(ending)}
        else:
            assert list(keys) == [f"{PREFIX}/services/{prefix}{'-' if prefix else ''}{ending}"]
            (record,) = map(json.loads, keys.values())
            assert (record["port"], record["dns_name"]) == (port, host)
    assert not ours
    assert {each["Name"]: each["Address"] for each in json.loads(after[f"{PREFIX}/nodes/prod"])} == history.nodes
