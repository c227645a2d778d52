"""Reads kubeconfig files by kubectl's rules. No message quotes a value, since it may be a credential.

The Kubernetes client's reader is not used. Of several files it follows the last one's current context, and so would
publish another cluster than kubectl shows; and its errors quote tokens. See `tests/kube/test_kubernetes_client.py`.
"""

import base64
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

import pydantic
from pydantic import BeforeValidator, Field

from exporter.errors import ExporterError
from exporter.frozen import frozen
from exporter.manifests.documents import ParseError, likely_fix, parse_documents
from exporter.manifests.files import read_text
from exporter.model.findings import plain
from exporter.model.published import KubeChoice
from exporter.model.setting_types import suggestion

S = TypeVar("S", bound=pydantic.BaseModel)
_Data = Annotated[bytes, BeforeValidator(lambda text: base64.b64decode(str(text)))]


class _Section(pydantic.BaseModel):
    """Like kubectl, it passes over fields that it does not know."""

    model_config = pydantic.ConfigDict(
        frozen=True, coerce_numbers_to_str=True, alias_generator=lambda name: name.replace("_", "-"), defer_build=True
    )

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else given


class ClusterEntry(_Section):
    server: str = ""
    certificate_authority: str = ""
    certificate_authority_data: _Data = b""
    insecure_skip_tls_verify: bool = False
    tls_server_name: str = ""
    proxy_url: str = Field("", repr=False)
    extensions: list[dict[str, Any]] = []


class _Variable(_Section):
    name: str
    value: str = ""


class ExecPlugin(_Section):
    api_version: str = Field(alias="apiVersion")
    command: str
    args: list[str] = Field([], repr=False)
    env: list[_Variable] = Field([], repr=False)
    install_hint: str = Field("", alias="installHint")
    provide_cluster_info: bool = Field(False, alias="provideClusterInfo")
    interactive_mode: str = Field("IfAvailable", alias="interactiveMode")


class UserEntry(_Section):
    token: str = Field("", repr=False)
    token_file: str = Field("", alias="tokenFile")
    username: str = ""
    password: str = Field("", repr=False)
    client_certificate: str = ""
    client_certificate_data: _Data = b""
    client_key: str = ""
    client_key_data: _Data = Field(b"", repr=False)
    exec: ExecPlugin | None = None
    auth_provider: dict[str, Any] | None = Field(None, repr=False)
    as_user: str = Field("", alias="as")
    as_uid: str = ""
    as_groups: list[str] = []
    as_user_extra: dict[str, list[str]] = {}


class _ContextEntry(_Section):
    cluster: str = ""
    user: str = ""


class _Named(_Section):
    name: str = ""
    cluster: Any = None
    user: Any = None
    context: Any = None


class _File(_Section):
    current_context: str = ""
    clusters: list[_Named] = []
    users: list[_Named] = []
    contexts: list[_Named] = []


@frozen
class KubeContext:
    """The chosen context. The paths in its cluster and its user start at the folder of the file that defines each."""

    name: str
    cluster: ClusterEntry
    cluster_file: Path
    user: UserEntry
    user_file: Path


def kubeconfig_paths(choice: KubeChoice, base: Path) -> list[Path]:
    if choice.kubeconfig:
        return [base / Path(entry).expanduser() for entry in choice.kubeconfig.split(os.pathsep) if entry]
    named = os.environ.get("KUBECONFIG") or "~/.kube/config"
    return [Path(entry).expanduser() for entry in named.split(os.pathsep) if entry]


def current_context(paths: Sequence[Path]) -> str:
    """Empty if there is none."""
    return _current(_read_files(paths))


def read_context(paths: Sequence[Path], wanted: str = "") -> KubeContext | None:
    """None if there is no such file. Of several files, the first that has a name or a current context decides."""
    files = _read_files(paths)
    if not files:
        return None
    where = f"the kubeconfig {os.pathsep.join(map(str, files))}"
    contexts, clusters, users = (
        {
            entry.name: (getattr(entry, kind) or {}, path)
            for path in reversed(files)
            for entry in getattr(files[path], f"{kind}s")
        }
        for kind in ("context", "cluster", "user")
    )
    name = wanted or _current(files)
    if name not in contexts:
        missing = f"no context {name!r}" if name else "no current context"
        known = ", ".join(sorted(contexts))
        remedy = f"set kubernetes:context to one of {known}" if known else "add one, or correct KUBECONFIG"
        raise ExporterError(plain(f"{where} has {missing}; {remedy}"))
    context = _checked(_ContextEntry, *contexts[name], f"the context {name!r}")
    if context.cluster not in clusters:
        hint = suggestion(context.cluster, clusters) or "; add it"
        raise ExporterError(plain(f"{where} has no cluster {context.cluster!r} for the context {name!r}{hint}"))
    cluster, cluster_file = clusters[context.cluster]
    user, user_file = users.get(context.user, ({}, cluster_file))
    return KubeContext(
        name,
        _checked(ClusterEntry, cluster, cluster_file, f"the cluster {context.cluster!r}"),
        cluster_file.absolute(),
        _checked(UserEntry, user, user_file, f"the user {context.user!r}"),
        user_file.absolute(),
    )


def _current(files: dict[Path, _File]) -> str:
    return next(filter(None, (file.current_context for file in files.values())), "")


def _read_files(paths: Sequence[Path]) -> dict[Path, _File]:
    files = {}
    for path in filter(os.path.exists, paths):
        text = read_text(path, f"the kubeconfig {path}")
        try:
            documents = parse_documents(text)
        except ParseError as error:
            fix = likely_fix(error, text)
            raise ExporterError(f"the kubeconfig {path} is not valid YAML near line {error.line}; {fix}") from None
        files[path] = _checked(_File, documents[0].value if documents else {}, path, "its top level")
    return files


def _checked(section: type[S], value: Any, path: Path, part: str) -> S:
    try:
        return section.model_validate(value)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        fault = f"{field} is missing" if first["type"] == "missing" else f"{field or 'it'} has the wrong type or form"
        raise ExporterError(plain(f"the kubeconfig {path}: in {part}, {fault}; try kubectl on it")) from None
