"""From a write in Consul to the first request that the reloaded HAProxy serves. Everything is on loopback."""

import contextlib
import http.client
import itertools
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from bench.figures import alternating
from tests.builders import node, plan_for, service
from tests.sandbox import free_port, sandbox_env
from tests.sandbox.processes import Child
from tests.waiting import wait_for

BACKENDS = 32
ADDRESS = "127.0.1.1"
SETTLE_SECONDS = 3


class _Backend(BaseHTTPRequestHandler):
    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        self.send_response(204)
        self.end_headers()

    def log_message(self, *_):
        pass


def agent(world, runs):
    consul, routes, port, node_port = world.consul, world.services // 5, free_port(), free_port()
    addresses = [f"127.0.3.{number + 1}" for number in range(BACKENDS)]
    nodes = [node(f"n{at}", each) for at, each in enumerate(addresses)]
    balancers = {"edge": {"address": ADDRESS, "httpPort": port, "httpsPort": free_port()}}

    def routed(number, host, node_port):
        notes = {"load-balancer-class": "edge", "load-balancer-dns-name": host}
        return service(f"shop/app-{number}", node_port, notes)

    others = [routed(number, f"app-{number}.example", 20000 + number) for number in range(1, routes)]

    def entries(host):
        plan = plan_for([*nodes, *others, routed(0, host, node_port)], kvPrefix="bench-agent", balancers=balancers)
        return {key: entry.value for key, entry in plan.entries.items() if "/balancers/" in key}

    def is_served(host):
        with contextlib.suppress(OSError), contextlib.closing(http.client.HTTPConnection(ADDRESS, port, 10)) as client:
            client.request("GET", "/", headers={"Host": host})
            return client.getresponse().status == 204

    published, hosts = {}, (f"host-{number}.example" for number in itertools.count())

    def change():
        host = next(hosts)
        changed = {key: value for key, value in entries(host).items() if published.get(key) != value}
        started = time.monotonic()
        for key, value in changed.items():
            consul.put(key, value)
        published.update(changed)
        wait_for(lambda: is_served(host), pause=0.02)
        seconds = time.monotonic() - started
        time.sleep(SETTLE_SECONDS)
        return seconds

    folder = world.folder / f"agent-{routes}"

    def check():
        started = time.monotonic()
        subprocess.run(["haproxy", "-c", "-q", "-f", "current/haproxy.cfg"], cwd=folder, env=env, check=True)
        return time.monotonic() - started

    env = sandbox_env(world.folder / "agent-home", consul=consul)
    command = ["service-exporter", "agent", "--balancer", "edge", "--kv-prefix", "bench-agent", "--dir", folder]
    with contextlib.ExitStack() as cleanup:
        for address in addresses:
            server = cleanup.enter_context(ThreadingHTTPServer((address, node_port), _Backend))
            threading.Thread(target=server.serve_forever, args=(0.2,), daemon=True).start()
            cleanup.callback(server.shutdown)
        cleanup.callback(consul.delete, "bench-agent/", recurse=True)
        log = cleanup.enter_context((world.folder / "agent.log").open("w"))
        child = Child([*command, "--listen", f"127.0.0.1:{free_port()}"], env=env, stdout=log, stderr=log)
        cleanup.callback(child.end)
        change()
        change()
        lines = (folder / "current/haproxy.cfg").read_text().splitlines()
        servers = sum(line.split()[:1] == ["server"] for line in lines)
        assert servers >= routes * BACKENDS, servers
        return alternating(runs, change, check) | {"routes": routes, "servers": servers}
