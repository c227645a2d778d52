"""Finds the objects in manifests, and tells other people's kinds from mistakes in ours.

A mistake is an error and never an empty list, since an empty list deletes routes.
"""

import difflib
import json
import re
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import pydantic

from exporter.errors import ExporterError
from exporter.frozen import frozen
from exporter.manifests.documents import (
    MAX_VALUES,
    RENDER_FIRST,
    TOO_MUCH,
    Document,
    count_values,
    load_documents,
)
from exporter.manifests.fields import Problem, nearest, problems_in, show
from exporter.manifests.files import File, find_files, read_stream, read_text
from exporter.manifests.manifest import DEFAULT_KINDS, Body, Manifest, api_version_of, object_id
from exporter.manifests.schema import DEFAULT_LABELS, check_namespace, check_object, is_unrelated_config_map, refuse
from exporter.model.gateway_specs import GATEWAY_KINDS, GROUP
from exporter.model.kinds import CLUSTER_SCOPED, KINDS
from exporter.model.objects import ClusterObject, Secret

_STANDARD_INPUT = "<stdin>"
_ENOUGH_PROBLEMS = 1000  # only the first screenful is shown
_STACK_CONFIG_KEYS = {"config", "encryptionsalt", "encryptedkey", "secretsprovider", "environment"}
_KUSTOMIZATIONS = ("kustomization.yaml", "kustomization.yml", "kustomization")
# Planning an object, or a port (which each path of an Ingress has too), takes more memory than reading it.
_VALUES_FOR_PLANNING = {'"metadata":': 10, '"port":': 25}
_KIND = re.compile(r"""kind["']?:\s*["']?(\w+)""")
# What Helm prints among the manifests as it fetches a chart or its dependencies. Its errors are not among them.
_HELM_PROGRESS = re.compile(
    r"""^(?:
        Pulled:\ \S+ | Digest:\ sha\d+:\w+
      | \S+\ contains\ an\ underscore\.\n+OCI\ artifact\ references\ (?:.+\n){3}.+\ a\ registry\.
      | Getting\ updates\ for\ unmanaged\ Helm\ .+ | Hang\ tight\ while\ we\ .+ | Update\ Complete\.\ .+
      | \.\.\.Successfully\ got\ an\ update\ .+ | Saving\ \d+\ charts | Deleting\ outdated\ charts
      | (?:Downloading|Already\ downloaded)\ \S+\ from\ repo\ \S+
      | Dependency\ \S+\ did\ not\ declare\ a\ repository\..+
    )\ *$""",
    re.MULTILINE | re.VERBOSE,
)

# Real kinds that are spelt much like ours.
_LOOKALIKES = frozenset({"ServiceAccount", "ServiceCIDR", "IngressClass", "Endpoints", "ReplicaSet", "CSINode"})
_RETIRED_VERSION = re.compile(r"(extensions|apps|networking\.k8s\.io|discovery\.k8s\.io)/v1(alpha|beta)\d")
# A custom resource's group has a dot in it, and k8s.io is reserved.
_CUSTOM_VERSION = re.compile(r"[-a-z0-9]+(\.[-a-z0-9]+)+(?<!\.k8s\.io)/[-a-z0-9]+")


@frozen
class _RawObject:
    """An object of any kind. Its `value` is the document's own map, which in a typed list may have no kind."""

    value: Body
    line: int
    api_version: str
    kind: str


@frozen
class _EmptyList:
    """A list that says, on purpose, that there is nothing."""


@frozen
class _Mistake:
    line: int
    message: str


_Entry = _RawObject | _EmptyList | _Mistake


def read_manifests(
    paths: Sequence[str],
    *,
    namespace: str = "default",
    kinds: Collection[str] = DEFAULT_KINDS,
    base: Path | None = None,
    allow_empty: bool = False,
    labels: Collection[str] = DEFAULT_LABELS,
    beside: Sequence[Manifest] = (),
) -> list[Manifest]:
    """The objects of `kinds` in files, folders and `-` (standard input), in the order met.

    Relative paths start at `base`. `labels` are the selectors of the ConfigMaps that matter.
    `beside` holds what the run has read already, which counts towards its limit.
    Raises ExporterError with every problem found.
    """
    check_namespace(namespace)
    reader = _Reader(namespace, kinds, allow_empty, labels)
    reader.kept_values = sum(manifest.values for manifest in beside)
    for path in dict.fromkeys(paths):
        try:
            if path == "-":
                reader.read_standard_input()
            else:
                reader.read_path(path, base)
        except ExporterError as error:
            reader.problems += error.problems
        if reader.is_full:
            break
    refuse(reader.problems)
    if not paths and not allow_empty:
        refuse(["manifests: no path is given; name a file or a folder"])
    return list(reader.manifests.values())


class _Reader:
    def __init__(self, namespace: str, kinds: Collection[str], allow_empty: bool, labels: Collection[str]) -> None:
        self.labels = labels
        self.namespace = namespace
        self.kinds = kinds
        self.allow_empty = allow_empty
        self.manifests: dict[str, Manifest] = {}
        self.problems: list[str] = []
        self.has_content: dict[tuple[int, int], bool] = {}
        self.kept_values = 0
        self.is_full = False

    def read_standard_input(self) -> None:
        if sys.stdin is None or sys.stdin.isatty():
            raise ExporterError(
                f"{_STANDARD_INPUT}: nothing is piped in; pipe manifests to this command or name a path"
            )
        text = read_stream(sys.stdin.buffer, _STANDARD_INPUT)
        if not self.read_documents(text, _STANDARD_INPUT) and not self.allow_empty:
            raise ExporterError(f"{_STANDARD_INPUT}: holds no Kubernetes objects; check the command that feeds it")

    def read_path(self, path: str, base: Path | None) -> None:
        files = find_files(path, base)
        if len(files) > 1:
            self.require_room(self.foreseen_values(files), path)
        for file in files:
            if file.identity not in self.has_content:
                self.has_content[file.identity] = self.read_file(file)
            if self.is_full:
                return
        if not self.allow_empty and not any(self.has_content[file.identity] for file in files):
            raise ExporterError(f"{path}: {_why_empty(files, path)}")

    def foreseen_values(self, files: Sequence[File]) -> int:
        """Of the files that name no kind but those we keep, so that a folder too is refused before it is parsed."""
        values, kept = 0, {*self.kinds, "List"}
        for file in {file.identity: file for file in files if file.identity not in self.has_content}.values():
            with suppress(ExporterError):  # `read_file` reports it
                text = read_text(file.path)
                if (named := set(_KIND.findall(text))) and named <= kept:
                    values += count_values(text)
        return values

    def read_file(self, file: File) -> bool:
        try:
            text = read_text(file.path, file.name)
            return self.read_documents(text, file.name, file.path.name.lower() in _KUSTOMIZATIONS)
        except ExporterError as error:
            self.problems += error.problems
            return True

    def read_documents(self, text: str, file: str, is_kustomization: bool = False) -> bool:
        """Returns whether the text held anything: an object, an empty list or a mistake."""
        has_content = False
        text = _without_helm_progress(text)
        self.require_room(count_values(text), file)
        for document in load_documents(text, file):
            if document.value == {} or _is_stack_config(document) or (is_kustomization and _has_no_type(document)):
                continue
            for entry in _find_objects(document, self.kinds):
                has_content = True
                if len(self.problems) > _ENOUGH_PROBLEMS:
                    return True
                if isinstance(entry, _Mistake):
                    self.problems.append(f"{file}:{entry.line}: {entry.message}")
                elif isinstance(entry, _RawObject) and self.wants(entry):
                    self.read_object(entry, document, file)
        return has_content

    def require_room(self, values: int, place: str) -> None:
        self.is_full = self.kept_values + values > MAX_VALUES
        if self.is_full:
            raise ExporterError(f"{place}: {TOO_MUCH}")

    def wants(self, raw: _RawObject) -> bool:
        return raw.kind in self.kinds and (api_version_of(raw.kind) == raw.api_version or _is_other_version(raw))

    def read_object(self, raw: _RawObject, document: Document, file: str) -> None:
        written = _as_written(raw, self.namespace)
        values = _values_in(written)
        self.require_room(values, f"{file}:{raw.line}")
        self.kept_values += values
        body, problems, decoded = _check_and_decode(written, self.labels)
        if (
            problems
            and _is_bystander(written, self.labels)
            and all(problem.path == ("metadata", "name") for problem in problems)
        ):
            return
        if raw.kind == "Secret":
            # It must not stop a run, nor hide the cluster's Secret behind an encrypted one or an empty stand-in.
            has_values = isinstance(decoded, Secret) and any((decoded.chain, decoded.key, *decoded.data.values()))
            if decoded and has_values and "sops" not in written:
                self.manifests.setdefault(decoded.owner, Manifest(body, file, raw.line, written, decoded, values))
            return
        if raw.kind == "Namespace":  # Many charts repeat theirs, and only its labels matter.
            if not problems:
                self.manifests.setdefault(object_id(body), Manifest(body, file, raw.line, written, decoded, values))
            return
        for problem in problems[:_ENOUGH_PROBLEMS]:
            line = document.line_of(raw.value, problem.path, raw.line)
            self.problems.append(f"{file}:{line}: {object_id(written)}: {problem}")
        if problems:
            return
        manifest = Manifest(body, file, raw.line, written, decoded, values)
        first = self.manifests.setdefault(manifest.id, manifest)
        if first.body != body and not all(
            is_unrelated_config_map(version, self.labels) for version in (first.body, body)
        ):
            self.problems.append(
                f"{manifest.place}: {manifest.id} is also at {first.place}, and the two differ; keep one of them"
            )


def _without_helm_progress(text: str) -> str:
    """Leaves empty lines in its place, so that the others keep their numbers."""
    if "Pulled: " not in text and "Saving " not in text:
        return text
    return _HELM_PROGRESS.sub(lambda progress: "\n" * progress[0].count("\n"), text)


def _check_and_decode(written: Body, labels: Collection[str]) -> tuple[Body, list[Problem], ClusterObject | None]:
    body, problems = check_object(written, labels)
    decoder = KINDS[written["kind"]].decode
    try:
        return body, problems, decoder(body) if decoder and not problems else None
    except pydantic.ValidationError as failure:
        return body, [replace(problem, path=("spec", *problem.path)) for problem in problems_in(failure)], None
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        # We have no schema for the fields of a kind that a user has registered.
        return body, [Problem(("spec",), f"cannot be decoded ({error!r:.100}); check its fields")], None


def _values_in(written: Body) -> int:
    text = json.dumps(written, separators=(",", ":"))
    return count_values(text) + sum(text.count(mark) * weight for mark, weight in _VALUES_FOR_PLANNING.items())


def _has_no_type(document: Document) -> bool:
    return isinstance(document.value, dict) and document.value.get("kind") in (None, "Kustomization", "Component")


def _is_stack_config(document: Document) -> bool:
    """A project may keep its own stacks' files beside its manifests."""
    value = document.value
    config = value.get("config") if isinstance(value, dict) and value.keys() <= _STACK_CONFIG_KEYS else None
    return isinstance(config, dict) and any(str(key).startswith("exporter:") for key in config)


def _as_written(raw: _RawObject, namespace: str) -> Body:
    written = {**raw.value, "apiVersion": raw.api_version, "kind": raw.kind}
    if _is_retired_ingress(raw):
        # Its class is enough for the planner, which keeps the route that skipping it would delete.
        spec = written.get("spec")
        written["spec"] = {"ingressClassName": spec.get("ingressClassName") if isinstance(spec, dict) else None}
    if isinstance(written.get("metadata"), dict):
        metadata = written["metadata"] = dict(written["metadata"])
        if raw.kind in CLUSTER_SCOPED:
            metadata.pop("namespace", None)
        elif metadata.get("namespace") in (None, ""):
            metadata["namespace"] = namespace
        if isinstance(annotations := metadata.get("annotations"), dict):
            # The one place where kubectl takes null for an empty value, and not for a missing one.
            metadata["annotations"] = {key: "" if value is None else value for key, value in annotations.items()}
    return written


def _is_bystander(written: Body, labels: Collection[str]) -> bool:
    """Whether the object can be skipped for want of a name, as a test Pod with a generateName can."""
    return is_unrelated_config_map(written, labels) or written["kind"] == "Pod"


def _why_empty(files: list[File], path: str) -> str:
    if not files:
        return "this folder has no .yaml, .yml or .json files; check the path"
    if any(file.path.name.lower() in _KUSTOMIZATIONS for file in files):
        return "holds a kustomization but no objects; pass the output of `kustomize build`"
    if files[0].name == path and files[0].path.stat().st_size == 0:
        return "the file is empty (0 bytes); check the command that wrote it"
    return "holds no Kubernetes objects, only comments or empty documents; check the command that wrote it"


def _find_objects(document: Document, kinds: Collection[str]) -> Iterator[_Entry]:
    """Every object in a document, with lists flattened."""
    return _entries(document, document.value, document.line, kinds, {})


def _entries(document: Document, value: Any, line: int, kinds: Collection[str], implied: Body) -> Iterator[_Entry]:
    if not isinstance(value, dict):
        remedy = "put objects in a `kind: List`, or " if isinstance(value, list) else ""
        yield _Mistake(line, f"is not a manifest: {show(value)} is not an object; {remedy}leave this file out")
        return
    for key in ("kind", "metadata"):
        if repeat := document.repeated_at(value, key):
            yield _Mistake(repeat, f"a second `{key}` would replace the object above it; put `---` between objects")
            return
    api_version, kind = (value.get(key) or implied.get(key) for key in ("apiVersion", "kind"))
    if kind == "List":
        api_version = api_version or "v1"
    if not isinstance(api_version, str) or not isinstance(kind, str):
        yield _Mistake(line, _not_a_manifest(value, "apiVersion" if isinstance(kind, str) else "kind"))
        return
    raw = _RawObject(value, line, api_version, kind)
    if message := _mistake(raw, kinds):
        yield _Mistake(line, message)
    elif _is_list(raw):
        yield from _items(document, raw, kinds)
    elif not api_version.startswith("kustomize.config.k8s.io/"):
        yield raw


def _is_list(raw: _RawObject) -> bool:
    item_kind = raw.kind.removesuffix("List")
    if item_kind == raw.kind:
        return False
    return not item_kind or api_version_of(item_kind) == raw.api_version or type(raw.value.get("items")) is list


def _items(document: Document, raw: _RawObject, kinds: Collection[str]) -> Iterator[_Entry]:
    metadata, items = raw.value.get("metadata"), raw.value.get("items")
    if isinstance(metadata, dict) and metadata.get("continue"):
        yield _Mistake(raw.line, f"this {raw.kind} is one page of several (metadata.continue); save the whole list")
    elif "items" not in raw.value or not isinstance(items, list | None):
        yield _Mistake(raw.line, f"this {raw.kind} has no list of `items`; check whether the file was cut short")
    elif not items:
        yield _EmptyList()
    else:
        item_kind = raw.kind.removesuffix("List")
        implied = {"apiVersion": raw.api_version, "kind": item_kind} if item_kind else {}
        for index, item in enumerate(items):
            if item is not None:
                yield from _entries(document, item, document.line_of(items, [index], raw.line), kinds, implied)


def _not_a_manifest(value: Body, key: str) -> str:
    if value.get(key):
        return f"{key} is {show(value[key])}, which is not text; fix it, or if this is a template, {RENDER_FIRST}"
    if misspelt := next((other for other in value if other != key and nearest(other, (key,))), None):
        return f"has no {key}, but has {show(misspelt)}; write it as `{key}`"
    if value.keys() & {"kind", "metadata", "items"}:
        return f"has no {key}; add it, or check whether the file was cut short"
    return f"is not a manifest, as it has no {key}; leave this file out, or if it belongs to a chart, {RENDER_FIRST}"


def _is_retired_ingress(raw: _RawObject) -> bool:
    return raw.kind == "Ingress" and bool(_RETIRED_VERSION.fullmatch(raw.api_version))


def _is_other_version(raw: _RawObject) -> bool:
    """Of a kind that we read in its earlier versions too. Those of Gateway API have the same fields."""
    return _is_retired_ingress(raw) or (raw.kind in GATEWAY_KINDS and raw.api_version.startswith(f"{GROUP}/"))


def _is_custom(raw: _RawObject) -> bool:
    """networking.gke.io is someone else's group, and networking.k8.io a slip."""
    group, ours = (version.partition("/")[0] for version in (raw.api_version, api_version_of(raw.kind)))
    return bool(_CUSTOM_VERSION.fullmatch(raw.api_version)) and not difflib.get_close_matches(group, [ours], 1, 0.9)


def _could_be_ours(api_version: str, kind: str) -> bool:
    """Tools such as Skaffold name a group without a dot, too, so only Kubernetes' own groups count."""
    group = api_version.rpartition("/")[0].lower()
    return group in ("", "core", "apps", "extensions") or api_version == api_version_of(kind)


def _mistake(raw: _RawObject, kinds: Collection[str]) -> str | None:
    """Why skipping this object as someone else's would be wrong."""
    kind, api_version = raw.kind, raw.api_version
    if api_version_of(kind) == api_version or _is_custom(raw) or kind in _LOOKALIKES or _is_other_version(raw):
        return None
    if kind == "Status":
        return f"is an answer from the API server, not a manifest: {show(raw.value.get('message'))}; save it again"
    if api_version.startswith("meta.k8s.io/"):
        return f"a {kind} holds only parts of objects; save them with `kubectl get -o yaml`"
    if "{{" in kind + api_version or "${" in kind + api_version:
        return f"is a template, not a manifest; {RENDER_FIRST}"
    if not kind.isascii():
        return f"kind is {show(kind)}, which has characters outside ASCII; type it again"
    if kind in kinds:
        if _RETIRED_VERSION.fullmatch(api_version) and api_version_of(kind) != "v1":
            return None
        return f"{kind} has apiVersion {show(api_version)}; write {api_version_of(kind)}"
    if kind.endswith("List") and _is_list(raw):
        return None
    meant = None if api_version_of(kind) else nearest(kind, (*sorted(kinds), "List"))
    if meant and _could_be_ours(api_version, meant):
        return f"kind is {show(kind)}, which Kubernetes does not know; did you mean {meant}?"
    if api_version == "v1" and kind.lower() in ("svc", "cm", "po"):
        return f"kind is {show(kind)}, which is only kubectl's short name; write the kind in full"
    return None
