"""From a project's files to a stack's settings and connections, as the Pulumi CLI reads them.

Pulumi hands a program only the result, so the files are read again for what was written.
"""

import difflib
import itertools
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml
from pydantic.alias_generators import to_camel

from exporter.consul.client import ConsulConnection, resolve_consul
from exporter.errors import ExporterError
from exporter.frozen import frozen
from exporter.manifests.documents import load_documents, resolve_plain, whole_if_integral
from exporter.manifests.files import read_text
from exporter.model.pools import Pool
from exporter.model.published import KubeChoice
from exporter.model.setting_types import suggestion
from exporter.model.settings import Settings, parse_settings

ORGANIZATION = "exporter:organization"

_STACK_FILE_KEYS = ("config", "secretsprovider", "encryptedkey", "encryptionsalt", "environment")
_PROJECT_VALUE_KEYS = {"value", "default", "type", "description", "secret", "items"}

_TEXT_KEYS = (
    *(
        f"exporter:{to_camel(name)}"
        for name, field in Settings.model_fields.items()
        if not isinstance(field.default, int | float | dict)
    ),
    *(ORGANIZATION, "consul:datacenter", "consul:namespace", "kubernetes:context"),
)

_SETTINGS = [*map(to_camel, Settings.model_fields), "organization"]
PROVIDER_KEYS = {
    "consul": (
        *("address", "scheme", "datacenter", "namespace"),
        *("caFile", "caPath", "caPem", "certFile", "keyFile", "insecureHttps"),
    ),
    "kubernetes": ("context", "kubeconfig"),
}
_IN_STATE = "Pulumi would keep it in the state"
_REFUSED = {
    "consul:token": f"{_IN_STATE}; set CONSUL_HTTP_TOKEN or CONSUL_HTTP_TOKEN_FILE instead",
    "consul:httpAuth": f"{_IN_STATE}; set CONSUL_HTTP_AUTH instead",
    "consul:keyPem": f"{_IN_STATE}; use consul:keyFile instead",
    "consul:certPem": "use consul:certFile, with consul:keyFile",
    "consul:headers": f"{_IN_STATE}; use CONSUL_HTTP_TOKEN or CONSUL_HTTP_AUTH instead",
    "consul:authJwt": "log in with `consul login`, and set CONSUL_HTTP_TOKEN_FILE to its token file",
}


@frozen
class Config:
    settings: Settings
    consul_config: Mapping[str, str]
    kube: KubeChoice
    directory: Path  # where relative paths in the config start
    project: str | None = None
    stack: str | None = None
    manifests_base: Path | None = None
    organization: str = ""  # in Pulumi Cloud

    @cached_property
    def consul(self) -> ConsulConnection:
        return resolve_consul(self.consul_config, os.environ, self.directory)

    @property
    def datacenter(self) -> str:
        return self.consul_config.get("datacenter", "")

    @property
    def full_name(self) -> str:
        """The name to give Pulumi, which would look for a bare one in the personal account of whoever runs it."""
        return _qualified(self.stack or "", self.organization)

    @property
    def up_command(self) -> str | None:
        """For a guard to quote, where the stack's bare name will not do."""
        return f"pulumi up --stack {self.full_name}" if self.stack and self.organization else None

    def check_organization(self, running_in: str) -> None:
        """A stack of the same name in another account has its own state, and would fight this one for the keys."""
        if running_in:
            _qualified(f"{running_in}/{short_name(self.stack or '')}", self.organization)

    @property
    def stack_id(self) -> str | None:
        """The name that the cluster's marker records."""
        return f"{self.project}/{short_name(self.stack)}" if self.stack else None


@frozen
class Project:
    file: Path
    name: str
    stack_folder: Path
    defaults: dict[str, Any]  # by namespace:key
    main: str = ""  # where the program is, if not beside the file

    @property
    def directory(self) -> Path:
        return self.file.parent

    def stack_names(self) -> list[str]:
        files = self.stack_folder.glob(f"Pulumi.*{self.file.suffix}")
        names = (file.stem.removeprefix("Pulumi.") for file in files)
        return sorted(name for name in names if not name.endswith(".deploy"))

    def stack_file(self, stack: str) -> Path:
        return self.stack_folder / f"Pulumi.{short_name(stack)}{self.file.suffix}"

    def full_name(self, stack: str) -> str:
        """As `Config.full_name`, also for a stack whose other settings only Pulumi can read."""
        return _qualified(stack, str(self.values(stack).get(ORGANIZATION) or ""))

    def imports_environments(self, stack: str) -> bool:
        return bool(_read_mapping(self.stack_file(stack)).get("environment"))

    def values(self, stack: str) -> dict[str, Any]:
        """A stack's value replaces the project's whole."""
        file = self.stack_file(stack)
        if not file.is_file():
            hint = suggestion(short_name(stack), self.stack_names()) or "; `service-exporter init` adds a stack"
            raise ExporterError(f"the stack {stack} has no config file {file}{hint}")
        document = _read_mapping(file)
        if strays := [key for key in document if key not in _STACK_FILE_KEYS]:
            raise ExporterError(
                f"{file}: {', '.join(strays)} at the top level would be ignored; indent it under config:"
            )
        # Pulumi hands the program an empty text for a key with no value.
        given = _config_of(document, file, self.name)
        return self.defaults | {key: "" if value is None else value for key, value in given.items()}


def load_config(
    stack: str | None, overrides: Sequence[str] = (), directory: Path | None = None, manifests: Sequence[str] = ()
) -> Config:
    """From the project's files. Without `stack`, its only stack is meant, unless `overrides` describe a cluster."""
    project = find_project(directory or Path())
    if project and not stack and not _describe_a_cluster(overrides, project):
        names = project.stack_names()
        if len(names) > 1:
            raise ExporterError(f"pass --stack with one of {', '.join(names)}, or settings with --set clusterId=NAME")
        stack = next(iter(names), None)
    if stack and not project:
        raise ExporterError(
            f"--stack {stack}: there is no Pulumi.yaml here or above; run it in the project, or use --set"
        )
    values = (project.values(stack) if stack else project.defaults) if project else {}
    return overridden_config(values, project, stack, overrides, manifests)


def _describe_a_cluster(overrides: Sequence[str], project: Project) -> bool:
    return bool(overrides) and "exporter:clusterId" in with_overrides(project.defaults, overrides)


def overridden_config(
    values: Mapping[str, Any],
    project: Project | None,
    stack: str | None,
    overrides: Sequence[str],
    manifests: Sequence[str],
) -> Config:
    values = with_overrides({key: _structured(value) for key, value in values.items()}, overrides)
    if manifests:
        values["exporter:manifests"] = list(manifests)
    config = config_from(values, project.directory if project else Path(), project.name if project else None, stack)
    from_command_line = manifests or any(
        override.removeprefix("exporter:").startswith("manifests=") for override in overrides
    )
    return replace(config, manifests_base=None) if from_command_line else config


def config_from(values: Mapping[str, Any], directory: Path, project: str | None, stack: str | None) -> Config:
    """`values` is keyed by namespace:key. Raises with every problem at once."""
    sections: dict[str, dict[str, Any]] = {"exporter": {}, "consul": {}, "kubernetes": {}}
    problems = list(_unquoted_values(values, directory, stack)) if stack else []
    for key, value in values.items():
        namespace, _, name = key.replace(":config:", ":").partition(":")
        if value is None:
            continue
        if refusals := list(_refusals(namespace, name, value)):
            problems += refusals
        elif namespace == "exporter":
            sections[namespace][name] = _structured(value)
        elif namespace in sections:
            sections[namespace][name] = value if isinstance(value, str) else json.dumps(value)
    organization = str(sections["exporter"].pop("organization", ""))
    if not re.fullmatch(r"[-\w.]*", organization, re.ASCII):
        problems.append(f"{ORGANIZATION}: write the name of one Pulumi organization, as in the address of its page")
    try:
        settings = _with_approvals(parse_settings(sections["exporter"]))
    except ExporterError as error:
        raise ExporterError(*error.problems, *problems) from None
    if problems:
        raise ExporterError(*problems)
    kube = KubeChoice(**sections["kubernetes"])
    return Config(settings, sections["consul"], kube, directory, project, stack, directory, organization)


def _refusals(namespace: str, name: str, value: Any) -> Iterator[str]:
    key = f"{namespace}:{name}"
    if key in _REFUSED:
        yield f"{key} is refused: {_REFUSED[key]}"
    elif namespace not in ("exporter", *PROVIDER_KEYS):
        if name in _SETTINGS:
            yield f"{key} would be ignored; did you mean exporter:{name}?"
        elif name in ("exporter", *PROVIDER_KEYS):
            yield f"{name} is written as a mapping, which would be ignored; write each key as {name}:<key>"
        elif near := difflib.get_close_matches(
            namespace, [provider for provider, keys in PROVIDER_KEYS.items() if name in keys]
        ):
            yield f"{key} would be ignored; did you mean {near[0]}:{name}?"
    elif isinstance(value, dict) and "secure" in value:
        yield f"{key} is encrypted, so only Pulumi could read it; it is no secret, so set it without --secret"
    elif namespace in PROVIDER_KEYS and name not in PROVIDER_KEYS[namespace]:
        yield f"{key}: unknown or unsupported setting{suggestion(name, PROVIDER_KEYS[namespace])}"
    elif key == "kubernetes:kubeconfig" and (not isinstance(value, str) or "\n" in value or value.startswith("{")):
        yield f"{key} holds a whole kubeconfig, and {_IN_STATE}; give the path of a file instead"


def _structured(value: Any) -> Any:
    """Pulumi hands a program every value as text, with lists and mappings as JSON."""
    if isinstance(value, int) and not isinstance(value, bool):
        return str(value)
    if isinstance(value, str) and value.startswith(("[", "{")):
        try:
            return json.loads(value)
        except ValueError:
            return value
    return value


def _with_approvals(settings: Settings) -> Settings:
    try:
        more = parse_settings({"clusterId": settings.cluster_id, "approve": os.environ.get("EXPORTER_APPROVE", "")})
    except ExporterError as error:
        raise ExporterError(
            *(problem.replace("exporter:approve", "EXPORTER_APPROVE") for problem in error.problems)
        ) from None
    return settings.model_copy(update={"approve": settings.approve + more.approve})


def with_overrides(values: Mapping[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """A key is under `exporter:` unless it names a namespace. Dots reach into a mapping."""
    result = dict(values)
    for override in overrides:
        key, equals, text = override.partition("=")
        if not key or not equals:
            raise ExporterError(f"--set {override!r:.80}: write key=value, such as --set clusterId=prod")
        name, *path = key.strip().split(".")
        name = name if ":" in name else f"exporter:{name}"
        result[name] = _set_path(result.get(name), path, _value(text, key))
    return result


def _value(text: str, key: str) -> Any:
    """A bare scalar stays text, as it does on its way from Pulumi: each setting converts its own."""
    is_template = text.lstrip().startswith("{{")
    structured = (
        text.lstrip().startswith(("[", "{", '"', "'", "- ")) or ": " in text or "\n" in text or text in ("null", "~")
    )
    if is_template or not structured:
        return text
    documents = load_documents(text, f"--set {key}")
    return documents[0].value if documents else None


def _set_path(current: Any, path: Sequence[str], value: Any) -> Any:
    if not path:
        return value
    mapping = current if isinstance(current, dict) else {}
    return mapping | {path[0]: _set_path(mapping.get(path[0]), path[1:], value)}


def find_project(directory: Path) -> Project | None:
    """In `directory` or the nearest folder above it."""
    folders = [directory.absolute(), *directory.absolute().parents]
    file = next(
        (path for folder in folders for path in (folder / "Pulumi.yaml", folder / "Pulumi.yml") if path.is_file()), None
    )
    if file is None:
        return None
    document = _read_mapping(file)
    name = document.get("name")
    if not isinstance(name, str):
        raise ExporterError(f"{file}: the project has no name; add name: service-exporter")
    defaults = {}
    for key, value in _config_of(document, file, name).items():
        if isinstance(value, dict) and not value.keys() <= _PROJECT_VALUE_KEYS:
            raise ExporterError(f"{file}: {key} is a mapping, which Pulumi needs under value: here; nest it so")
        defaults[key] = value.get("value", value.get("default")) if isinstance(value, dict) else value
    stack_folder = file.parent / str(document.get("stackConfigDir") or "")
    return Project(file, name, stack_folder, defaults, str(document.get("main") or ""))


def short_name(stack: str) -> str:
    return stack.rpartition("/")[2]


def _qualified(stack: str, organization: str) -> str:
    owner, is_qualified, _ = stack.partition("/")
    if is_qualified and organization and owner.lower() != organization.lower():
        raise ExporterError(
            f"the stack {short_name(stack)} belongs to the organization {organization}, not to {owner}; "
            f"pass --stack {organization}/{short_name(stack)}, or correct {ORGANIZATION}"
        )
    return stack if is_qualified or not organization else f"{organization}/{stack}"


def _read_mapping(file: Path) -> dict[str, Any]:
    documents = load_documents(read_text(file), str(file))
    if len(documents) > 1 or not all(isinstance(document.value, dict) for document in documents):
        raise ExporterError(f"{file}: write one YAML mapping, with the settings under config:")
    return documents[0].value if documents else {}


def _config_of(document: dict[str, Any], file: Path, project: str) -> dict[str, Any]:
    config = document.get("config") or {}
    if not isinstance(config, dict):
        raise ExporterError(f"{file}: config is not a mapping; write lines such as `exporter:clusterId: prod`")
    return {key if ":" in key else f"{project}:{key}": value for key, value in config.items()}


def _unquoted_values(values: Mapping[str, Any], directory: Path, stack: str) -> Iterator[str]:
    """A problem for each of `values` that is a changed reading of the stack's file or the project's."""
    try:
        project = find_project(directory)
        files = [project.file, project.stack_file(stack)] if project else []
        written = {key: node for file in files if file.is_file() for key, node in _config_nodes(file)}
    except (ExporterError, yaml.YAMLError):
        return  # Whoever read `values` from these files has either said so, or can read more than we can.
    for key in _TEXT_KEYS:
        node, given = written.get(key), values.get(key)
        if isinstance(node, yaml.ScalarNode) and not node.style and given is not None:
            read = _as_text(resolve_plain(node.value))
            if read != node.value and read == _as_text(given):
                yield (
                    f'{key}: {node.value} reads as {read}; quote it, as "{node.value}", '
                    f'or as "{read}" if the stack has already run with that'
                )


def _config_nodes(file: Path) -> Iterator[tuple[str, yaml.Node]]:
    config = _members(yaml.compose(read_text(file), yaml.BaseLoader)).get("config")
    for key, node in _members(config).items():
        yield key, _members(node).get("value") or _members(node).get("default") or node


def _members(node: yaml.Node | None) -> dict[str, yaml.Node]:
    return {str(key.value): value for key, value in node.value} if isinstance(node, yaml.MappingNode) else {}


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(whole_if_integral(value) if type(value) is float else value)


def fleet_problems(configs: Mapping[str, Config]) -> Iterator[str]:
    for (name, one), (other_name, other) in itertools.combinations(configs.items(), 2):
        if _destination(one) != _destination(other):
            continue
        both = f"the stacks {name} and {other_name}"
        if one.settings.cluster_id == other.settings.cluster_id:
            yield f"{both} both have clusterId {one.settings.cluster_id}; give each its own"
        elif overlap := _overlap(one.settings, other.settings):
            yield f"{both} have the overlapping pools {overlap[0]} and {overlap[1]}; give each its own addresses"


def _destination(config: Config) -> tuple[str, ...]:
    """Not the address: several can lead to one Consul."""
    return config.settings.kv_prefix, config.datacenter, config.consul_config.get("namespace", "")


def _overlap(one: Settings, other: Settings) -> tuple[str, str] | None:
    (own, shared), (other_own, other_shared) = _ranges(one), _ranges(other)
    return Pool(own).overlap(Pool(other_own + other_shared)) or Pool(shared).overlap(Pool(other_own))


def _ranges(settings: Settings) -> tuple[list[str], list[str]]:
    own = [text for ranges in settings.pools.values() for text in ranges]
    return own, [text for balancer in settings.balancers.values() for text in balancer.shared_pool]
