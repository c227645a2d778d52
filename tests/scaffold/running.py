"""Programs and virtual environments outside the checkout."""

import os
import shlex
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from exporter.scaffold.pinning import dependency_pins
from tests.sandbox import BIN, ROOT, Result, sandbox_env
from tests.sandbox.processes import Child

GIT = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]


def run(*argv, cwd, env=None, check=True):
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    child = Child(argv, cwd=cwd, env=env, encoding="utf-8", errors="replace", **streams)
    try:
        stdout, stderr = child.communicate()
    finally:
        child.end()
    assert not (check and child.returncode), f"{shlex.join(child.args)} exited {child.returncode}:\n{stdout}{stderr}"
    return Result(child.returncode, stdout, stderr)


def commit_all(folder, message="Change"):
    if not (folder / ".git").exists():
        run(*GIT, "init", "--quiet", "--initial-branch=main", cwd=folder)
    run(*GIT, "add", "--all", cwd=folder)
    run(*GIT, "commit", "--quiet", "--message", message, cwd=folder)
    return run(*GIT, "rev-parse", "HEAD", cwd=folder).stdout.strip()


def outside_env(home, kube=None, consul=None):
    """The sandbox's tools, with a Python that has nothing of the checkout."""
    env = sandbox_env(home, kube, consul)
    python = home / "python"
    python.mkdir(exist_ok=True)
    if not (python / "python3").exists():
        (python / "python3").symlink_to(Path(sys.executable).resolve())
    rest = [each for each in env["PATH"].split(os.pathsep) if not Path(each).is_relative_to(ROOT)]
    env = {name: value for name, value in env.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}
    return env | {"PATH": os.pathsep.join([str(python), str(BIN), *rest]), "PIP_COMPILE": "false"}


def venv_with_dependencies(folder):
    """Holds pip and what service-exporter declares that it needs, linked so as not to install them again."""
    run(Path(sys.executable).resolve(), "-m", "venv", "--without-pip", folder, cwd="/")
    packages = next(folder.glob("lib/*/site-packages"))
    for name in ["pip", *(pin.partition("==")[0] for pin in dependency_pins())]:
        distribution = metadata.distribution(name)
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(distribution.locate_file(top))
    return folder / "bin"
