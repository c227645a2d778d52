"""Finds the API server, and connects to it with the credentials that kubectl would use.

The Kubernetes client reads a pod's ServiceAccount and runs auth-providers. Each other piece says what the client gets
wrong, and `tests/kube/test_kubernetes_client.py` shows it. Importing the client slows a start, so it is done on demand.
"""

import base64
import json
import os
import ssl
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote

import certifi
import urllib3

from exporter.errors import ExporterError
from exporter.frozen import frozen
from exporter.http_clients import connection_pool, proxy_for
from exporter.kube.kubeconfig import ExecPlugin, KubeContext, UserEntry, kubeconfig_paths, read_context
from exporter.model.published import KubeChoice

_CONNECTIONS = 16
_PLUGIN_SECONDS = 120
_EXEC_EXTENSION = "client.authentication.k8s.io/exec"
_OPEN_FILES = "/proc/self/fd"


@frozen
class Proof:
    authorization: str = field(default="", repr=False)  # the header's value
    certificate: bytes = b""
    key: bytes = field(default=b"", repr=False)


# Called for each request. Its argument says that the API server refused the last proof.
Login = Callable[[bool], Proof]


@frozen
class ClusterAccess:
    host: str
    login: Login
    origin: str  # where it was found, for messages
    authority: bytes = b""  # empty: the system's
    verify: bool = True
    server_name: str = ""
    proxy: str = field(default="", repr=False)
    impersonation: tuple[tuple[str, str], ...] = ()  # headers


def find_access(choice: KubeChoice, base: Path) -> ClusterAccess:
    paths = kubeconfig_paths(choice, base)
    if context := read_context(paths, choice.context):
        return _from_kubeconfig(context)
    is_chosen = choice.kubeconfig or choice.context or os.environ.get("KUBECONFIG")
    if not is_chosen and "KUBERNETES_SERVICE_HOST" in os.environ:
        return _from_service_account()
    raise ExporterError(
        f"there is no kubeconfig at {os.pathsep.join(map(str, paths))}; set KUBECONFIG, or read files with --manifests"
    )


def _from_kubeconfig(context: KubeContext) -> ClusterAccess:
    cluster, user, origin = context.cluster, context.user, f"the kubeconfig {context.cluster_file}"
    authority, host = _authority_of(context), cluster.server.strip().rstrip("/")
    if not host:
        raise ExporterError(f"{origin}: the cluster of the context {context.name!r} has no server; add its URL")
    if "://" not in host:
        uses_tls = (
            authority or cluster.insecure_skip_tls_verify or user.client_certificate or user.client_certificate_data
        )
        host = f"{'https' if uses_tls else 'http'}://{host}"
    return ClusterAccess(
        host=host,
        login=_login_of(context),
        origin=origin,
        authority=authority,
        verify=not cluster.insecure_skip_tls_verify,
        server_name=cluster.tls_server_name,
        proxy=cluster.proxy_url or proxy_for(host, os.environ),
        impersonation=_impersonation(user),
    )


def _impersonation(user: UserEntry) -> tuple[tuple[str, str], ...]:
    """The client ignores these fields, and so would act with the rights of the user itself."""
    headers = [("Impersonate-User", user.as_user), ("Impersonate-Uid", user.as_uid)]
    headers += [("Impersonate-Group", group) for group in user.as_groups]
    for name, values in user.as_user_extra.items():
        headers += [(f"Impersonate-Extra-{quote(name, safe='')}", value) for value in values]
    # Python sends a header as Latin-1, and the API server reads it as UTF-8.
    return tuple((name, value.encode().decode("latin-1")) for name, value in headers if value)


def _from_service_account() -> ClusterAccess:
    from kubernetes.client import Configuration  # noqa: PLC0415
    from kubernetes.config import ConfigException, load_incluster_config  # noqa: PLC0415

    configuration = Configuration()
    try:
        load_incluster_config(configuration)
        authority = Path(configuration.ssl_ca_cert).read_bytes()
    except (ConfigException, OSError) as error:
        raise ExporterError(
            f"cannot use the pod's ServiceAccount: {error} Check automountServiceAccountToken, or set KUBECONFIG."
        ) from None
    return ClusterAccess(
        host=configuration.host,
        login=lambda _refused: Proof(_authorization_in(configuration)),
        origin="the pod's ServiceAccount",
        authority=authority,
        proxy=proxy_for(configuration.host, os.environ),
    )


def _login_of(context: KubeContext) -> Login:
    """An exec plugin is run only if the user has no other credentials, as with kubectl."""
    user, file = context.user, context.user_file

    def from_files(_refused: bool) -> Proof:
        """Read each time, because tokens and certificates are renewed in place. The client reads a token once."""
        certificate = user.client_certificate_data or _read_named(file, "client-certificate", user.client_certificate)
        key = user.client_key_data or _read_named(file, "client-key", user.client_key)
        return Proof(_authorization(context), certificate, key)

    if user.auth_provider:
        header = _auth_provider(context)
        return lambda refused: replace(from_files(refused), authorization=header())
    return _PluginLogin(user.exec, context) if user.exec and from_files(False) == Proof() else from_files


def _read_named(kubeconfig: Path, field_name: str, path: str) -> bytes:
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
        token = _read_named(context.user_file, "tokenFile", user.token_file).decode(errors="replace")
        return _bearer(token, f"the tokenFile of the kubeconfig {context.user_file}")
    if user.token:
        return _bearer(user.token, f"the token in the kubeconfig {context.user_file}")
    pair = f"{user.username}:{user.password}"
    return f"Basic {base64.b64encode(pair.encode()).decode()}" if user.username else ""


def _bearer(token: str, origin: str) -> str:
    token = token.strip()
    if not (token and token.isascii() and token.isprintable()):
        raise ExporterError(f"{origin} is empty, or holds a line break or another stray character; set it to the token")
    return f"Bearer {token}"


def _auth_provider(context: KubeContext) -> Callable[[], str]:
    from kubernetes.client import Configuration  # noqa: PLC0415
    from kubernetes.config import load_kube_config_from_dict  # noqa: PLC0415

    provider = context.user.auth_provider or {}
    where = f"the kubeconfig {context.user_file}: its auth-provider {str(provider.get('name'))!r}"
    if isinstance(config := provider.get("config"), dict) and provider.get("name") == "oidc":
        # Given no authority, the client would trust anyone who answers for the issuer with the refresh token.
        config = {name: value for name, value in config.items() if value or name == "client-secret"}
        trusted = ssl.get_default_verify_paths().cafile or certifi.where()
        authority = str(context.user_file.parent / str(config.get("idp-certificate-authority", trusted)))
        provider = provider | {"config": config | {"idp-certificate-authority": authority}}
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
        if not (authorization := _authorization_in(configuration)):
            raise ExporterError(f"{where} gave no token; log in again with kubectl, or use an exec plugin")
        return authorization

    return header


def _authorization_in(configuration: Any) -> str:
    """Of the Kubernetes client's `Configuration`."""
    return next((str(setting["value"]).strip() for setting in configuration.auth_settings().values()), "")


class _PluginLogin:
    """Keeps the plugin's answer until it expires or is refused.

    The client goes on as nobody when a plugin fails, and lets it read our standard input, which may hold manifests.
    """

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
        variables = {variable.name: variable.value for variable in plugin.env} | {
            "KUBERNETES_EXEC_INFO": json.dumps(request)
        }
        command = self._context.user_file.parent / plugin.command if os.sep in plugin.command else plugin.command
        try:
            done = subprocess.run(
                [command, *plugin.args],
                env=os.environ | variables,
                stdin=None if interactive else subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=None if interactive else subprocess.PIPE,
                timeout=_PLUGIN_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise self._failure(f"no answer in {_PLUGIN_SECONDS} s") from None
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
        fields["certificate-authority-data"] = base64.b64encode(_authority_of(self._context)).decode()
        extensions = {extension.get("name"): extension.get("extension") for extension in cluster.extensions}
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


def _authority_of(context: KubeContext) -> bytes:
    cluster = context.cluster
    return cluster.certificate_authority_data or _read_named(
        context.cluster_file, "certificate-authority", cluster.certificate_authority
    )


class KubeConnection:
    """Gives each request its headers and a pool, which is made anew when the client certificate is renewed."""

    def __init__(self, access: ClusterAccess) -> None:
        self._access, self._lock, self._refused = access, threading.Lock(), False
        self._proof = access.login(False)
        self._pool = _pool(access, self._proof)

    def prepare(self) -> tuple[urllib3.PoolManager, urllib3.HTTPHeaderDict]:
        with self._lock:
            proof, self._refused = self._access.login(self._refused), False
            if proof.certificate != self._proof.certificate:
                self._pool = _pool(self._access, proof)
            self._proof = proof
            headers = urllib3.HTTPHeaderDict(self._access.impersonation)
            if proof.authorization:
                headers["Authorization"] = proof.authorization
            return self._pool, headers

    def note_refusal(self) -> None:
        """After a 401, an exec plugin is asked again."""
        self._refused = True


def _pool(access: ClusterAccess, proof: Proof) -> urllib3.PoolManager:
    if not access.host.startswith("https"):
        return connection_pool(access.proxy, maxsize=_CONNECTIONS)
    return connection_pool(
        access.proxy,
        maxsize=_CONNECTIONS,
        ssl_context=_tls_context(access, proof),
        cert_reqs="CERT_REQUIRED" if access.verify else "CERT_NONE",
        server_hostname=access.server_name or None,
    )


def _tls_context(access: ClusterAccess, proof: Proof) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cadata=access.authority.decode("ascii", "ignore") or None)
    except ssl.SSLError:
        raise ExporterError(f"{access.origin}: its certificate-authority holds no certificate in PEM form") from None
    # Go trusts any certificate that it is given, a root or not, and does not ask for Python 3.13's extensions.
    context.verify_flags = context.verify_flags & ~ssl.VERIFY_X509_STRICT | ssl.VERIFY_X509_PARTIAL_CHAIN
    context.check_hostname = access.verify
    if proof.certificate:
        try:
            with _memory_file(proof.certificate) as certificate, _memory_file(proof.key) as key:
                context.load_cert_chain(certificate, key, password="")
        except ssl.SSLError:
            raise ExporterError(
                f"{access.origin}: its client-certificate and client-key are not a matching pair in PEM form, "
                "or the key has a password"
            ) from None
    return context


@contextmanager
def _memory_file(content: bytes) -> Iterator[str]:
    """Python's TLS loads a key only from a path. The client's temporary file outlives a process that is killed."""
    in_memory = hasattr(os, "memfd_create") and os.path.isdir(_OPEN_FILES)
    with open(os.memfd_create("service-exporter"), "wb") if in_memory else tempfile.NamedTemporaryFile() as file:
        file.write(content)
        file.flush()
        yield f"{_OPEN_FILES}/{file.fileno()}" if in_memory else file.name
