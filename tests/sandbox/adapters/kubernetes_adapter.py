"""pulumi-resource-kubernetes: makes the requests of the official plugin (4.32), in its server-side apply mode."""

import os
import secrets
import time
from urllib.parse import urlencode

from kube_client import ApiError, Cluster, active_cluster
from kube_inputs import WORKLOADS, annotation, has_unknowns, normalised, pruned
from plugin import (
    UNKNOWN,
    PartialFailure,
    Provider,
    Refusal,
    differences,
    empty_pb2,
    method,
    pb,
    plain,
    property_path,
    serve,
    struct,
    type_token,
)

_IDENTITY = [("metadata", "name"), ("metadata", "namespace")]
_CONNECTION = ("kubeconfig", "context", "cluster")
_CREATOR = "pulumi-kubernetes"
_SUPERSEDED_MANAGERS = (_CREATOR, "kubectl", "before-first-apply")


class Kubernetes(Provider):
    sdk = "pulumi_kubernetes"

    def configure(self, config):
        self.config = config
        if str(config.get("enableServerSideApply", "true")).lower() != "true" or config.get("renderYamlToDirectory"):
            raise Refusal("the sandbox's adapter has neither client-side apply nor rendering")
        self.cluster = Cluster(config)

    @method
    def DiffConfig(self, request):
        """A provider is replaced, with all its resources, when its own `kubeconfig` selects another cluster."""
        old, new = plain(request.olds), plain(request.news)
        changed = sorted({path[0] for path, _ in differences(old, new)})
        if not changed:
            return pb.DiffResponse(changes=pb.DiffResponse.DIFF_NONE)
        before, after = active_cluster(old), active_cluster(new)
        replaces = [name for name in changed if name in _CONNECTION] if before and after and before != after else []
        if "clusterIdentifier" in old and "clusterIdentifier" in new:
            replaces = ["clusterIdentifier"] if "clusterIdentifier" in changed else []
        return pb.DiffResponse(changes=pb.DiffResponse.DIFF_SOME, diffs=changed, replaces=replaces)

    @method
    def Check(self, request):
        inputs, old = normalised(plain(request.news)), plain(request.olds)
        metadata = inputs.setdefault("metadata", {})
        if metadata == UNKNOWN:
            return pb.CheckResponse(inputs=struct(inputs))
        if "name" not in metadata:
            if _is_patch(request):
                raise Refusal("patch resources require the `.metadata.name` field to be set")
            fresh = f"{request.urn.split('::', 3)[3]}-{secrets.token_hex(4)}"
            metadata["name"] = old["metadata"]["name"] if annotation(old, "autonamed") else fresh
            metadata.setdefault("annotations", {})["pulumi.com/autonamed"] = "true"
        if self.cluster.is_namespaced(inputs):
            metadata.setdefault("namespace", self.cluster.namespace)
        return pb.CheckResponse(inputs=struct(inputs))

    @method
    def Diff(self, request):
        """Compares the new inputs with the object as it was last seen, not with the old inputs."""
        live, new = plain(request.olds), normalised(plain(request.news))
        old = pruned(live, normalised(live.get("__inputs") or plain(request.old_inputs)))
        fixed = _IDENTITY + ([] if _is_patch(request) else self._immutable(new))
        detailed, replaces = {}, []
        for path, kind in differences(old, new):
            name, replacing = property_path(path), any(path[: len(start)] == start for start in fixed)
            detailed[name] = pb.PropertyDiff(kind=f"{kind}_REPLACE" if replacing else kind, inputDiff=kind == "DELETE")
            replaces += [name] if replacing else []
        same_name = new["metadata"] != UNKNOWN and _id(live) == _id(new) and not annotation(new, "autonamed")
        return pb.DiffResponse(
            changes=pb.DiffResponse.DIFF_SOME if detailed else pb.DiffResponse.DIFF_NONE,
            replaces=replaces,
            deleteBeforeReplace=bool(replaces and same_name),
            hasDetailedDiff=True,
            detailedDiff=detailed,
        )

    @method
    def Create(self, request):
        inputs, unpreviewed = plain(request.properties), pb.CreateResponse(properties=request.properties)
        if request.preview and (self.cluster.unreachable or has_unknowns(inputs) or _is_patch(request)):
            return unpreviewed
        self.cluster.require()
        manager = annotation(inputs, "patchFieldManager") or f"{_CREATOR}-{secrets.token_hex(4)}"
        try:
            if _is_patch(request) or self._enabled("upsertExistingObjects", "UPSERT_EXISTING_OBJECTS"):
                live = self._apply(inputs, manager, request.preview, force=request.preview or self._forces(inputs))
            else:
                # RBAC sees no name in a POST, so a rule with resourceNames never allows it.
                query = _query(request.preview, fieldManager=_CREATOR, fieldValidation="Strict")
                live = self.cluster.request("POST", f"{self.cluster.collection(inputs)}?{query}", inputs)
        except ApiError as error:
            replaces = error.reason == "AlreadyExists" or "field is immutable" in str(error)
            if request.preview and (error.status in (403, 404) or replaces):
                return unpreviewed
            raise
        outputs = _outputs(inputs, live, manager)
        if not request.preview:
            _await_ready(inputs, outputs)
        return pb.CreateResponse(id="" if request.preview else _id(live), properties=struct(outputs))

    @method
    def Update(self, request):
        inputs, state = normalised(plain(request.news)), plain(request.olds)
        if request.preview and (self.cluster.unreachable or has_unknowns(inputs)):
            return pb.UpdateResponse(properties=request.news)
        self.cluster.require()
        manager = annotation(inputs, "patchFieldManager") or state["__fieldManager"]
        try:
            live = self.cluster.request("GET", self.cluster.path(state))
            created = any(each["manager"] == _CREATOR for each in live["metadata"].get("managedFields", []))
            if not (request.preview or _is_patch(request)):
                self._take_over_fields(live, manager)
            live = self._apply(inputs, manager, request.preview, self._forces(inputs) or (request.preview and created))
        except ApiError as error:
            if request.preview and error.status == 403:
                return pb.UpdateResponse(properties=request.news)
            if live := self.cluster.find(state):
                raise PartialFailure(str(error), _id(live), _outputs(inputs, live, manager)) from None
            raise
        outputs = _outputs(inputs, live, manager)
        if not request.preview:
            _await_ready(inputs, outputs)
            if manager != state["__fieldManager"]:
                self._relinquish(live, state["__fieldManager"])
        return pb.UpdateResponse(properties=struct(outputs))

    @method
    def Read(self, request):
        if self.cluster.unreachable and self._enabled("deleteUnreachable", "DELETE_UNREACHABLE"):
            return pb.ReadResponse()
        self.cluster.require()
        state = plain(request.properties)
        if (live := self.cluster.find(state)) is None:
            return pb.ReadResponse()
        inputs = pruned(live, normalised(plain(request.inputs)))
        outputs = _outputs(inputs, live, state["__fieldManager"])
        return pb.ReadResponse(id=request.id, properties=struct(outputs), inputs=struct(inputs))

    @method
    def Delete(self, request):
        if self.cluster.unreachable and self._enabled("deleteUnreachable", "DELETE_UNREACHABLE"):
            return empty_pb2.Empty()
        self.cluster.require()
        state = plain(request.properties)
        if _is_patch(request):
            self._relinquish(state, state["__fieldManager"])
        else:
            self._delete(state.get("__inputs", state))
        return empty_pb2.Empty()

    def _enabled(self, setting, variable):
        return str(self.config.get(setting, os.environ.get(f"PULUMI_K8S_{variable}"))).lower() == "true"

    def _forces(self, inputs):
        return annotation(inputs, "patchForce") == "true" or self._enabled("enablePatchForce", "ENABLE_PATCH_FORCE")

    def _immutable(self, inputs):
        mutable = self._enabled("enableConfigMapMutable", "ENABLE_CONFIGMAP_MUTABLE") and not inputs.get("immutable")
        if inputs["kind"] == "ConfigMap" and not mutable:
            return [("data",), ("binaryData",)]
        return [("spec", "selector")] if inputs["kind"] in WORKLOADS else []

    def _apply(self, body, manager, preview=False, force=False):
        query = _query(preview, fieldManager=manager, force=str(force).lower())
        return self.cluster.request("PATCH", f"{self.cluster.path(body)}?{query}", body, "application/apply-patch+yaml")

    def _relinquish(self, state, manager):
        """Applies an empty object. If the object is gone, that creates it, as it does in the plugin."""
        metadata = {key: value for key, value in state["metadata"].items() if key in ("name", "namespace")}
        self._apply({"apiVersion": state["apiVersion"], "kind": state["kind"], "metadata": metadata}, manager)

    def _take_over_fields(self, live, manager):
        """Makes `manager` the owner of what the POST or kubectl wrote, so that an apply can change or remove it."""
        ours, others = {}, []
        for entry in live["metadata"].get("managedFields", []):
            if entry["manager"].startswith((manager, *_SUPERSEDED_MANAGERS)) and not entry.get("subresource"):
                ours = _union(ours, entry["fieldsV1"])
            else:
                others.append(entry)
        merged = {"manager": manager, "operation": "Apply", "apiVersion": live["apiVersion"], "fieldsType": "FieldsV1"}
        patch = [{"op": "add", "path": "/metadata/managedFields", "value": [merged | {"fieldsV1": ours}, *others]}]
        self.cluster.request("PATCH", self.cluster.path(live), patch, "application/json-patch+json")

    def _delete(self, inputs):
        policy = (annotation(inputs, "deletionPropagationPolicy") or "").title()
        options = {"propagationPolicy": policy if policy in ("Orphan", "Background") else "Foreground"}
        try:
            self.cluster.request("DELETE", self.cluster.path(inputs), options)
        except ApiError as error:
            if error.status != 404:
                raise
        if annotation(inputs, "skipAwait") == "true" and inputs["kind"] in WORKLOADS:
            return
        deadline = time.monotonic() + int(annotation(inputs, "timeoutSeconds") or 120)
        while live := self.cluster.find(inputs):
            if time.monotonic() > deadline:
                raise Refusal(f"finalizers might be preventing deletion ({live['metadata'].get('finalizers')})")
            time.sleep(0.1)


def _await_ready(inputs, outputs):
    """No kubelet runs here, so a wait for a rollout fails at once where the plugin would take ten minutes."""
    if inputs["kind"] in WORKLOADS and annotation(inputs, "skipAwait") != "true":
        raise PartialFailure(f"{_id(outputs)} failed to fully initialize or become live", _id(outputs), outputs)


def _outputs(inputs, live, manager):
    return live | {"__inputs": inputs, "__initialApiVersion": inputs["apiVersion"], "__fieldManager": manager}


def _query(preview, **options):
    return urlencode(options | ({"dryRun": "All"} if preview else {}))


def _union(first, second):
    return {key: _union(first.get(key, {}), second.get(key, {})) for key in first.keys() | second.keys()}


def _is_patch(request):
    return type_token(request.urn).endswith("Patch")


def _id(body):
    return "/".join(filter(None, (body["metadata"].get("namespace"), body["metadata"]["name"])))


if __name__ == "__main__":
    serve(Kubernetes())
