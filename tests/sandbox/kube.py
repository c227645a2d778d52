"""A real Kubernetes API server, with its garbage collector and any other controllers that are named, but no kubelet."""

import base64
import copy
import secrets
import subprocess
from pathlib import Path

import urllib3
import yaml

from tests.sandbox.certificates import write_certificates, write_key
from tests.sandbox.environment import BIN, sandbox_env
from tests.sandbox.network import HttpError, free_port, send
from tests.sandbox.processes import Server

_API_VERSIONS = (
    "v1",
    "apps/v1",
    "discovery.k8s.io/v1",
    "networking.k8s.io/v1",
    "rbac.authorization.k8s.io/v1",
    "coordination.k8s.io/v1",
    "batch/v1",
    "policy/v1",
    "apiextensions.k8s.io/v1",
)
_NOT_THE_SERVERS_OWN = {
    "Service": ["metadata.namespace!=default", "metadata.namespace=default,metadata.name!=kubernetes"],
    "ConfigMap": [
        "metadata.name!=extension-apiserver-authentication,"
        "metadata.name!=kube-apiserver-legacy-service-account-token-tracking"
    ],
}
_RESET_KINDS = ("Service", "Node", "Ingress", "EndpointSlice", "Pod", "DaemonSet", "Event", "ConfigMap")
# No kubelet would ever finish a graceful deletion.
_AT_ONCE = {"gracePeriodSeconds": 0, "propagationPolicy": "Background"}


class KubeServer(Server):
    def __init__(self, dir, detached=False, controllers=(), node_ports="20000-32767"):
        super().__init__(dir, detached)
        self._controllers = ("garbage-collector", *controllers)
        self._node_ports = node_ports
        self.port, etcd_port, self._peer_port = free_port(), free_port(), free_port()
        self.url, self.etcd_url = f"https://127.0.0.1:{self.port}", f"http://127.0.0.1:{etcd_port}"
        self.token = secrets.token_hex(16)
        self.ca_file = self.dir / "ca.crt"
        write_certificates(self.dir)
        write_key(self.dir / "service-account.key")
        (self.dir / "tokens.csv").write_text(f"{self.token},admin,admin,system:masters\n")
        self.kubeconfig = self.write_kubeconfig(self.dir / "kubeconfig")
        self._pool = urllib3.PoolManager(ca_certs=str(self.ca_file), maxsize=8)
        self._resources = {}
        self._namespaces = set()

    def _start(self):
        self._pool.clear()
        etcd, peer = self.etcd_url, f"http://127.0.0.1:{self._peer_port}"
        self._launch(
            BIN / "etcd",
            "--data-dir=etcd",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
            "--heartbeat-interval=20",
            "--election-timeout=100",
            "--unsafe-no-fsync",
        )
        self._wait_until(lambda: send(self._pool, "GET", f"{etcd}/health", None, {}))
        self._launch(
            BIN / "kube-apiserver",
            f"--etcd-servers={etcd}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={self.port}",
            "--permit-address-sharing",
            "--endpoint-reconciler-type=none",
            "--tls-cert-file=server.crt",
            "--tls-private-key-file=server.key",
            "--client-ca-file=ca.crt",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--service-account-issuer=https://kubernetes.default.svc",
            "--service-account-key-file=service-account.key",
            "--service-account-signing-key-file=service-account.key",
            "--service-cluster-ip-range=10.96.0.0/16,fd00:10:96::/112",
            f"--service-node-port-range={self._node_ports}",
            "--allow-privileged",
            # Both wait for a controller: one to make each default account, the other to lift its not-ready taint.
            "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
            "--enable-priority-and-fairness=false",
            "--profiling=false",
        )
        self._wait_until(lambda: self.request("GET", "/readyz") and self.get("Service", "kubernetes"))
        # Pulumi's plugin deletes in the foreground, which only the garbage collector finishes.
        self._launch(
            BIN / "kube-controller-manager",
            f"--kubeconfig={self.kubeconfig}",
            "--controllers=" + ",".join(f"{name}-controller" for name in self._controllers),
            "--concurrent-gc-syncs=2",
            "--kube-api-qps=200",
            "--leader-elect=false",
            "--secure-port=0",
        )

    def write_kubeconfig(self, path, token=None, server=None):
        path = Path(path)
        path.touch(mode=0o600)
        path.write_text(yaml.safe_dump(self.kubeconfig_document("sandbox", token, server)))
        return path

    def kubeconfig_document(self, name, token=None, server=None):
        authority = base64.b64encode(self.ca_file.read_bytes()).decode()
        cluster = {"server": server or self.url, "certificate-authority-data": authority}
        return {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": name,
            "clusters": [{"name": name, "cluster": cluster}],
            "users": [{"name": name, "user": {"token": token or self.token}}],
            "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
        }

    def request(self, method, path, body=None):
        """As the administrator. PATCH is a merge patch. Raises HttpError for a refusal."""
        content_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": content_type}
        return send(self._pool, method, self.url + path, body, headers)

    def apply(self, *objects):
        """Creates or replaces each object, and writes its `status` too if it has one."""
        for given in objects:
            body = copy.deepcopy(given)
            metadata = body["metadata"]
            api_version, resource = self._resource(body["kind"], body.get("apiVersion"))
            body["apiVersion"] = api_version
            if resource["namespaced"]:
                self._make_namespace(metadata.setdefault("namespace", "default"))
            collection = self._path(body["kind"], metadata.get("namespace"))
            stored = self._create_or_replace(collection, body)
            if body.get("status") and stored.get("status") != body["status"]:
                stored["metadata"].pop("resourceVersion")
                self.request("PUT", f"{collection}/{metadata['name']}/status", stored | {"status": body["status"]})

    def create(self, body):
        """With one request, in a namespace that exists."""
        return self.request("POST", self._path(body["kind"], body["metadata"].get("namespace")), body)

    def patch(self, kind, name, namespace, changes):
        return self.request("PATCH", f"{self._path(kind, namespace)}/{name}", changes)

    def get(self, kind, name, namespace=None):
        return self._unless_missing("GET", f"{self._path(kind, namespace or 'default')}/{name}")

    def delete(self, kind, name, namespace=None):
        self._unless_missing("DELETE", f"{self._path(kind, namespace or 'default')}/{name}", _AT_ONCE)

    def kubectl(self, *args, input=None, check=True):
        command = [BIN / "kubectl", *map(str, args)]
        env = sandbox_env(self.dir, self)
        done = subprocess.run(command, input=input or "", env=env, capture_output=True, text=True, timeout=120)
        if check and done.returncode:
            raise AssertionError(f"kubectl {' '.join(command[1:])} exited {done.returncode}:\n{done.stderr}")
        return done

    def service_account_token(self, namespace, name):
        """A real token for the account, which is made if it is missing."""
        if not self.get("ServiceAccount", name, namespace):
            self.apply({"kind": "ServiceAccount", "metadata": {"namespace": namespace, "name": name}})
        path = f"{self._path('ServiceAccount', namespace)}/{name}/token"
        return self.request("POST", path, {"spec": {"expirationSeconds": 86400}})["status"]["token"]

    def reset(self):
        """Deletes what tests make, except Namespaces, roles and the accounts that Pulumi did not make."""
        for kind in ("ClusterRoleBinding", "RoleBinding"):
            made_by_tests = f"{self._path(kind)}?labelSelector=!kubernetes.io/bootstrapping"
            for metadata in (item["metadata"] for item in self.request("GET", made_by_tests)["items"]):
                self.delete(kind, metadata["name"], metadata.get("namespace"))
        # Pulumi refuses to create what exists, so an account left by one test's stack would fail the next.
        for account in self.request("GET", self._path("ServiceAccount"))["items"]:
            metadata = account["metadata"]
            if any(entry["manager"].startswith("pulumi") for entry in metadata.get("managedFields", [])):
                self.delete("ServiceAccount", metadata["name"], metadata["namespace"])
        for kind in _RESET_KINDS:
            for selector in _NOT_THE_SERVERS_OWN.get(kind, [""]):
                items = self.request("GET", f"{self._path(kind)}?fieldSelector={selector}")["items"]
                for metadata in (item["metadata"] for item in items):
                    path = f"{self._path(kind, metadata.get('namespace'))}/{metadata['name']}"
                    if metadata.get("finalizers"):
                        self._unless_missing("PATCH", path, {"metadata": {"finalizers": None}})
                    self._unless_missing("DELETE", path, _AT_ONCE)

    def _create_or_replace(self, collection, body):
        path = f"{collection}/{body['metadata']['name']}"
        # Ask first: creating a Service that exists fails on its own node port, not with a conflict.
        if current := self._unless_missing("GET", path):
            body["metadata"]["resourceVersion"] = current["metadata"]["resourceVersion"]
            return self.request("PUT", path, body)
        body["metadata"].pop("resourceVersion", None)
        return self.request("POST", collection, body)

    def _make_namespace(self, name):
        if name not in self._namespaces and not self.get("Namespace", name):
            self.request("POST", "/api/v1/namespaces", {"metadata": {"name": name}})
        self._namespaces.add(name)

    def _unless_missing(self, method, path, body=None):
        try:
            return self.request(method, path, body)
        except HttpError as error:
            if error.status != 404:
                raise
            return None

    def _resource(self, kind, api_version=None):
        for candidate in [api_version] if api_version else _API_VERSIONS:
            if kind in self._resources:
                break
            for resource in self.request("GET", _prefix(candidate))["resources"]:
                if "/" not in resource["name"]:
                    self._resources.setdefault(resource["kind"], (candidate, resource))
        return self._resources[kind]

    def _path(self, kind, namespace=None):
        api_version, resource = self._resource(kind)
        scope = f"/namespaces/{namespace}" if namespace and resource["namespaced"] else ""
        return f"{_prefix(api_version)}{scope}/{resource['name']}"


def _prefix(api_version):
    return f"/apis/{api_version}" if "/" in api_version else f"/api/{api_version}"
