"""Scratch Pulumi projects, run by the real engine."""

import json
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import yaml

from tests.sandbox.environment import BIN, ROOT, sandbox_env
from tests.sandbox.processes import Child

_TEXT = {"encoding": "utf-8", "errors": "replace"}


@dataclass(frozen=True)
class Result:
    returncode: int
    stdout: str
    stderr: str

    @property
    def output(self):
        return self.stdout + self.stderr


class Project:
    """The repository's program, without its fleet-wide settings. Overwrite `dir / "__main__.py"` to run another."""

    def __init__(self, dir, kube, consul):
        self.dir = Path(dir).resolve()
        self.kube, self.consul = kube, consul
        self.home = self.dir / ".sandbox"
        self._children = []
        (self.dir / "stacks").mkdir(parents=True, exist_ok=True)
        document = yaml.safe_load((ROOT / "Pulumi.yaml").read_text())
        document.pop("config", None)
        (self.dir / "Pulumi.yaml").write_text(yaml.safe_dump(document, sort_keys=False))
        shutil.copy(ROOT / "__main__.py", self.dir)
        if not (self.dir / ".venv").exists():
            (self.dir / ".venv").symlink_to(ROOT / ".venv")

    def stack(self, name, config=None, kube=None):
        stack = Stack(self, name, sandbox_env(self.home, kube or self.kube, self.consul))
        stack.configure(**(config or {}))
        return stack

    def close(self):
        """Ends whatever `Stack.popen` left running."""
        while self._children:
            self._children.pop().end()


class Stack:
    def __init__(self, project, name, env):
        self.project, self.name, self.env = project, name, env
        self.dir = project.dir
        self.config_file = self.dir / "stacks" / f"Pulumi.{name}.yaml"
        self._initialised = False

    def configure(self, **changes):
        """Sets keys, which are under `exporter:` unless they hold a colon. None removes one."""
        document = (yaml.safe_load(self.config_file.read_bytes()) if self.config_file.exists() else None) or {}
        config = document.get("config") or {}
        config |= {key if ":" in key else f"exporter:{key}": value for key, value in changes.items()}
        document["config"] = {key: value for key, value in config.items() if value is not None}
        self.config_file.write_text(yaml.safe_dump(document))

    def init(self):
        """Makes the stack in the backend, once. Every method that may need it calls this."""
        if not self._initialised:
            self._run([BIN / "pulumi", "stack", "select", "--create", self.name, "--non-interactive"])
            self._initialised = True

    def pulumi(self, *args, check=True, env=None):
        self.init()
        return self._run([BIN / "pulumi", *args, "--stack", self.name, "--non-interactive"], check, env)

    def up(self, *args, check=True, env=None):
        return self.pulumi("up", "--yes", "--skip-preview", *args, check=check, env=env)

    def preview(self, *args, check=True, env=None):
        return self.pulumi("preview", *args, check=check, env=env)

    def destroy(self, *args, check=True, env=None):
        return self.pulumi("destroy", "--yes", "--skip-preview", *args, check=check, env=env)

    def state(self):
        """What `pulumi stack export` prints. The resources are under ["deployment"]["resources"]."""
        return json.loads(self.pulumi("stack", "export").stdout)

    def outputs(self):
        return json.loads(self.pulumi("stack", "output", "--json").stdout)

    def cli(self, *args, check=True, env=None, input=None):
        if args and args[0] in ("sync", "watch"):
            self.init()
        return self._run([ROOT / ".venv/bin/service-exporter", *args, "--stack", self.name], check, env, input)

    def popen(self, *argv, env=None, **options):
        """Starts exactly `argv` in the project, with both outputs on `.stdout`. `.end()` kills it and its plugins."""
        self.init()
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        child = Child(argv, cwd=self.dir, env=self._environment(env), **(streams | _TEXT | options))
        self.project._children.append(child)
        return child

    def _environment(self, changes):
        return {name: str(value) for name, value in (self.env | (changes or {})).items() if value is not None}

    def _run(self, argv, check=True, env=None, input=None):
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        child = Child(argv, cwd=self.dir, env=self._environment(env), **streams, **_TEXT)
        try:
            stdout, stderr = child.communicate(input)
        finally:
            child.end()
        result = Result(child.returncode, stdout, stderr)
        if check and result.returncode:
            raise AssertionError(f"{shlex.join(child.args)} exited {result.returncode}:\n{result.output}")
        return result
