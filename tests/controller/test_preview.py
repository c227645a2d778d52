"""`preview` against a plain `pulumi preview`."""

import json
import random
import re
import sys

import pytest

from exporter.controller.preview import excerpt_of, suits_shortcuts, why_program_must_run
from exporter.stack_config import find_project
from tests.builders import PREFIX, config_map, ingress, key_of, load_balancer, node, service
from tests.controller.helpers import EVERYTHING
from tests.sandbox import ROOT

FULL = "Full preview, since"


def named(output):
    """Each step of a diff, by the type and name of its resource."""
    steps = re.findall(
        r"\((create|update|delete|replace)\)\n(?: +\[id=.*\n)? +\[urn=[^\n]*?::[^\n]*?::(.*)\]\n", output
    )
    counts = re.findall(r"(\d+) to (?:create|update|delete|replace)$", output.rpartition("Resources:")[2], re.MULTILINE)
    assert len(steps) == sum(map(int, counts)), output
    return {resource: step for step, resource in steps}


def files_of(project):
    files = (*project.dir.glob("*.yaml"), *project.dir.glob("stacks/*"), *(project.home / "state").rglob("*"))
    return {file: file.read_bytes() for file in files if file.is_file()}


def application(number, edition=0):
    """By turns a record with catalog instances, a load balancer, an Ingress and a ConfigMap's balancer."""
    ref, port = f"shop/app-{number}", 30000 + 100 * edition + number
    backend = service(ref, port, exported=number % 4 == 0)
    return [
        [backend],
        [load_balancer(ref, port)],
        [backend, ingress(ref, (f"app-{number}-{edition}.test", "/", f"app-{number}"), ingressClassName="edge")],
        [backend, config_map(ref, {"target-service-name": f"app-{number}"})],
    ][number % 4]


def test_both_previews_name_the_same_changes_and_ours_writes_nothing(project, kube, consul):
    rng, count = random.Random(24), 32
    kube.apply(node("n1", "127.0.0.2"), *(body for number in range(count) for body in application(number)))
    stack = project.stack("prod", EVERYTHING)
    stack.cli("sync")
    assert "Pulumi has nothing to change" in stack.cli("preview").stdout

    def compare(*arguments, manifests=None, **variables):
        before = files_of(project), consul.entries()
        ours = stack.cli("preview", *arguments, input=manifests, env={"PULUMI_CONFIG_PASSPHRASE": None}).stdout
        assert (files_of(project), consul.entries()) == before and FULL not in ours
        theirs = stack.preview("--diff", "--suppress-outputs", env=variables).stdout
        assert named(ours) == named(theirs)
        unchanged = [int((re.findall(r"(\d+) unchanged", output) or [0])[-1]) for output in (ours, theirs)]
        assert unchanged[0] < unchanged[1] / 2
        return ours

    numbers = rng.sample(range(count), count)
    deleted, edited, untouched = numbers[:5], numbers[5:13], numbers[13:]
    for body in (body for number in deleted for body in application(number)):
        kube.delete(body["kind"], body["metadata"]["name"], "shop")
    kube.apply(*(body for number in (*edited, *range(count, count + 4)) for body in application(number, 1)))
    keys = rng.sample(sorted(key for key in consul.values() if "/routes/" in key or "/services/" in key), 6)
    for key in keys[:3]:
        consul.delete(key)
    for key in keys[3:]:
        consul.put(key, consul.values()[key] + " ", consul.entries()[key].flags)
    record = next(number for number in untouched if number % 4 == 0)
    instance = {"Node": "service-exporter-prod", "ServiceID": f"prod-shop-app-{record}-http@n1"}
    consul.request("PUT", "/v1/catalog/deregister", instance)
    kube.patch("DaemonSet", "service-exporter-agent-edge", "kube-system", {"spec": {"revisionHistoryLimit": 77}})
    steps = named(compare())
    assert set(steps.values()) >= {"create", "update", "delete"} and len(steps) > 20
    assert any(resource.endswith("::statuses") for resource in steps)

    # A pull request that edits some applications, and removes so many that a guard would hold the deletes.
    sides = {"base": [application(number) for number in untouched[:10]]}
    sides["proposed"] = [application(number, 2) for number in untouched[:2]]
    for name, applications in sides.items():
        items = [body for bodies in applications for body in bodies]
        (project.dir / name).write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": items}))
    held = compare(
        *("--overlay", "-", "--overlay-base", "base"),
        manifests=(project.dir / "proposed").read_text(),
        EXPORTER_OVERLAY="proposed",
        EXPORTER_OVERLAY_BASE="base",
    )
    assert "a guard holds" in held and named(held) != steps


def test_both_previews_agree_after_any_mix_of_changes(project, kube, consul):
    draw, editions, seen = random.Random(1), dict.fromkeys(range(12), 0), set()

    def write(number):
        editions[number] = (editions.get(number, 0) + 1) % 8
        kube.apply(*application(number, editions[number]))

    def delete(number):
        for body in application(number, editions.pop(number)):
            kube.delete(body["kind"], body["metadata"]["name"], "shop")

    def some_key():
        return draw.choice(sorted(key for key in consul.values() if re.search("/(routes|groups|services)/", key)))

    def spoil(key):
        consul.put(key, consul.values()[key] + " ", consul.entries()[key].flags)

    changes = [
        lambda: write(draw.randrange(24)),
        lambda: write(draw.choice(sorted(editions))),
        lambda: delete(draw.choice(sorted(editions))),
        lambda: kube.apply(node(f"n{(number := draw.randrange(1, 5))}", f"127.0.{draw.randrange(2)}.{number + 1}")),
        lambda: consul.delete(some_key()),
        lambda: spoil(some_key()),
        lambda: stack.configure(weight=draw.randrange(1, 100)),
    ]
    kube.apply(node("n1", "127.0.0.2"), *(body for number in editions for body in application(number)))
    stack = project.stack("prod", EVERYTHING)
    stack.cli("sync")
    for size in (1, 2, 4, 4, 8, 8):
        for change in draw.choices(changes, k=size):
            change()
        ours = stack.cli("preview").stdout
        assert FULL not in ours and named(ours) == named(stack.preview("--diff", "--suppress-outputs").stdout)
        seen.update(named(ours).values())
        if draw.random() < 0.5:  # Otherwise the next changes come on top of these.
            stack.cli("sync", check=False)
    assert seen >= {"create", "update", "delete"}


def test_it_says_why_it_runs_the_whole_program_and_passes_the_overlay_on(project, kube, monkeypatch):
    kube.apply(node("n1", "127.0.0.2"))
    stack = project.stack("prod", {"clusterId": "prod"})
    stack.init()
    proposed = json.dumps(service("web", 30001))
    first = stack.cli("preview", "--overlay", "-", "--namespace", "shop", input=proposed).stdout
    assert first.startswith(f"{FULL} the stack has never been updated:")
    assert named(first)[f"consul:index/keys:Keys::{key_of('shop-web')}"] == "create"

    stack.cli("sync")
    for name, value in stack.env.items():
        monkeypatch.setenv(name, value)
    assert not suits_shortcuts(find_project(project.dir), "prod")
    monkeypatch.setattr("exporter.controller.preview.MOST_RESOURCES_IN_FULL", 1)
    assert suits_shortcuts(find_project(project.dir), "prod")
    broken = json.dumps(service("shop/web", 30001, {"load-balancer-listen-port": "eighty"}))
    strict = stack.cli("preview", "--overlay", "-", input=broken, env={"EXPORTER_STRICT": "true"}, check=False)
    assert strict.returncode == 1 and "eighty" in strict.stdout and "the preview is strict" in strict.stderr

    with (project.dir / "__main__.py").open("a") as program:
        program.write("import pulumi\npulumi.ComponentResource('own:index:Part', 'mine')\n")
    assert not suits_shortcuts(find_project(project.dir), "prod")
    own = stack.cli("preview").stdout
    assert own.startswith(f"{FULL} the project has a program of its own")
    assert named(own) == {"own:index:Part::mine": "create"}


def test_a_clouds_secrets_are_compared_and_never_shown(project, kube):
    kube.apply(node("n1", "127.0.0.2"), load_balancer("shop/lb", 30002))
    stack = project.stack("prod", {"clusterId": "prod", "balancers": {"edge": {"target": "toy"}}})

    def with_toy(command):
        child = stack.popen(sys.executable, ROOT / "tests/declare/toy_cloud.py", command)
        output = child.communicate()[0]
        assert child.returncode == 0, output
        return output

    with_toy("sync")
    kube.apply(load_balancer("shop/new", 30003))
    output = with_toy("preview")
    assert named(output) == {
        f"consul:index/keys:Keys::{PREFIX}/balancers/edge/prod/routes/service/shop/new": "create",
        "consul:index/service:Service::toy listener Service/shop/new": "create",
        "pulumi-python:dynamic/exporter:Statuses::statuses": "update",
    }
    assert "first-password" not in output

    exported = stack.state()
    exported["deployment"]["secrets_providers"] = {"type": "service"}
    for part, is_bound in (("Keys::", False), ("toy listener", True)):
        urns = [resource["urn"] for resource in exported["deployment"]["resources"] if part in resource["urn"]]
        assert excerpt_of(find_project(project.dir), "prod", exported, urns).needs_its_backend == is_bound


OURS = "from exporter.declare.program import main\n\nmain()\n"


@pytest.mark.parametrize(
    ("file", "text", "must_run"),
    [
        ("__main__.py", f'\ufeff"""Mine."""\n# A comment.\n{OURS}'.replace("\n", "\r\n"), False),
        ("__main__.py", f"import our_sources\n{OURS}", True),
        ("__main__.py", "main(", True),
        ("Pulumi.yaml", "name: fleet\nmain: elsewhere/", True),
        ("Pulumi.prod.yaml", "environment: [shared]", True),
    ],
)
def test_only_the_generated_program_is_left_unrun(tmp_path, file, text, must_run):
    for name, content in (
        {"__main__.py": OURS, "Pulumi.yaml": "name: fleet", "Pulumi.prod.yaml": ""} | {file: text}
    ).items():
        (tmp_path / name).write_bytes(content.encode())
    assert bool(why_program_must_run(find_project(tmp_path), "prod")) == must_run
