"""What the release of format 1 stored opens whole."""

import json
import subprocess
import sys

from tests.builders import ingress
from tests.sync.helpers import EVERYTHING, one_of_each

TYPES = {
    "consul:index/keys:Keys",
    "consul:index/node:Node",
    "consul:index/service:Service",
    "kubernetes:apps/v1:DaemonSet",
    "kubernetes:core/v1:ConfigMapPatch",
    "pulumi-python:dynamic/exporter:LoadBalancerStatus",
}


def test_a_state_its_keys_and_a_tree_open_with_no_delete_and_no_replacement(project, kube, consul, released):
    kube.apply(*one_of_each(), ingress("shop/front", ("shop.test", "/", "web")))
    stack, old = project.stack("prod", EVERYTHING), {"PYTHONPATH": str(released)}
    where = [sys.executable, "-c", "import exporter; print(exporter.__file__)"]
    assert subprocess.check_output(where, cwd=project.dir, env=stack.env | old, text=True).startswith(str(released))
    program = (project.dir / "__main__.py").read_text()
    (project.dir / "__main__.py").write_text((released / "__main__.py").read_text())
    stack.up(env=old)
    stack.cli("render", "--out", "tree", env=old)
    before, keys, tree = stack.state()["deployment"]["resources"], consul.entries(), stored_keys(project.dir)
    assert {each["type"] for each in before} >= TYPES

    steps = json.loads(stack.preview("--json").stdout)["steps"]
    assert not [step["urn"] for step in steps if step["op"] not in ("same", "refresh", "update")]
    stack.cli("sync")
    (project.dir / "__main__.py").write_text(program)
    stack.up("--expect-no-changes")
    assert identities(stack.state()["deployment"]["resources"]) == identities(before)
    assert consul.entries() == keys
    stack.cli("render", "--out", "tree")
    assert tree
    assert stored_keys(project.dir) == tree


def identities(resources):
    return {each["urn"]: each.get("id") for each in resources}


def stored_keys(folder):
    return {path: path.read_bytes() for path in (folder / "tree" / "consul").rglob("*.json")}
