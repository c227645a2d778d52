"""`sync` against the real engine, API server and Consul."""

import json
import os
import random
import re
import signal

import pytest
import yaml

from exporter.consul.client import ConsulClient, ConsulConnection
from exporter.consul.reading import read_published
from exporter.controller.engine import Engine, Supervision, read_export
from exporter.declare.state import parse_state
from exporter.errors import ExporterError
from exporter.pipeline import state_in_step, without_counts
from exporter.stack_config import load_config
from exporter.stack_contents import provider_version
from tests.builders import PREFIX, config_map, ingress, key_of, load_balancer, node, service
from tests.controller.helpers import EVERYTHING, locks, one_of_each, samples, updates
from tests.sandbox import ConsulServer
from tests.waiting import wait_for


def sync(stack, *args, **options):
    """Not `stack.cli`, which would create the stack first."""
    return stack._run(["service-exporter", "sync", *args], **options)


def assert_idle(stack, *args, code=0):
    before = updates(stack), stack.project.consul.entries()
    result = sync(stack, *args, check=False)
    assert (result.returncode, updates(stack), stack.project.consul.entries()) == (code, *before), result.output
    return result


def essentials(stack):
    """The state without ids and times."""
    return {
        each["urn"]: (
            each.get("inputs"),
            each.get("outputs") if each["type"].startswith("pulumi:") else None,
            each.get("parent"),
            each.get("dependencies"),
            each.get("provider", "").rpartition("::")[0],
        )
        for each in stack.state()["deployment"]["resources"]
    }


def assert_as_after_up(stack):
    stack.preview("--expect-no-changes")
    before = essentials(stack)
    stack.up("--expect-no-changes")
    assert essentials(stack) == before


def test_every_kind_of_resource_is_created_repaired_and_deleted(project, kube, consul):
    kube.apply(node("n1", "127.0.0.2"))
    stack = project.stack("prod", {"clusterId": "prod"})
    project_file = (project.dir / "Pulumi.yaml").read_bytes()
    first = sync(stack).stdout
    assert "Creating the stack prod" in first and "Full update" in first
    assert "Nothing to do" in assert_idle(stack).stdout

    kube.apply(*one_of_each())
    stack.configure(**EVERYTHING)
    assert "Targeted update" in sync(stack).stdout
    assert_idle(stack)
    assert_as_after_up(stack)
    assert_idle(stack)
    # Otherwise every run would plan twice.
    config = load_config("prod", (), project.dir)
    recorded = parse_state(stack.state()).for_guards(config.stack_id, None)
    published = read_published(ConsulClient(ConsulConnection(consul.url)), config.settings)
    assert without_counts(recorded) == state_in_step(config, published, None)

    def live():
        return (
            consul.values(),
            {k: v["Tags"] for k, v in consul.request("GET", f"/v1/catalog/node/{catalog_node}")["Services"].items()},
            kube.get("Service", "lb", "shop")["status"],
            kube.get("ConfigMap", "tcp", "shop")["data"],
            kube.get("DaemonSet", "service-exporter-agent-edge", "kube-system")["spec"],
        )

    catalog_node = next(n["Node"] for n in consul.request("GET", "/v1/catalog/nodes") if n["Node"] != "sandbox")
    good = live()
    consul.delete(key_of("shop-web"))
    consul.put(f"{PREFIX}/nodes/prod", "[]")
    consul.request("PUT", "/v1/catalog/deregister", {"Node": catalog_node})
    kube.request("PATCH", "/api/v1/namespaces/shop/services/lb/status", {"status": {"loadBalancer": None}})
    kube.request("PATCH", "/api/v1/namespaces/shop/configmaps/tcp", {"data": {"status": "edited"}})
    kube.delete("DaemonSet", "service-exporter-agent-edge", "kube-system")
    assert "Targeted update" in sync(stack).stdout
    assert live() == good
    assert_idle(stack)
    kube.kubectl("-n", "kube-system", "set", "image", "ds/service-exporter-agent-edge", "*=edited:1")
    sync(stack)
    assert live() == good

    # As a killed update leaves it.
    stray = {"ID": "web@gone", "Service": "web", "Meta": {"service-exporter-owner": "Service/shop/web"}}
    consul.request("PUT", "/v1/catalog/register", {"Node": catalog_node, "SkipNodeUpdate": True, "Service": stray})
    assert "Deleted web@gone." in sync(stack).stdout
    assert live() == good

    # The providers go too, and the catalog's node with its dependents.
    stack.configure(catalog=None, balancers=None, pools=None)
    digest = sync(stack, check=False).stderr.partition("EXPORTER_APPROVE=")[2].split()[0]
    assert "Targeted update" in sync(stack, env={"EXPORTER_APPROVE": digest}).stdout
    assert not consul.values(f"{PREFIX}/balancers") and key_of("shop-web") in consul.values()
    assert not kube.get("Service", "lb", "shop")["status"]["loadBalancer"]
    assert_as_after_up(stack)
    assert (project.dir / "Pulumi.yaml").read_bytes() == project_file


def test_random_changes_leave_nothing_for_a_preview(project, kube, consul):
    chance = random.Random(7)
    kube.apply(node("n1", "127.0.0.2"), *(service(f"base/s{n}", 31000 + n) for n in range(3)))
    stack = project.stack("prod", EVERYTHING | {"maxDeletePercent": 100})
    makers = [
        lambda n: service(f"shop/web{n}", 30000 + n, {"load-balancer-listen-port": str(chance.randrange(8000, 8003))}),
        lambda n: service(f"shop/web{n}", 30000 + n, {"exported": chance.choice(["maybe", "false"])}),
        lambda n: load_balancer(f"shop/lb{n}", 30100 + n),
        lambda n: ingress(f"base/site{n}", (f"h{chance.randrange(2)}.example", "/", f"s{n}")),
        lambda n: config_map(f"base/tcp{n}", {"target-service-name": f"s{chance.randrange(4)}"}),
        lambda n: node(f"extra{n}", f"127.0.0.{10 + n}", ready=chance.random() < 0.7),
    ]
    present = {}
    for _ in range(4):
        for _ in range(7):
            roll = chance.random()
            if roll < 0.3 and present:
                kube.delete(*present.pop(chance.choice(sorted(present))))
            elif roll < 0.45 and (keys := [key for key in sorted(consul.values()) if "/services/" in key]):
                consul.delete(chance.choice(keys))
            else:
                made = chance.choice(makers)(chance.randrange(3))
                kube.apply(made)
                identity = made["kind"], made["metadata"]["name"], made["metadata"].get("namespace")
                present[str(identity)] = identity
        sync(stack)
        stack.preview("--expect-no-changes")
    assert_idle(stack)


def test_a_removed_node_rewrites_only_its_own_instances(project, kube, consul):
    def instances():
        return consul.request("GET", "/v1/catalog/node/service-exporter-prod")["Services"]

    kube.apply(*(node(f"n{n}", f"127.0.0.{n + 2}") for n in range(6)))
    kube.apply(*(service(f"shop/s{n}", 30000 + n) for n in range(4)))
    stack = project.stack("prod", {"clusterId": "prod", "catalog": True, "catalogMaxInstances": 4})
    sync(stack)
    for update in (lambda: sync(stack), stack.up):
        before = instances()
        gone = min(before).partition("@")[2]
        kube.delete("Node", gone)
        update()
        after, staying = instances(), {name: each for name, each in before.items() if not name.endswith(f"@{gone}")}
        # Each instance has its index, so none of these was written again.
        assert {name: after[name] for name in before.keys() & after.keys()} == staying and len(after) == 16


def test_the_traps_of_targeted_updates(project, kube, consul):
    def named(name, port, key):
        return service(f"shop/{name}", port, {"load-balancer-dns-name": key})

    def key(text):
        return f"{PREFIX}/services/{text}/clusters/prod"

    kube.apply(node("n1", "127.0.0.2"), *(named(f"s{n}", 30000 + n, f"a{n}") for n in range(3)))
    stack = project.stack("prod", {"clusterId": "prod", "servicesKeyTemplate": "{{ .DNSName }}"})
    sync(stack)
    bystanders = consul.entries()

    # Only the outputs change, so there is nothing to target. An empty list would delete every key.
    kube.apply(service("shop/broken", 30100, {"exported": "maybe"}))
    assert "only the state changed" in sync(stack).stdout
    assert consul.entries() == bystanders
    assert stack.outputs()["objectsWithErrors"] == ["Service/shop/broken"]

    # New targets beside a repair, which needs a refresh. Their names hold what a target might split or expand.
    odd = ["a*", "**", "a,b", "x::y", "a%2A", "é ?#"]
    kube.apply(*(named(f"odd{n}", 30200 + n, text) for n, text in enumerate(odd)))
    consul.delete(key("a0"))
    assert "Targeted update" in sync(stack).stdout
    assert consul.values().keys() == bystanders.keys() | set(map(key, odd))
    bystanders = {name: entry for name, entry in consul.entries().items() if name not in map(key, odd[:3])}

    for n in range(3):
        kube.delete("Service", f"odd{n}", "shop")
    assert "3 deleted" in sync(stack).stdout
    assert consul.entries() == bystanders
    outputs = stack.outputs()
    assert (outputs["clusterId"], outputs["keys"]) == ("prod", len(bystanders))
    stack.preview("--expect-no-changes")


def test_guards_give_the_verdicts_of_up_and_add_no_history(project, kube, consul, tmp_path):
    kube.apply(node("n1", "127.0.0.2"), *(service(f"shop/s{n}", 30000 + n) for n in range(6)))
    stack = project.stack("prod", {"clusterId": "prod"})
    file = tmp_path / "prod.prom"
    sync(stack, "--metrics-file", file)
    good = samples(file.read_text())
    assert (good["keys"], good["last_run_success"]) == (8, 1) and good["last_success_timestamp_seconds"] > 0

    assert "clusterId was 'prod'" in assert_idle(stack, "--set", "clusterId=other", code=1).stderr

    for n in range(5):
        kube.delete("Service", f"s{n}", "shop")
    kube.apply(service("shop/new", 30100))
    held = sync(stack, "--metrics-file", file, check=False)
    assert held.returncode == 1 and {key_of("shop-new"), key_of("shop-s0")} <= consul.values().keys()
    now = samples(file.read_text())
    assert (now["held_deletions"], now["last_run_success"]) == (5, 0)
    assert now["last_success_timestamp_seconds"] == good["last_success_timestamp_seconds"]
    digest = assert_idle(stack, code=1).stderr.partition("EXPORTER_APPROVE=")[2].split()[0]
    assert f"EXPORTER_APPROVE={digest} " in stack.preview().output

    # A full update under a hold, which leaves an older release's provider in the state.
    exported = json.dumps(stack.state())
    version = provider_version("consul")
    exported = exported.replace(f"default_{version.replace('.', '_')}", "default_3_0_0").replace(version, "3.0.0")
    (tmp_path / "older.json").write_text(exported)
    stack.pulumi("stack", "import", "--file", tmp_path / "older.json")
    stack.configure(**{"consul:address": consul.address})
    held = sync(stack, check=False)
    assert "Full update" in held.stdout and held.stderr.startswith("error: Held:") and held.returncode == 1
    assert key_of("shop-s0") in consul.values()
    assert_idle(stack, code=1)

    assert "5 deleted" in sync(stack, env={"EXPORTER_APPROVE": digest}).stdout
    assert key_of("shop-s0") not in consul.values()
    stack.preview("--expect-no-changes")


def test_a_stack_follows_consul_to_a_new_address(project, kube, consul, tmp_path):
    kube.apply(node("n1", "127.0.0.2"), service("shop/web", 30001))
    with ConsulServer(tmp_path / "old") as old:
        stack = project.stack("prod", {"clusterId": "prod", "consul:address": old.address})
        sync(stack)
        published = old.values()
    stack.configure(**{"consul:address": consul.address})
    sync(stack)
    assert consul.values() == published
    assert_idle(stack)


def test_recovers_from_interrupted_and_killed_updates(project, kube, consul):
    kube.apply(node("n1", "127.0.0.2"), *(service(f"shop/s{n}", 30000 + n) for n in range(120)))
    stack = project.stack("prod", {"clusterId": "prod"})
    running = stack.popen("service-exporter", "sync")
    wait_for(consul.values)
    running.send_signal(signal.SIGTERM)
    output = running.communicate(timeout=60)[0]
    assert not locks(stack) and "Traceback" not in output
    assert stack.state()["deployment"]["resources"]

    # What `kill -9` leaves of `pulumi up`: its lock, and a create that may or may not have happened.
    file = next((project.home / "state").glob(".pulumi/stacks/*/prod.json"))
    saved = json.loads(file.read_text())
    latest = saved["checkpoint"]["latest"]
    lost = next(each for each in latest["resources"] if each["type"].endswith(":Keys"))
    latest["resources"].remove(lost)
    latest["pending_operations"] = [{"resource": lost | {"id": ""}, "type": "creating"}]
    file.write_text(json.dumps(saved))
    lock = project.home / "state/.pulumi/locks/organization/service-exporter/prod/held.json"
    lock.parent.mkdir(parents=True, exist_ok=True)
    lock.write_text(json.dumps({"pid": 7, "username": "ci", "hostname": "runner", "timestamp": "2030-01-01T00:00:00Z"}))
    refused = assert_idle(stack, code=1).stderr
    assert refused.count("\n") == 1 and "locked by ci@runner (pid 7)" in refused and "pulumi cancel" in refused
    lock.unlink()

    assert "Clearing 1 pending operation" in sync(stack).stdout
    assert len(consul.values()) == 122 and not stack.state()["deployment"].get("pending_operations")
    stack.preview("--expect-no-changes")


def test_refusals_are_one_line_and_change_nothing(project, kube, consul, tmp_path):
    kube.apply(node("n1", "127.0.0.2"))
    stack = project.stack("prod", {"clusterId": "prod"})
    stack.init()

    def refusal(*args, **env):
        result = stack.cli("sync", *args, check=False, env=env)
        assert (result.returncode, result.stderr.count("\n")) == (1, 1), result.output
        assert not consul.values()
        return result.stderr

    assert "only for previews" in refusal(EXPORTER_OVERLAY="k8s")
    assert "stack's own Consul" in refusal("--set", "consul:address=127.0.0.1:1")
    assert "not on PATH" in refusal(PATH=tmp_path)
    assert "PULUMI_CONFIG_PASSPHRASE" in refusal(PULUMI_CONFIG_PASSPHRASE=None)
    assert "correct PULUMI_CONFIG_PASSPHRASE" in refusal(PULUMI_CONFIG_PASSPHRASE="wrong")
    assert "no config file" in sync(stack, "--stack", "typo", check=False).stderr
    assert "typo" not in stack._run(["pulumi", "stack", "ls"]).stdout

    stack.configure(**{"consul:insecureHttps": True})
    assert "consul:insecureHttps needs consul:scheme set to https" in refusal()
    stack.configure(**{"consul:insecureHttps": None})

    # The config changes after it was read: the plan is of standard input, which arrives only then.
    manifest = yaml.safe_dump(node("n1", "127.0.0.2"))
    running = stack.popen("service-exporter", "sync", "--manifests", "-", stdin=-1)
    running.stdin.write(manifest + "#" * 200_000)  # More than a pipe holds, so it is being read.
    stack.configure(weight=0)
    assert "is not what was read from its files" in running.communicate("\n")[0]
    assert not consul.values()

    stack.config_file.write_text(stack.config_file.read_text() + "environment: [shared]\n")
    assert "imports environments" in refusal()


def test_an_update_counts_its_progress(project, kube):
    kube.apply(node("n1", "127.0.0.2"), service("shop/web", 30001))
    stack = project.stack("prod", {"clusterId": "prod"})
    eager = "import exporter.controller.update as u; u.PROGRESS_SECONDS = 0; from exporter.cli.main import main; main()"
    output = stack._run(["python", "-c", eager, "sync"]).stdout
    assert re.findall(r"(\d+) of (\d+) resources done", output) == [("1", "3"), ("2", "3"), ("3", "3")]


def test_a_local_state_is_read_as_the_cli_prints_it_and_an_unusual_one_is_left_to_the_cli(project, kube, monkeypatch):
    kube.apply(node("n1", "127.0.0.2"))
    stack = project.stack("prod", {"clusterId": "prod"})
    sync(stack)
    monkeypatch.setattr(os, "environ", dict(stack.env))
    asked, read = [], Engine.read
    monkeypatch.setattr(Engine, "read", lambda engine, *args: asked.append(args) or read(engine, *args))

    def exported(name="prod"):
        asked.clear()
        return read_export(Engine(name, project.dir, Supervision()))[0]

    first = stack.state()
    assert exported() == exported("organization/service-exporter/prod") == first and not asked
    with pytest.raises(ExporterError, match="organization"):
        exported("acme/prod")

    # From here on the plain file is out of date, and the state is in a compressed one beside it.
    plain = project.home / "state/.pulumi/stacks/service-exporter/prod.json"
    outdated = {path: path.read_bytes() for path in (plain, plain.with_suffix(".json.attrs"))}
    kube.apply(service("shop/web", 30080))
    sync(stack, env={"PULUMI_DIY_BACKEND_GZIP": "true"})
    for path, content in outdated.items():
        path.write_bytes(content)
        os.utime(path, (0, 0))
    assert exported() == stack.state() != first and asked


def test_a_small_update_keeps_its_copy_of_the_state_only_in_the_history_unless_told_otherwise(project, kube):
    def copies():
        root = project.home / "state/.pulumi"
        return len(list(root.glob("history/**/*.checkpoint.json"))), len(list(root.glob("backups/**/*.json")))

    kube.apply(node("n1", "127.0.0.2"))
    stack = project.stack("prod", {"clusterId": "prod"})
    sync(stack)
    assert copies() == (1, 1)
    kube.apply(service("shop/web", 30080))
    sync(stack)
    assert copies() == (2, 1)
    kube.apply(service("shop/api", 30081))
    sync(stack, env={"PULUMI_DIY_BACKEND_DISABLE_CHECKPOINT_BACKUPS": "false"})
    assert copies() == (3, 2)
