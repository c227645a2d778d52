"""The agent's reloads, its programs and its own faults."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from collections import Counter
from http.client import HTTPConnection
from operator import itemgetter

import pytest

from exporter.model.route import HealthCheck
from tests.rig.balancer import NODE, ROOT, group, route, route_key, tcp
from tests.rig.servers import Echo, eventually, fetch, throughout
from tests.sandbox import ConsulServer, free_port
from tests.sandbox.processes import Child, is_running, started_at


def test_twenty_reloads_under_load_drop_nothing(live):
    web, echo, port = live.app("web"), live.serve(Echo(NODE, free_port())), free_port()
    live.publish(live.cluster(), route("web", web.port), route("echo", echo.port, listener=tcp(port)))
    agent = live.agent().ready()
    results, done = [], threading.Event()

    def with_new_connections():
        while not done.wait(0.002):
            results.append(live.get().status)

    def with_keep_alive():
        connection = HTTPConnection(*live.http, timeout=5)
        while not done.wait(0.002):
            try:
                connection.request("GET", "/", headers={"Host": "web.test"})
                with connection.getresponse() as response:
                    response.read()
                results.append(response.status)
            except Exception as error:
                results.append(repr(error))
                connection.close()
        connection.close()

    threads = [threading.Thread(target=each) for each in (with_new_connections, with_keep_alive) * 2]
    with socket.create_connection(("127.0.0.1", port), timeout=5) as held:
        try:
            for thread in threads:
                thread.start()
            for number in range(20):
                live.publish(live.cluster(trusted_proxies=(f"10.{number}.0.0/16",)))
                eventually(lambda number=number: agent.status()["reloads"] == number + 2)
                held.sendall(b"%02d" % number)
                assert held.recv(2) == b"%02d" % number
        finally:
            done.set()
            for thread in threads:
                thread.join()
    assert Counter(results).keys() == {200}
    assert len(results) > 200
    eventually(lambda: agent.status()["reloads"] == 21 and len(agent.children("haproxy")) == 1)


def test_a_burst_of_writes_is_a_few_reloads(live):
    web = live.app("web")
    live.publish(live.cluster())
    agent = live.agent().ready()
    assert live.get().status == 404
    live.publish(*(route(f"web{number}", web.port) for number in range(60)))
    live.until(lambda: live.get("web59.test").status == 200)
    assert agent.status()["reloads"] < 15


def test_a_key_that_holds_junk_keeps_its_last_good_form(live):
    one, two, three = (live.app(name) for name in ("one", "two", "three"))
    live.publish(live.cluster(), route("one", one.port), route("two", two.port))
    agent = live.agent().ready()
    junk = {route_key("one"): b"\xff{", route_key("two"): '{"version":2}', route_key("never"): "[]"}
    live.publish(junk, {f"{ROOT}a/config": "", f"{ROOT}a/groups/all": "junk"}, route("three", three.port))
    live.until(lambda: live.get("three.test").name == "three")
    assert (live.get("one.test").name, live.get("two.test").name) == ("one", "two")
    eventually(lambda: agent.warned("shop/two keeps its last good form: it is not a JSON object with a route"))
    assert agent.warned("shop/never is left out")


def test_the_last_good_routes_outlive_consul_and_the_agent(live):
    web = live.app("web")
    values = live.cluster() | route("web", web.port)
    with ConsulServer(live.folder / "own") as consul:
        live.consul = consul
        live.publish(values)
        agent = live.agent("--grace", "1").ready()
        consul.stop()
        eventually(lambda: "service_exporter_agent_consul_up 0.0" in agent.get("/metrics").text)
        assert (live.get().name, agent.get("/healthz").status) == ("web", 200)
        assert agent.stop() == 0
        assert live.get().status is None
        agent = live.agent("--grace", "1").ready()
        assert live.get().name == "web"

        # It comes back empty, and counts its index from the start.
        shutil.rmtree(consul.dir / "data")
        consul.start()
        eventually(lambda: agent.warned("Consul has nothing"))
        throughout(lambda: live.get().name == "web", 1.5)
        agent.stop()
        agent = live.agent("--grace", "1").ready()
        eventually(lambda: agent.warned("Consul has nothing"))
        assert live.get().name == "web"
        live.publish(values, route("new", web.port))
        live.until(lambda: live.get("new.test").name == "web")


def test_a_vanished_cluster_is_served_for_the_grace_period(live):
    web = live.app("web")
    live.publish(live.cluster("a"), live.cluster("b"), route("web", web.port, "b"))
    agent = live.agent("--grace", "4").ready()
    for key in (route_key("web", "b"), f"{ROOT}b/groups/all", f"{ROOT}b/config"):
        live.consul.delete(key)
        throughout(lambda: live.get().name == "web", 0.3)
    throughout(lambda: live.get().name == "web", 3)
    assert agent.warned("cluster b vanished")
    live.until(lambda: live.get().status == 404)


def test_a_port_that_cannot_be_bound_affects_only_its_route(live):
    web, squatter = live.app("web"), live.app("squatter", "127.0.0.1")
    live.publish(live.cluster(), route("web", web.port), route("taken", web.port, listener=tcp(squatter.port)))
    agent = live.agent().ready()
    live.publish(route("status", web.port, listener=tcp(agent.port)), route("later", web.port))
    live.until(lambda: live.get("later.test").name == "web")
    eventually(lambda: agent.warned("is not served for Service/shop/status"))
    assert agent.warned(f"127.0.0.1:{squatter.port} is not served for Service/shop/taken")
    squatter.stop()
    eventually(lambda: fetch(("127.0.0.1", squatter.port)).name == "web")


def test_failing_nodes_get_nothing_after_reloads_or_when_new(live):
    port, probe = free_port(), free_port()
    nodes = ["127.0.1.1", "127.0.1.2", "127.0.1.3"]
    for address in nodes:
        live.app(address, address, port)
        live.app("probe", address, probe).health = 200 if address == nodes[0] else 503
    local = {"all_nodes": True, "check": HealthCheck(path="/healthz", port=probe, plain=True)}
    live.publish(live.cluster(nodes=nodes[:2]), route("web", port, backend=local))
    agent = live.agent().ready()
    eventually(lambda: agent.health() == {f"{nodes[0]}:{port}": "UP", f"{nodes[1]}:{port}": "DOWN"})
    other, another = (route(name, port, listener=tcp(free_port())) for name in ("other", "another"))
    for counts, change in [((2, 0), other), ((2, 1), group(*nodes)), ((3, 1), another)]:
        live.publish(change)
        live.until(lambda counts=counts: itemgetter("reloads", "runtime_updates")(agent.status()) == counts)
        assert live.count(30) == {nodes[0]: 30}


def test_a_node_that_is_down_stays_down_across_a_reload(live):
    port = free_port()
    live.app("good", "127.0.1.1", port)
    live.app("bad", "127.0.1.2", port).health = 500
    checked = {"check": HealthCheck(path="/healthz")}
    live.publish(live.cluster(nodes=["127.0.1.1", "127.0.1.2"]), route("web", port, backend=checked))
    agent = live.agent().ready()
    eventually(lambda: agent.health()[f"127.0.1.2:{port}"] == "DOWN")
    assert 'service_exporter_agent_servers{health="down"} 1.0' in agent.get("/metrics").text
    live.publish(route("web", port, host="moved.test", backend=checked))
    live.until(lambda: live.get("moved.test").status == 200)
    assert live.count(30, "moved.test") == {"good": 30}


def test_haproxy_is_restarted_and_taken_over_and_stopped(live):
    web = live.app("web")
    live.publish(live.cluster(), route("web", web.port))
    agent = live.agent().ready()
    [first] = agent.children("haproxy")
    os.kill(first, signal.SIGKILL)
    eventually(lambda: agent.children("haproxy") not in ([], [first]) and live.get().name == "web")

    [orphan] = agent.ready().children("haproxy")
    started = started_at(orphan)
    agent.process.kill()
    agent.process.wait()
    assert live.get().name == "web"
    agent = live.agent().ready()
    live.until(lambda: live.get().name == "web" and not is_running(orphan, started))

    [last] = agent.children("haproxy")
    assert agent.stop() == 0
    assert started_at(last) is None
    assert "Traceback" not in agent.log


KILLING_THE_FIRST_HAPROXY = """
import signal, sys
from exporter.agent.installer import Installer
from exporter.cli.main import main

def commit_and_kill(installer, *arguments, commit=Installer._commit):
    commit(installer, *arguments)
    Installer._commit = commit
    installer._runner._haproxies._main.program.send_signal(signal.SIGKILL)
    installer._runner._haproxies._main.program.wait(20)

Installer._commit = commit_and_kill
del sys.argv[0]
main()
"""


def test_an_haproxy_that_dies_before_its_update_has_ended_is_restarted(live):
    live.publish(live.cluster(), route("web", live.app("web").port))
    agent = live.agent(wrapper=[sys.executable, "-c", KILLING_THE_FIRST_HAPROXY])
    eventually(lambda: "HAProxy has ended" in agent.log and live.get().name == "web")
    assert "Traceback" not in agent.log


def test_the_files_that_last_ran_start_when_all_else_is_lost(live):
    web = live.app("web")
    live.publish(live.cluster(), route("web", web.port))
    live.agent().ready().stop()
    (live.folder / "agent" / "state.json").write_text("{")
    live.agent(consul_address="127.0.0.1:1").ready()
    assert live.get().name == "web"


def test_it_is_unhealthy_until_something_is_published(live):
    agent = live.agent()
    eventually(lambda: "no cluster has published balancer edge" in getattr(agent.get("/healthz"), "text", ""))
    assert agent.get("/healthz").status == 503
    live.publish(live.cluster())
    agent.ready()
    assert live.get().status == 404


def test_a_reload_command_drives_an_haproxy_that_someone_else_runs(live, tmp_path_factory):
    web, folder = live.app("web"), tmp_path_factory.mktemp("a")
    live.publish(live.cluster(), route("web", web.port))
    takeover = "$(test -e pid && echo -x admin.sock -sf $(cat pid))"
    command = f"test -e allowed && haproxy -D -f current/haproxy.cfg -p pid {takeover}"
    live.callback(lambda: os.kill(int((folder / "pid").read_text()), signal.SIGKILL))
    agent = live.agent("--reload-command", command, "--dir", folder)
    eventually(lambda: "the reload command failed" in agent.log)
    (folder / "allowed").touch()
    agent.ready()
    live.publish(route("new", web.port))
    live.until(lambda: live.get("new.test").name == "web")
    assert agent.health() == {f"{NODE}:{web.port}": "UP"}
    assert agent.stop() == 0
    assert live.get().name == "web"


def test_once_writes_files_that_run_as_they_are(live):
    web = live.app("web")
    live.publish(live.cluster(), route("web", web.port))
    settings = ["--set", "balancers={edge: {address: 127.0.0.1}}", "--consul-address", live.consul.address]
    command = [each for each in live.command("--once", *settings) if each not in ("--balancer", "edge")]
    subprocess.run(command, check=True, cwd=live.folder)
    live.callback(Child(["haproxy", "-db", "-f", live.folder / "agent/current/haproxy.cfg"], cwd="/").end)
    live.until(lambda: live.get().name == "web")


def test_the_token_is_enough_and_is_written_nowhere(live):
    web = live.app("web")
    with ConsulServer(live.folder / "own", acl=True) as live.consul:
        token = live.consul.create_token(f'key_prefix "{ROOT}" {{ policy = "read" }}')
        live.publish(live.cluster(), route("web", web.port))
        agent = live.agent(wrapper=["env", f"CONSUL_HTTP_TOKEN={token}"]).ready()
        assert live.get().name == "web"
    files = [file.read_text() for file in (live.folder / "agent").rglob("*") if file.is_file()]
    assert token not in "".join([agent.log, agent.get("/status").text, *files])


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        (["--listen", "nowhere"], "--listen: cannot use 'nowhere'"),
        (["--interface", "missing0"], "this host has no missing0"),
        (["--peer", "two"], "cannot use the peer 'two'"),
        (["--kv-prefix", "/x"], "--kv-prefix: cannot use '/x'"),
        (["--templates", "missing"], "cannot read the templates"),
        (["--once"], "did not answer"),
        (["--private-key", "missing"], "cannot read the private key missing"),
        (["--access-log", "log", "--once"], "leave out --once"),
    ],
)
def test_bad_options_get_one_line(rig, options, problem):
    done = subprocess.run(rig.command(*options), capture_output=True, text=True, cwd=rig.folder, timeout=60)
    assert done.returncode == 1
    assert problem in done.stderr
    assert len(done.stderr.splitlines()) == 1


def test_two_agents_cannot_share_a_folder(live):
    live.publish(live.cluster())
    live.agent().ready()
    done = subprocess.run(live.command("--once"), capture_output=True, text=True)
    assert "another agent is using" in done.stderr
