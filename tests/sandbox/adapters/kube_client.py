"""How the Kubernetes adapter reaches a cluster: through kubectl, which is built on client-go as the plugin is."""

import functools
import json
import os
import subprocess
import tempfile
from pathlib import Path

import urllib3
import yaml
from plugin import Refusal, program, spawn

_FILE_FIELDS = {"cluster": ("certificate-authority",), "user": ("client-certificate", "client-key", "tokenFile")}


class ApiError(Refusal):
    def __init__(self, status, reason, message):
        super().__init__(message)
        self.status, self.reason = status, reason


def kubectl(*args, input=None):
    done = subprocess.run([program("kubectl"), *args], input=input, capture_output=True, text=True, timeout=60)
    if done.returncode:
        raise Refusal(done.stderr.strip())
    return json.loads(done.stdout)


def parse_kubeconfig(path_or_text):
    """The `kubeconfig` setting is one file's path, or else a file's text."""
    path = os.path.expanduser(path_or_text)
    try:
        document = yaml.safe_load(Path(path).read_bytes() if os.path.exists(path) else path_or_text)
    except (OSError, yaml.YAMLError) as error:
        raise Refusal(f"failed to parse kubeconfig: {error}") from None
    if not isinstance(document, dict | None):
        raise Refusal("failed to parse kubeconfig: couldn't get version/kind")
    return document or {}


def active_cluster(settings):
    """The cluster that a provider's own `kubeconfig` selects, or None."""
    document = parse_kubeconfig(settings.get("kubeconfig", ""))

    def named(part, name):
        return next((each[part] for each in document.get(f"{part}s") or [] if each["name"] == name), None)

    context = named("context", settings.get("context", document.get("current-context")))
    return context and named("cluster", settings.get("cluster", context["cluster"]))


def _leave_copy(document):
    """The plugin leaves a copy in the temporary folder, and takes relative paths from its working folder."""
    for part, names in _FILE_FIELDS.items():
        for fields in (each[part] for each in document.get(f"{part}s") or []):
            fields.update({name: os.path.abspath(fields[name]) for name in names if fields.get(name)})
            if os.sep in (fields.get("exec") or {}).get("command", ""):
                fields["exec"]["command"] = os.path.abspath(fields["exec"]["command"])
    with tempfile.NamedTemporaryFile("w", prefix="kubeconfig", delete=False) as copy:
        yaml.safe_dump(document, copy)
    return copy.name


class Cluster:
    """Like the plugin, it connects once. `unreachable` says why that failed, and is None if it did not."""

    def __init__(self, settings):
        self.namespace, self.unreachable = settings.get("namespace", "default"), None
        try:
            self._connect(settings)
        except Refusal as error:
            self.unreachable = f"configured Kubernetes cluster is unreachable: {error}"

    def _connect(self, settings):
        flags = [f"--{name}={settings[name]}" for name in ("context", "cluster", "namespace") if settings.get(name)]
        if settings.get("kubeconfig"):
            flags.append(f"--kubeconfig={_leave_copy(parse_kubeconfig(settings['kubeconfig']))}")
        elif not os.environ.get("KUBECONFIG"):
            raise Refusal("set KUBECONFIG or kubernetes:kubeconfig; the sandbox never reads ~/.kube/config")
        # This fails without a context, where the proxy would fall back on localhost:8080.
        context = kubectl("config", "view", "--minify", "--output=json", *flags)["contexts"][0]["context"]
        self.namespace = settings.get("namespace") or context.get("namespace", "default")
        command = [program("kubectl"), "proxy", "--address=127.0.0.1", "--port=0", "--append-server-path", *flags]
        with tempfile.TemporaryFile("w+") as log:
            banner = spawn(command, stderr=log).stdout.readline()
            try:
                if not banner:
                    raise Refusal("unable to load Kubernetes client configuration")
                self._pool = urllib3.HTTPConnectionPool("127.0.0.1", int(banner.rpartition(":")[2]), maxsize=8)
                self.request("GET", "/api")
            except Refusal as error:
                log.seek(0)
                raise Refusal(f"{error} {log.read()}") from None

    def require(self):
        if self.unreachable:
            raise Refusal(self.unreachable)

    def request(self, verb, path, body=None, content_type="application/json"):
        encoded = None if body is None else json.dumps(body, ensure_ascii=False).encode()
        try:
            response = self._pool.request(
                verb, path, body=encoded, headers={"Content-Type": content_type}, retries=False, timeout=60
            )
        except urllib3.exceptions.HTTPError as error:
            raise Refusal(f"{verb} {path}: {error}") from None
        if response.status < 300:
            return response.json()
        status = response.json() if response.data.startswith(b"{") else {}
        message = status.get("message") or response.data.decode(errors="replace")
        raise ApiError(response.status, status.get("reason"), f"{verb} {path}: {message}")

    def is_namespaced(self, body):
        return bool(self.unreachable) or self._resource(body)["namespaced"]

    def collection(self, body):
        resource = self._resource(body)
        scope = f"/namespaces/{body['metadata'].get('namespace') or 'default'}" if resource["namespaced"] else ""
        return f"{_prefix(body)}{scope}/{resource['name']}"

    def path(self, body):
        return f"{self.collection(body)}/{body['metadata']['name']}"

    def find(self, body):
        try:
            return self.request("GET", self.path(body))
        except ApiError as error:
            if error.status != 404:
                raise
            return None

    def _resource(self, body):
        for resource in _discover(self, _prefix(body)):
            if resource["kind"] == body["kind"] and "/" not in resource["name"]:
                return resource
        raise Refusal(f"the cluster has no {body['kind']} in {body['apiVersion']}")


@functools.cache
def _discover(cluster, prefix):
    return cluster.request("GET", prefix)["resources"]


def _prefix(body):
    return f"/{'apis' if '/' in body['apiVersion'] else 'api'}/{body['apiVersion']}"
