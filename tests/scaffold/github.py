"""Stand-ins for GitHub: its comment API, and a runner that runs a workflow's own shell steps."""

import itertools
import json
import os
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import yaml

from tests.scaffold.running import GIT, run, venv_with_dependencies

TOKEN = "job-token"
_NOTES = "/api/v4/projects/1/merge_requests/7/notes"
_GITLAB_ROUTES = [(f"^(GET|POST) {_NOTES}$", r"\1 7/comments"), (f"^PUT {_NOTES}/", "PATCH comments/")]


class Comments(ThreadingHTTPServer):
    """Of pull request 7 in team/repo, or of merge request 7 in GitLab's project 1."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.comments = []
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def add(self, body, kind):
        self.comments.append({"id": len(self.comments), "body": body, "user": {"type": kind}, "author": {"id": kind}})

    @property
    def ours(self):
        return [each["body"] for each in self.comments if each["user"]["type"] == "Bot"]


class _Handler(BaseHTTPRequestHandler):
    def answer(self):
        url = urlsplit(self.path)
        route = f"{self.command} {url.path.removeprefix('/repos/team/repo/issues/')}"
        for theirs, ours in _GITLAB_ROUTES:
            route = re.sub(theirs, ours, route)
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}").get("body", "")
        found = {}
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.send_error(401)
        if len(body) > 65536:
            return self.send_error(422)
        if route == "GET /api/v4/user":
            found = {"id": "Bot"}
        elif route == "GET 7/comments":
            size, page = (int(parse_qs(url.query)[name][0]) for name in ("per_page", "page"))
            found = self.server.comments[size * (page - 1) : size * page]
        elif route == "POST 7/comments":
            self.server.add(body, "Bot")
        elif route.startswith("PATCH comments/"):
            self.server.comments[int(route.rpartition("/")[2])]["body"] = body
        else:
            return self.send_error(404)
        self.send_response(200)
        self.end_headers()
        return self.wfile.write(json.dumps(found).encode())

    do_GET = do_POST = do_PATCH = do_PUT = answer

    def log_message(self, *args):
        pass


class Runner:
    """Runs every job in order, each in a fresh folder. Jobs' conditions are left to actionlint.

    `context` holds the values of expressions, such as "secrets.X"; `repositories` the Git folder for each
    `repository:` of a checkout, with "" for the workflow's own.
    """

    def __init__(self, folder, env, context, repositories):
        self.folder, self.env, self.context, self.repositories = folder, env, context, repositories
        self.environments = {}  # more context, by a job's `environment`
        self.log = ""
        self._numbers = itertools.count()
        self._installed = None

    def run(self, file, **inputs):
        """Returns whether each job passed, by its name and its stack."""
        workflow, passed = yaml.safe_load(Path(file).read_text()), {}
        context = self.context | {f"inputs.{name}": value for name, value in inputs.items()}
        self.log, self._artifacts = "", []
        for name, job in workflow["jobs"].items():
            matrix = job.get("strategy", {}).get("matrix", {}).get("stack")
            for stack in json.loads(_fill(matrix, context) or "[]") if matrix else [""]:
                own = context | {"matrix.stack": stack}
                own |= self.environments.get(_fill(job.get("environment", ""), own), {})
                passed[f"{name} {stack}".strip()] = self._job(job, own, workflow.get("env", {}))
                context |= {f"needs.{name}.outputs.{k}": _fill(v, own) for k, v in job.get("outputs", {}).items()}
        return passed

    def _job(self, job, context, variables):
        root = self.folder / f"job-{next(self._numbers)}"
        (temp := root / "temp").mkdir(parents=True)
        context["runner.temp"] = str(temp)
        files = {f"GITHUB_{name}": str(root / name) for name in ("ENV", "PATH", "OUTPUT", "STEP_SUMMARY")}
        env = self.env | variables | files | {"RUNNER_TEMP": str(temp)}
        return self._steps(job["steps"], context, env, root / "work")

    def _steps(self, steps, context, env, work):
        passed = True
        for step in steps:
            if passed or "!cancelled()" in step.get("if", ""):
                passed &= (
                    self._shell(step, context, env, work) if "run" in step else self._use(step, context, env, work)
                )
        return passed

    def _shell(self, step, context, env, work):
        if step["name"] == "Install" and self._installed:
            env["PATH"] = f"{self._installed}{os.pathsep}{env['PATH']}"
            (work / ".venv").symlink_to(self._installed.parent)
            return True
        if step["name"] == "Install":
            # Only the first job runs it, on top of linked dependencies.
            self._installed = venv_with_dependencies(work / ".venv")
        files = {name: Path(env[f"GITHUB_{name}"]) for name in ("ENV", "PATH", "OUTPUT")}
        for file in files.values():
            file.write_text("")
        own = env | {name: _fill(value, context) for name, value in step.get("env", {}).items()}
        result = run(
            "bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"], cwd=work, env=own, check=False
        )
        self.log += result.output
        lines = {name: file.read_text().splitlines() for name, file in files.items()}
        env |= dict(line.split("=", 1) for line in lines["ENV"])
        env["PATH"] = os.pathsep.join([*lines["PATH"], env["PATH"]])
        context |= dict(f"steps.{step['id']}.outputs.{line}".split("=", 1) for line in lines["OUTPUT"])
        return result.returncode == 0

    def _use(self, step, context, env, work):
        given = {name: _fill(str(value), context) for name, value in step.get("with", {}).items()}
        action = step["uses"].partition("@")[0]
        if action.startswith("./"):
            steps = yaml.safe_load((work / action / "action.yml").read_text())["runs"]["steps"]
            return self._steps(steps, {f"inputs.{name}": value for name, value in given.items()}, env, work)
        if action == "actions/checkout":
            source = self.repositories[given.get("repository", "")].as_uri()
            depth = given.get("fetch-depth", "1")
            run(*GIT, "clone", "--quiet", "--depth", depth, source, work / given.get("path", ""), cwd="/")
        elif action == "actions/upload-artifact":
            self._artifacts += filter(os.path.exists, [given["path"]])
        elif action == "actions/download-artifact":
            os.makedirs(given["path"])
            for file in self._artifacts:
                shutil.copy(file, given["path"])
        else:
            assert action in ("actions/setup-python", "pulumi/actions")  # The sandbox has both.
        return True


def _fill(text, context):
    """Knows names, 'literals' and ||. fromJSON is left to the caller."""

    def value(match):
        choices = re.sub(r"^fromJSON\((.*)\)$", r"\1", match[1]).split(" || ")
        return next(filter(None, (c.strip("'") if c.startswith("'") else context.get(c) for c in choices)), "")

    return re.sub(r"\$\{\{ (.*?) \}\}", value, text)
