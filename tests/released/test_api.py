"""Every function and class that was released still imports from its old path, and takes its old arguments."""

import json
import subprocess
import sys

from tests.sandbox.environment import ROOT

SIGNATURES = ROOT / "tests" / "released" / "signatures.py"


def describe(code, *arguments, input=None):
    command = [sys.executable, SIGNATURES, *arguments]
    done = subprocess.run(command, env={"PYTHONPATH": str(code)}, input=input, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def still_takes(old, new):
    """Each parameter is its name, its kind, and whether it may be left out."""
    positional = [name for name, kind, _ in old if kind.startswith("POSITIONAL")]
    optional_now = {name: optional for name, _, optional in new}
    return (
        [name for name, kind, _ in new if kind.startswith("POSITIONAL")][: len(positional)] == positional
        and all(name in optional_now and optional_now.pop(name) >= optional for name, _, optional in old)
        and all(optional_now.values())
    )


def test_every_released_name_imports_and_takes_its_arguments(released):
    old = describe(released, "--all")
    new = describe(ROOT, input=json.dumps(list(old)))
    assert len(old) > 700
    assert [name for name in old if name not in new] == []
    assert {name: new[name] for name in old if not still_takes(old[name], new[name])} == {}
