"""The ways in which a kubeconfig's user proves who it is."""

import base64
import json
import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from exporter.errors import ExporterError
from exporter.kube.kubeconfig import ExecPlugin, KubeContext

PLUGIN_SECONDS = 120
_EXEC_EXTENSION = "client.authentication.k8s.io/exec"


@dataclass(frozen=True)
class Proof:
    authorization: str = field(default="", repr=False)  # the header's value
    certificate: bytes = b""
    key: bytes = field(default=b"", repr=False)


# Called for each request. Its argument says that the API server refused the last proof.
Login = Callable[[bool], Proof]


def login_of(context: KubeContext) -> Login:
    """An exec plugin is run only if the user has no other credentials, as with kubectl."""
    user, file = context.user, context.user_file

    def from_files(_refused: bool) -> Proof:
        """Read each time, because tokens and certificates are renewed in place."""
        certificate = user.client_certificate_data or read_named(file, "client-certificate", user.client_certificate)
        key = user.client_key_data or read_named(file, "client-key", user.client_key)
        return Proof(_authorization(context), certificate, key)

    if user.auth_provider:
        header = _auth_provider(context)
        return lambda refused: replace(from_files(refused), authorization=header())
    return _PluginLogin(user.exec, context) if user.exec and from_files(False) == Proof() else from_files


def read_named(kubeconfig: Path, field_name: str, path: str) -> bytes:
    """The file that a field names, or nothing if it names none."""
    try:
        return (kubeconfig.parent / path).read_bytes() if path else b""
    except OSError as error:
        raise ExporterError(
            f"the kubeconfig {kubeconfig}: cannot read its {field_name}, {kubeconfig.parent / path}: {error.strerror}"
        ) from None


def _authorization(context: KubeContext) -> str:
    user = context.user
    if user.token_file and (not user.token or (context.user_file.parent / user.token_file).exists()):
        token = read_named(context.user_file, "tokenFile", user.token_file).decode(errors="replace")
        return _bearer(token, f"the tokenFile of the kubeconfig {context.user_file}")
    if user.token:
        return _bearer(user.token, f"the token in the kubeconfig {context.user_file}")
    pair = f"{user.username}:{user.password}"
    return f"Basic {base64.b64encode(pair.encode()).decode()}" if user.username else ""


def _bearer(token: str, source: str) -> str:
    token = token.strip()
    if not (token and token.isascii() and token.isprintable()):
        raise ExporterError(f"{source} is empty, or holds a line break or another stray character; set it to the token")
    return f"Bearer {token}"


def _auth_provider(context: KubeContext) -> Callable[[], str]:
    """The Kubernetes client has these. It takes half a second to import, so it is left out where it can be."""
    from kubernetes.client import Configuration
    from kubernetes.config import load_kube_config_from_dict

    provider = context.user.auth_provider or {}
    where = f"the kubeconfig {context.user_file}: its auth-provider {str(provider.get('name'))!r}"
    document = {
        "contexts": [{"name": "only", "context": {"cluster": "only", "user": "only"}}],
        "clusters": [{"name": "only", "cluster": {}}],
        "users": [{"name": "only", "user": {"auth-provider": provider}}],
    }

    def header() -> str:
        """Loading it again renews a token that has expired, and keeps the new one in `document`."""
        configuration = Configuration()
        try:
            load_kube_config_from_dict(document, "only", configuration, persist_config=False)
        except Exception as error:  # It lets through whatever its OAuth and HTTP libraries raise.
            raise ExporterError(f"{where} failed ({type(error).__name__}); log in again with kubectl") from None
        if not (found := authorization_in(configuration)):
            raise ExporterError(f"{where} gave no token; log in again with kubectl, or use an exec plugin")
        return found

    return header


def authorization_in(configuration: Any) -> str:
    """Of the Kubernetes client's `Configuration`."""
    return next((str(each["value"]).strip() for each in configuration.auth_settings().values()), "")


class _PluginLogin:
    """Keeps the plugin's answer until it expires or is refused."""

    def __init__(self, plugin: ExecPlugin, context: KubeContext) -> None:
        self._plugin, self._context = plugin, context
        self._proof: Proof | None = None
        self._expires: datetime | None = None

    def __call__(self, refused: bool) -> Proof:
        if refused or self._proof is None or (self._expires and self._expires <= datetime.now(UTC)):
            self._proof, self._expires = self._parse(self._run())
        return self._proof

    def _run(self) -> bytes:
        plugin = self._plugin
        interactive = plugin.interactive_mode != "Never" and sys.stdin is not None and sys.stdin.isatty()
        spec = {"interactive": interactive} | ({"cluster": self._cluster()} if plugin.provide_cluster_info else {})
        request = {"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec}
        variables = {each.name: each.value for each in plugin.env} | {"KUBERNETES_EXEC_INFO": json.dumps(request)}
        command = self._context.user_file.parent / plugin.command if os.sep in plugin.command else plugin.command
        try:
            done = subprocess.run(
                [command, *plugin.args],
                env=os.environ | variables,
                stdin=None if interactive else subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=None if interactive else subprocess.PIPE,
                timeout=PLUGIN_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise self._failure(f"no answer in {PLUGIN_SECONDS} s") from None
        except OSError as error:
            raise self._failure(f"{error.strerror} {plugin.install_hint}") from None
        if done.returncode:
            raise self._failure(f"it exited with {done.returncode} {(done.stderr or b'').decode(errors='replace')}")
        return done.stdout

    def _cluster(self) -> dict[str, Any]:
        cluster = self._context.cluster
        fields = cluster.model_dump(
            by_alias=True, include={"server", "tls_server_name", "insecure_skip_tls_verify", "proxy_url"}
        )
        fields["certificate-authority-data"] = base64.b64encode(authority_of(self._context)).decode()
        extensions = {each.get("name"): each.get("extension") for each in cluster.extensions}
        return {name: value for name, value in (fields | {"config": extensions.get(_EXEC_EXTENSION)}).items() if value}

    def _parse(self, output: bytes) -> tuple[Proof, datetime | None]:
        try:
            status = json.loads(output)["status"]
            token, stamp = status.get("token"), status.get("expirationTimestamp")
            proof = Proof(
                _bearer(token, f"the token from {self._plugin.command}") if token else "",
                *((status.get(name) or "").encode() for name in ("clientCertificateData", "clientKeyData")),
            )
            expires = datetime.fromisoformat(stamp).astimezone(UTC) if stamp else None
        except (ValueError, KeyError, TypeError, AttributeError):
            raise self._failure("what it printed is not an ExecCredential") from None
        if not (proof.authorization or proof.key):
            raise self._failure("it gave no credentials")
        return proof, expires

    def _failure(self, reason: str) -> ExporterError:
        return ExporterError(
            f"the kubeconfig's exec plugin {self._plugin.command} failed: {' '.join(reason.split())[:300]}. "
            "Run it by hand, and log in again."
        )


def authority_of(context: KubeContext) -> bytes:
    cluster = context.cluster
    return cluster.certificate_authority_data or read_named(
        context.cluster_file, "certificate-authority", cluster.certificate_authority
    )
