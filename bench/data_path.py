"""What the HAProxy that the agent runs costs. The planner's routes go straight into Consul, with no API server."""

import base64
import contextlib
import re
import subprocess
import time

from bench import running
from bench.commands import alternating
from bench.measures import Measure
from bench.objects import exported, host, node_address
from bench.pods import NODE_PORT, Pods, answers
from bench.world import EDGE
from tests.builders import ingress, messages, node, plan_for, service
from tests.sandbox import ConsulServer, sandbox_env

CLUSTERS = {1: "", 10: "1.3x", 50: ""}  # each with its goal
NODES_PER_CLUSTER = 3
LOAD_SECONDS = 2
CHECKING_SECONDS = 10
_WHERE = (EDGE["address"], EDGE["httpPort"])
_MINIMAL_WHERE = (EDGE["address"], EDGE["httpPort"] + 1)
_MINIMAL = """
defaults
    mode http
    timeout connect 3s
    timeout client 60s
    timeout server 60s
frontend web
    bind {}:{}
    use_backend shop if {{ hdr(host) -i shop.example }}
backend shop
    balance roundrobin
    default-server check
"""


@contextlib.contextmanager
def _serving(folder, plans):
    assert not any(map(messages, plans)), list(map(messages, plans))
    values = [(key, entry.value) for plan in plans for key, entry in plan.entries.items() if "/balancers/" in key]
    with ConsulServer(folder / "consul") as consul:
        for start in range(0, len(values), 64):
            operations = [
                {"KV": {"Verb": "set", "Key": key, "Value": base64.b64encode(value.encode()).decode()}}
                for key, value in values[start : start + 64]
            ]
            consul.request("PUT", "/v1/txn", operations)
        with running.agent(folder, sandbox_env(folder / "home", consul=consul)) as agent:
            started = time.monotonic()
            agent.wait_until_healthy()
            yield agent, time.monotonic() - started


def _nodes(numbers):
    return [node(f"worker-{number}", node_address(number)) for number in numbers]


def haproxy_memory(folder, size):
    """Every Service has a route to its node port, with default settings. One of them has something behind it."""
    live = service("shop/web", NODE_PORT, {"load-balancer-class": "edge", "load-balancer-dns-name": host("live")})
    objects = [*_nodes(range(size // 5)), live, *(exported(number, "edge") for number in range(size - 1))]
    plan = plan_for(objects, balancers={"edge": EDGE})
    with _serving(folder, [plan]) as (agent, seconds), Pods(folder, sandbox_env(folder / "home")):
        time.sleep(CHECKING_SECONDS)
        agent.until(lambda: answers(_WHERE, host("live")), 120)
        files = sum(path.stat().st_size for path in (folder / "agent" / "current").iterdir()) / 2**20
        yield Measure("HAProxy's memory", "MiB", [agent.mib(program="haproxy")], goal="1,024 MiB")
        yield Measure("HAProxy's files", "MiB", [files], goal="growth 12x")
        yield Measure("The agent's memory", "MiB", [agent.mib()], goal="growth 12x")
        yield Measure("The agent, from its start until it serves", "s", [seconds], goal="growth 12x")


def request_cpu(folder, options):
    env = sandbox_env(folder / "home")
    for clusters, goal in CLUSTERS.items():
        here, plans = folder / str(clusters), []
        for number in range(clusters):
            nodes = _nodes(range(number * NODES_PER_CLUSTER, (number + 1) * NODES_PER_CLUSTER))
            shop = [service("shop/web", NODE_PORT, exported=False), ingress("shop/web", ("shop.example", "/", "web"))]
            plans.append(plan_for([*nodes, *shop], plans, clusterId=f"c{number}", balancers={"edge": EDGE}))
        servers = (f"    server s{at} {node_address(at)}:{NODE_PORT}\n" for at in range(clusters * NODES_PER_CLUSTER))
        here.mkdir()
        (here / "minimal.cfg").write_text(_MINIMAL.format(*_MINIMAL_WHERE) + "".join(servers))
        with (
            Pods(here, env),
            _serving(here, plans) as (agent, _),
            running.Daemon(["haproxy", "-db", "-f", "minimal.cfg"], here / "minimal.log", env) as minimal,
        ):
            ours, theirs = alternating(
                options.runs,
                lambda: _microseconds(agent, _WHERE, env),
                lambda: _microseconds(minimal, _MINIMAL_WHERE, env),
            )
        label = f"HAProxy's CPU for each request, with {clusters} cluster{'s' * (clusters > 1)}"
        yield Measure(label, "µs", ours, theirs, "a minimal configuration", goal)


def _microseconds(daemon, where, env):
    daemon.until(lambda: answers(where, "shop.example"), 60)
    before = daemon.cpu_seconds("haproxy")
    command = ["wrk", "-t1", "-c32", f"-d{LOAD_SECONDS}s", "-H", "Host: shop.example", "http://{}:{}/".format(*where)]
    report = subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout
    assert "Non-2xx" not in report and "Socket errors" not in report, report
    return 1e6 * (daemon.cpu_seconds("haproxy") - before) / int(re.search(r"(\d+) requests in", report)[1])
