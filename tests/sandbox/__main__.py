"""scripts/sandbox: the servers of the tests, left running for a person."""

import argparse
import contextlib
import fcntl
import json
import os
import shlex
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import yaml

from tests.sandbox.consul import ConsulServer
from tests.sandbox.environment import AMBIENT_PREFIXES, ROOT, SEARCH_PATH, sandbox_variables
from tests.sandbox.kube import KubeServer
from tests.sandbox.processes import end_session, is_running

HOME = Path(os.environ.get("SANDBOX_DIR") or ROOT / ".sandbox").resolve()
# All that the sandbox writes is in here, so that SANDBOX_DIR may hold other things.
DATA = HOME / "sandbox-data"
RECORD = DATA / "servers.json"
BOOT = Path("/proc/sys/kernel/random/boot_id").read_text()


def recorded():
    return json.loads(RECORD.read_text()) if RECORD.exists() else {}


def running(server):
    """The server's processes that are still the ones we started."""
    return [process for process in server["processes"] if server["boot"] == BOOT and is_running(*process)]


def is_up(server):
    return running(server) == server["processes"]


def all_up():
    return bool(servers := recorded()) and all(map(is_up, servers.values()))


def start():
    if not all_up():
        remove()
        clusters = {name: KubeServer(DATA / name, detached=True) for name in ("east", "west")}
        servers = clusters | {"consul": ConsulServer(DATA / "consul", detached=True)}
        with contextlib.ExitStack() as on_failure:
            for server in servers.values():
                on_failure.callback(server.stop)
            with ThreadPoolExecutor() as pool:
                list(pool.map(lambda server: server.start(), servers.values()))
            write_kubeconfig(clusters)
            RECORD.write_text(json.dumps({name: describe(server) for name, server in servers.items()}))
            on_failure.pop_all()
    status()
    print('To point this shell at it: eval "$(scripts/sandbox env)"')


def describe(server):
    processes = [[child.pid, child.started] for child in server.children.values()]
    return {"url": server.url, "boot": BOOT, "processes": processes}


def write_kubeconfig(clusters):
    merged, other = (cluster.kubeconfig_document(name) for name, cluster in clusters.items())
    for section in ("clusters", "users", "contexts"):
        merged[section] += other[section]
    (DATA / "kubeconfig").touch(mode=0o600)
    (DATA / "kubeconfig").write_text(yaml.safe_dump(merged))


def remove():
    for server in recorded().values():
        for process in running(server):
            end_session(*process)
    if DATA.exists():
        shutil.rmtree(DATA)


def stop():
    remove()
    print("The sandbox is stopped, and its data is gone.")


def status():
    for name, server in recorded().items():
        print(f"{name:8}{'running' if is_up(server) else 'stopped':9}{server['url']}")
    require_running()


def require_running():
    if not all_up():
        sys.exit("The sandbox is not running. Run: scripts/sandbox start")


def env():
    require_running()
    variables = sandbox_variables(DATA) | {
        "KUBECONFIG": str(DATA / "kubeconfig"),
        "CONSUL_HTTP_ADDR": recorded()["consul"]["url"].removeprefix("http://"),
    }
    for name in sorted(os.environ.keys() - variables.keys()):
        if name.startswith(AMBIENT_PREFIXES):
            print(f"unset {shlex.quote(name)}")
    for name, value in variables.items():
        print(f"export {name}={shlex.quote(value)}")
    print(f'export PATH={shlex.quote(os.pathsep.join(SEARCH_PATH))}:"$PATH"')


def main():
    commands = {command.__name__: command for command in (start, stop, status, env)}
    parser = argparse.ArgumentParser(prog="scripts/sandbox", description="Two clusters and a Consul on loopback.")
    parser.add_argument("command", choices=commands)
    command = commands[parser.parse_args().command]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    HOME.mkdir(parents=True, exist_ok=True)
    fcntl.flock(os.open(HOME, os.O_RDONLY), fcntl.LOCK_EX)
    command()


main()
