"""The code of each release, taken from this repository's history."""

import json
import subprocess
import sys
from pathlib import Path

from tests.sandbox.environment import ROOT

FORMAT_1, FORMAT_2 = "65cd1cf", "1afc60a"


def unpack(commit, folder):
    """With the folder on PYTHONPATH, `import exporter` gives that commit's code."""
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
    assert archive.returncode == 0, f"this clone lacks commit {commit}; run `git fetch --unshallow`"
    folder.mkdir(parents=True, exist_ok=True)
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    return folder


def ask(code, question, *arguments):
    """What a function of in_release.py returns, when it runs with the code in that folder."""
    command = [sys.executable, Path(__file__).with_name("in_release.py"), question]
    env = {"PYTHONPATH": str(code)}
    done = subprocess.run(command, env=env, input=json.dumps(arguments), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)
