"""`doctor`: checks what a first run needs, and names the fix for whatever is missing. It only asks."""

import itertools
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, NamedTuple

from packaging.version import InvalidVersion, Version

from exporter.consul.client import ConsulClient, ConsulDenied
from exporter.consul.reading import read_agents
from exporter.controller.engine import Engine, Supervision, read_state
from exporter.controller.preview import copy_of_config
from exporter.errors import ExporterError
from exporter.frozen import frozen
from exporter.kube.api import KubeApi, Place
from exporter.kube.snapshots import connect
from exporter.model.annotations import BOOLEANS
from exporter.model.findings import counted
from exporter.model.keys import marker_key
from exporter.model.published import Agent
from exporter.scaffold import access
from exporter.scaffold.files import PULUMI_VERSION, extras_for
from exporter.scaffold.pinning import plugin_versions, uninstalled
from exporter.stack_config import Config, Project, short_name

Purpose = Literal["preview", "up", "watch"]

OLDEST_PULUMI = Version("3.125.0")
_PARALLEL_REVIEWS = 4
_MOST_CONSUL_QUESTIONS = 64  # in one request


@frozen
class Check:
    text: str
    fix: str = ""  # empty: nothing is missing
    details: Sequence[str] = ()


def examine(project: Project, config: Config, purpose: Purpose | None) -> Iterator[Check]:
    """One part's failure does not hide the others. By default a stack with a balancer is checked for `watch`."""
    purpose = purpose or ("watch" if config.settings.balancers else "up")
    engine = Engine(config.full_name, config.directory, Supervision())
    if shutil.which("pulumi"):
        yield from _tried("The Pulumi CLI does not run", _cli(engine))
        yield from _tried("Pulumi's plugins cannot be listed", _plugins(engine, config))
        yield from _tried("Pulumi's state cannot be used", _backend(engine, project))
    else:
        yield Check(
            "The Pulumi CLI is not on PATH, so its plugins and backend were not checked",
            f"install Pulumi {PULUMI_VERSION}",
        )
    yield from _python(config)
    if not config.settings.manifests:
        yield from _tried("Kubernetes cannot be asked", _kubernetes(config, purpose))
    yield from _tried("Consul cannot be asked", _consul(config, purpose))


def _tried(failure: str, checks: Iterable[Check]) -> Iterator[Check]:
    """Every error of ours ends with what to do."""
    try:
        yield from checks
    except ExporterError as error:
        yield Check(failure, " ".join(error.problems))


# Pulumi


def _cli(engine: Engine) -> Iterator[Check]:
    printed = engine.read("version").decode(errors="replace").strip()
    try:
        is_new_enough = Version(printed.partition("-")[0]) >= OLDEST_PULUMI
    except InvalidVersion:
        is_new_enough = False
    if is_new_enough:
        yield Check(f"The Pulumi CLI is {printed}")
    else:
        yield Check(
            f"The Pulumi CLI is {printed:.50}, not {OLDEST_PULUMI} or newer", f"install Pulumi {PULUMI_VERSION}"
        )


def _plugins(engine: Engine, config: Config) -> Iterator[Check]:
    wanted = plugin_versions(extras_for([config.settings]))
    if not config.settings.in_cluster_balancers:
        del wanted["kubernetes"]
    listed = json.loads(engine.read("plugin", "ls", "--json")) or []
    installed = {(plugin["name"], plugin.get("version")) for plugin in listed if plugin["kind"] == "resource"}
    uses_path = not BOOLEANS.get(os.environ.get("PULUMI_IGNORE_AMBIENT_PLUGINS", ""))
    for name, version in wanted.items():
        if uses_path and (program := shutil.which(f"pulumi-resource-{name}")):
            yield Check(f"The plugin {name} is {program}")
        elif (name, version) in installed:
            yield Check(f"The plugin {name} {version} is installed")
        else:
            fix = f"run `pulumi plugin install resource {name} {version}`"
            yield Check(f"The plugin {name} {version} is not installed", fix)


def _backend(engine: Engine, project: Project) -> Iterator[Check]:
    backend = engine.backend().partition("?")[0]
    if not read_state(engine).exists:
        yield Check(
            f"The stack {engine.stack} is not in the backend {backend}",
            f"if it is new, run `pulumi stack init {engine.stack}`; if not, check PULUMI_BACKEND_URL and organization",
        )
        return
    yield Check(f"The stack {engine.stack} is in the backend {backend}")
    # Only Pulumi knows every secrets provider, and it checks a passphrase only when it uses one.
    with copy_of_config(project.stack_file(engine.stack)) as copy:
        engine.read("config", "set", "--secret", "doctor:trial", "x", "--stack", engine.stack, f"--config-file={copy}")
    yield Check("Pulumi can use the stack's passphrase or key")


def _python(config: Config) -> Iterator[Check]:
    for extra in uninstalled(extras_for([config.settings])):
        yield Check(
            f"The SDK for {extra} is not installed in {sys.prefix}",
            "run `service-exporter upgrade` and `pulumi install`, and then use .venv/bin/service-exporter",
        )
    environment = config.directory / ".venv"
    if not os.path.lexists(environment):
        return  # Pulumi builds it.
    try:
        subprocess.run([environment / "bin/python", "-c", "import exporter, pulumi"], capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        yield Check(f"{environment} lacks service-exporter", "delete it, so that Pulumi builds it again")
    else:
        yield Check(f"{environment} has service-exporter")


# Kubernetes


class _Permission(NamedTuple):
    verb: str
    group: str
    resource: str
    name: str
    namespace: str

    def __str__(self) -> str:
        what = ".".join(filter(None, [self.resource, self.group])) + (f" named {self.name}" if self.name else "")
        return f"{self.verb} on {what} {f'in the namespace {self.namespace}' if self.namespace else 'cluster-wide'}"


class _Reviews(Place):
    """Every account may ask what it may do. The API server answers, and stores nothing."""

    @property
    def path(self) -> str:
        return "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"

    def permission(self, verb: str) -> str:
        return "the ClusterRole system:basic-user"


def _kubernetes(config: Config, purpose: Purpose) -> Iterator[Check]:
    settings, write = config.settings, purpose != "preview"
    files = {"rbac.yaml" if write else "rbac-preview.yaml": access.rbac_manifests(settings, write=write)}
    if purpose == "watch":
        files["watch.yaml"] = access.event_rbac(settings)
    api = connect(config)
    for file, manifests in files.items():
        needed = list(_permissions(manifests))
        lacking = _refused(needed, lambda permission: _may(api, permission))
        if not lacking:
            yield Check(f"Kubernetes at {api.host} allows the {counted(len(needed), 'permission')} of {file}")
            continue
        account = f"{access.NAMESPACE}/{access.account_name(write=write)}"
        yield Check(
            f"Kubernetes at {api.host} refuses {len(lacking)} of the {counted(len(needed), 'permission')} of {file}",
            f"{_writing(config)}, apply {_file(config, file)}, and use the ServiceAccount {account}",
            list(map(str, lacking)),
        )


def _permissions(manifests: Sequence[access.Manifest]) -> Iterator[_Permission]:
    for role in manifests:
        namespace = role["metadata"].get("namespace", "")
        for rule in role.get("rules", ()):
            parts = (rule["verbs"], rule["apiGroups"], rule["resources"], rule.get("resourceNames", [""]))
            yield from (_Permission(*combination, namespace) for combination in itertools.product(*parts))


def _refused(needed: Sequence[_Permission], may: Callable[[_Permission], bool]) -> list[_Permission]:
    first = may(needed[0])  # alone, so that a server that is down is waited for only once
    with ThreadPoolExecutor(_PARALLEL_REVIEWS) as pool:
        answers = [first, *pool.map(may, needed[1:])]
    return [permission for permission, is_allowed in zip(needed, answers, strict=True) if not is_allowed]


def _may(api: KubeApi, permission: _Permission) -> bool:
    resource, _, subresource = permission.resource.partition("/")
    attributes = permission._asdict() | {"resource": resource, "subresource": subresource}
    place = _Reviews("SelfSubjectAccessReview")
    body = {"apiVersion": "authorization.k8s.io/v1", "kind": place.kind, "spec": {"resourceAttributes": attributes}}
    return bool(api.call("create", place, body=body)["status"]["allowed"])


def _writing(config: Config) -> str:
    return f"run `service-exporter init --stack {short_name(config.stack or '')} --rewrite`"


def _file(config: Config, name: str) -> str:
    return f"clusters/{short_name(config.stack or '')}/{name}"


# Consul


def _consul(config: Config, purpose: Purpose) -> Iterator[Check]:
    settings, client = config.settings, ConsulClient(config.consul)
    file = {"preview": "consul-preview.hcl", "up": "consul.hcl", "watch": "consul-watch.hcl"}[purpose]
    rules = access.watch_rules(settings) if purpose == "watch" else access.consul_rules(settings, write=purpose == "up")
    fix = f"{_writing(config)}, and set CONSUL_HTTP_TOKEN to a token with the policy {_file(config, file)}"
    try:
        lacking = list(_refused_rules(client, rules))
    except ConsulDenied:
        yield Check(f"Consul at {config.consul.url} does not know the token", fix)
        return
    if lacking:
        text = f"Consul at {config.consul.url} refuses {len(lacking)} of the {counted(len(rules), 'rule')} of {file}"
        yield Check(text, fix, access.as_hcl(lacking).splitlines())
    else:
        yield Check(f"Consul at {config.consul.url} allows the {counted(len(rules), 'rule')} of {file}")
    for name, balancer in settings.balancers.items():
        if not balancer.support.one_cluster:
            yield from _tried(f"The agents of {name} cannot be listed", _agents(client, config, name))


def _refused_rules(client: ConsulClient, rules: Sequence[access.ConsulRule]) -> Iterator[access.ConsulRule]:
    """Asks as Consul's own web pages do, which is the only way to learn of a write without making it."""
    path = "internal/acl/authorize"
    for start in range(0, len(rules), _MOST_CONSUL_QUESTIONS):
        asked = rules[start : start + _MOST_CONSUL_QUESTIONS]
        questions = [
            {"Resource": kind.removesuffix("_prefix"), "Segment": name, "Access": level} for kind, name, level in asked
        ]
        response = client.send("POST", path, body=questions)
        if response.status == 401 and b"ACL support disabled" in response.data:
            return
        answers = client.decode("POST", path, response, statuses=[200])
        yield from (rule for rule, answer in zip(asked, answers, strict=True) if not answer["Allow"])


def _agents(client: ConsulClient, config: Config, balancer: str) -> Iterator[Check]:
    if agents := read_agents(client, config.settings.kv_prefix, balancer):
        yield from map(_agent, agents.values())
    elif balancer in config.settings.in_cluster_balancers and not _is_published(client, config):
        yield Check(f"The first `pulumi up` will start the agents of {balancer}")
    else:
        yield Check(
            f"No agent of {balancer} reports to Consul",
            f"run this version's `service-exporter agent --balancer {balancer}` on each of its hosts, "
            f"with a token that has the policy {_file(config, f'consul-agent-{balancer}.hcl')}",
        )


def _is_published(client: ConsulClient, config: Config) -> bool:
    return client.get(marker_key(config.settings.kv_prefix, config.settings.cluster_id)) is not None


def _agent(agent: Agent) -> Check:
    who = f"The agent of {agent.balancer} on {agent.host}"
    if agent.is_too_old:
        return Check(f"{who} is {agent.version}, which cannot read this stack's routes", "upgrade it before the stack")
    if agent.problem:
        return Check(f"{who} cannot apply changes: {agent.problem}", f"see the agent's log on {agent.host}")
    return Check(f"{who} runs {agent.version}")
