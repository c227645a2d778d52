"""pulumi-resource-kubernetes: server-side apply against the real API server. It never waits for readiness."""

import functools
import json
import os
import secrets
from urllib.parse import urlencode

import urllib3
import yaml
from plugin import (
    UNKNOWN,
    Provider,
    Refusal,
    diff_response,
    differences,
    empty_pb2,
    method,
    pb,
    plain,
    serve,
    struct,
    type_token,
)

_IDENTITY = [("metadata", "name"), ("metadata", "namespace")]
_IMMUTABLE = {"DaemonSet": [("spec", "selector")], "Deployment": [("spec", "selector")]}
_CONFIG_MAP_DATA = [("data",), ("binaryData",)]


class Missing(Refusal):
    pass


class Kubernetes(Provider):
    sdk = "pulumi_kubernetes"

    def configure(self, config):
        self.config = config

    @method
    def Check(self, request):
        inputs, old = plain(request.news), plain(request.olds)
        metadata = inputs.setdefault("metadata", {})
        if metadata != UNKNOWN and "name" not in metadata:
            if _is_patch(request):
                raise Refusal("patch resources require the field `metadata.name`")
            fresh = f"{request.urn.split('::', 3)[3]}-{secrets.token_hex(4)}"
            metadata["name"] = old["metadata"]["name"] if _annotation(old, "autonamed") else fresh
            metadata.setdefault("annotations", {})["pulumi.com/autonamed"] = "true"
        return pb.CheckResponse(inputs=struct(inputs))

    @method
    def Diff(self, request):
        old, new = plain(request.old_inputs), plain(request.news)
        fixed = _IDENTITY + _IMMUTABLE.get(new["kind"], [])
        mutable = self._enabled("enableConfigMapMutable", "ENABLE_CONFIGMAP_MUTABLE") and not old.get("immutable")
        if new["kind"] == "ConfigMap" and not mutable:
            fixed += _CONFIG_MAP_DATA
        same_name = new["metadata"] != UNKNOWN and _id(old) == _id(new) and not _annotation(new, "autonamed")
        changes = list(differences(old, new))
        return diff_response(changes, lambda path: any(path[: len(start)] == start for start in fixed), same_name)

    @method
    def Create(self, request):
        inputs = plain(request.properties)
        adopts = _is_patch(request) or self._enabled("upsertExistingObjects", "UPSERT_EXISTING_OBJECTS")
        if not request.preview and not adopts and self._get(inputs):
            raise Refusal(f'{inputs["kind"]} "{_id(inputs)}" already exists')
        outputs = self._write(inputs, f"pulumi-kubernetes-{secrets.token_hex(4)}", request.preview)
        return pb.CreateResponse(id="" if request.preview else _id(outputs), properties=struct(outputs))

    @method
    def Update(self, request):
        outputs = self._write(plain(request.news), request.olds["__fieldManager"], request.preview)
        return pb.UpdateResponse(properties=struct(outputs))

    @method
    def Read(self, request):
        state = plain(request.properties)
        namespace, _, name = request.id.rpartition("/")
        _, api_version, kind = type_token(request.urn).split(":")
        identity = {"apiVersion": api_version.removeprefix("core/"), "kind": kind.removesuffix("Patch")}
        live = self._get(identity | {"metadata": {"namespace": namespace, "name": name}})
        if live is None:
            return pb.ReadResponse()
        outputs = live | {"__fieldManager": state.get("__fieldManager", "pulumi-kubernetes")}
        inputs = _pruned(live, plain(request.inputs))
        return pb.ReadResponse(id=request.id, properties=struct(outputs), inputs=struct(inputs))

    @method
    def Delete(self, request):
        state = plain(request.properties)
        if self._get(state) is None:
            return empty_pb2.Empty()
        if _is_patch(request):
            metadata = {key: value for key, value in state["metadata"].items() if key in ("name", "namespace")}
            empty = {"apiVersion": state["apiVersion"], "kind": state["kind"], "metadata": metadata}
            self._apply(empty, fieldManager=state["__fieldManager"])
        else:
            self._request("DELETE", self._path(state), {"propagationPolicy": "Background"})
        return empty_pb2.Empty()

    def _enabled(self, setting, variable):
        return str(self.config.get(setting, os.environ.get(f"PULUMI_K8S_{variable}"))).lower() == "true"

    def _write(self, inputs, manager, preview):
        if UNKNOWN in json.dumps([inputs, self.config]):
            return inputs
        manager = _annotation(inputs, "patchFieldManager") or manager
        force = _annotation(inputs, "patchForce") == "true" or self._enabled("enablePatchForce", "ENABLE_PATCH_FORCE")
        options = {"fieldManager": manager, "force": str(force).lower()} | ({"dryRun": "All"} if preview else {})
        try:
            return self._apply(inputs, **options) | {"__fieldManager": manager}
        except Refusal as error:
            # The same update may make the namespace, or first delete the object that this one replaces.
            replaces = "immutable" in str(error) or 'with "pulumi-kubernetes-' in str(error)
            if preview and (isinstance(error, Missing) or replaces):
                return inputs
            raise

    def _apply(self, body, **options):
        return self._request("PATCH", f"{self._path(body)}?{urlencode(options)}", body)

    def _get(self, body):
        try:
            return self._request("GET", self._path(body))
        except Missing:
            return None

    def _path(self, body):
        api_version, metadata = body["apiVersion"], body["metadata"]
        prefix = f"/apis/{api_version}" if "/" in api_version else f"/api/{api_version}"
        for resource in self._request("GET", prefix)["resources"]:
            if resource["kind"] == body["kind"] and "/" not in resource["name"]:
                namespace = metadata.get("namespace") or self.config.get("namespace", "default")
                scope = f"/namespaces/{namespace}" if resource["namespaced"] else ""
                return f"{prefix}{scope}/{resource['name']}/{metadata['name']}"
        raise Missing(f"the cluster has no {body['kind']} in {api_version}")

    @functools.cached_property
    def _client(self):
        from kubernetes import client, config  # Slow, and many runs never reach the cluster.

        settings, context = client.Configuration(), self.config.get("context")
        source = self.config.get("kubeconfig") or os.environ.get("KUBECONFIG")
        try:
            if not source:
                raise Refusal("set KUBECONFIG or kubernetes:kubeconfig; the sandbox never reads ~/.kube/config")
            if "\n" in source or source.startswith("{"):
                config.load_kube_config_from_dict(yaml.safe_load(source), context, settings)
            else:
                config.load_kube_config(source, context, settings, persist_config=False)
        except config.ConfigException as error:
            raise Refusal(f"configured Kubernetes cluster is unreachable: {error}") from None
        files = {"ca_certs": settings.ssl_ca_cert, "cert_file": settings.cert_file, "key_file": settings.key_file}
        return settings, urllib3.PoolManager(maxsize=8, **files)

    def _request(self, verb, path, body=None):
        settings, pool = self._client
        headers = {auth["key"]: auth["value"] for auth in settings.auth_settings().values()}
        headers["Content-Type"] = "application/apply-patch+yaml" if verb == "PATCH" else "application/json"
        encoded = body and json.dumps(body, ensure_ascii=False).encode()
        try:
            response = pool.request(
                verb, settings.host + path, body=encoded, headers=headers, retries=False, timeout=60
            )
        except urllib3.exceptions.HTTPError as error:
            raise Refusal(f"configured Kubernetes cluster is unreachable: {error}") from None
        if response.status >= 300:
            is_status = response.data.startswith(b"{")
            message = response.json().get("message") if is_status else response.data.decode(errors="replace")
            raise (Missing if response.status == 404 else Refusal)(f"{verb} {path}: {message}")
        return response.json()


def _is_patch(request):
    return type_token(request.urn).endswith("Patch")


def _annotation(body, name):
    return body.get("metadata", {}).get("annotations", {}).get(f"pulumi.com/{name}")


def _id(body):
    return "/".join(filter(None, (body["metadata"].get("namespace"), body["metadata"]["name"])))


def _pruned(live, given):
    """The live object, cut down to the fields that were given. The server omits empty ones."""
    if isinstance(live, dict) and isinstance(given, dict):
        kept = {key: item for key, item in given.items() if key in live or not item}
        return {key: _pruned(live[key], item) if key in live else item for key, item in kept.items()}
    if isinstance(live, list) and isinstance(given, list):
        return [_pruned(*pair) for pair in zip(live, given, strict=False)]
    return live


if __name__ == "__main__":
    serve(Kubernetes())
