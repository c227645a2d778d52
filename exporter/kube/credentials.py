"""Finds the API server, and connects to it with the credentials that kubectl would use."""

import os
import ssl
import threading
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

import urllib3

from exporter.config.load import KubeTarget
from exporter.errors import ExporterError
from exporter.kube.kubeconfig import KubeContext, UserEntry, kubeconfig_paths, read_context
from exporter.kube.logins import Login, Proof, authority_of, authorization_in, login_of
from exporter.kube.memory_files import MemoryFiles
from exporter.proxies import connection_pool, proxy_for

CONNECTIONS = 16


@dataclass(frozen=True)
class ClusterAccess:
    host: str
    login: Login
    source: str  # where it was found, for messages
    authority: bytes = b""  # empty: the system's
    verify: bool = True
    server_name: str = ""
    proxy: str = field(default="", repr=False)
    impersonation: tuple[tuple[str, str], ...] = ()  # headers


def find_access(target: KubeTarget, base: Path) -> ClusterAccess:
    paths = kubeconfig_paths(target, base)
    if context := read_context(paths, target.context):
        return _from_kubeconfig(context)
    is_chosen = target.kubeconfig or target.context or os.environ.get("KUBECONFIG")
    if not is_chosen and "KUBERNETES_SERVICE_HOST" in os.environ:
        return _from_service_account()
    raise ExporterError(
        f"there is no kubeconfig at {os.pathsep.join(map(str, paths))}; set KUBECONFIG, or read files with --manifests"
    )


def _from_kubeconfig(context: KubeContext) -> ClusterAccess:
    cluster, user, source = context.cluster, context.user, f"the kubeconfig {context.cluster_file}"
    authority, host = authority_of(context), cluster.server.strip().rstrip("/")
    if not host:
        raise ExporterError(f"{source}: the cluster of the context {context.name!r} has no server; add its URL")
    if "://" not in host:
        uses_tls = (
            authority or cluster.insecure_skip_tls_verify or user.client_certificate or user.client_certificate_data
        )
        host = f"{'https' if uses_tls else 'http'}://{host}"
    return ClusterAccess(
        host=host,
        login=login_of(context),
        source=source,
        authority=authority,
        verify=not cluster.insecure_skip_tls_verify,
        server_name=cluster.tls_server_name,
        proxy=cluster.proxy_url or proxy_for(host, os.environ),
        impersonation=_impersonation(user),
    )


def _impersonation(user: UserEntry) -> tuple[tuple[str, str], ...]:
    headers = [("Impersonate-User", user.as_user), ("Impersonate-Uid", user.as_uid)]
    headers += [("Impersonate-Group", group) for group in user.as_groups]
    for name, values in user.as_user_extra.items():
        headers += [(f"Impersonate-Extra-{quote(name, safe='')}", value) for value in values]
    # Python sends a header as Latin-1, and the API server reads it as UTF-8.
    return tuple((name, value.encode().decode("latin-1")) for name, value in headers if value)


def _from_service_account() -> ClusterAccess:
    from kubernetes.client import Configuration
    from kubernetes.config import ConfigException, load_incluster_config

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
        login=lambda _refused: Proof(authorization_in(configuration)),
        source="the pod's ServiceAccount",
        authority=authority,
        proxy=proxy_for(configuration.host, os.environ),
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
        return connection_pool(access.proxy, maxsize=CONNECTIONS)
    return connection_pool(
        access.proxy,
        maxsize=CONNECTIONS,
        ssl_context=_tls_context(access, proof),
        cert_reqs="CERT_REQUIRED" if access.verify else "CERT_NONE",
        server_hostname=access.server_name or None,
    )


def _tls_context(access: ClusterAccess, proof: Proof) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cadata=access.authority.decode("ascii", "ignore") or None)
    except ssl.SSLError:
        raise ExporterError(f"{access.source}: its certificate-authority holds no certificate in PEM form") from None
    # Go trusts any certificate that it is given, a root or not, and does not ask for Python 3.13's extensions.
    context.verify_flags = context.verify_flags & ~ssl.VERIFY_X509_STRICT | ssl.VERIFY_X509_PARTIAL_CHAIN
    context.check_hostname = access.verify
    if proof.certificate:
        files = MemoryFiles(owner=context)
        try:
            context.load_cert_chain(files.add(proof.certificate), files.add(proof.key), password="")
        except ssl.SSLError:
            raise ExporterError(
                f"{access.source}: its client-certificate and client-key are not a matching pair in PEM form, "
                "or the key has a password"
            ) from None
        finally:
            files.close()
    return context
