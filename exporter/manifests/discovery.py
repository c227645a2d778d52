"""Finds the objects in a document, and tells other people's kinds from mistakes in ours."""

import difflib
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from exporter.manifests.documents import RENDER_FIRST, ParsedDocument
from exporter.manifests.manifest import Body, api_version_of
from exporter.model.schema.shapes import nearest, show

# Real kinds that are spelt much like ours.
_LOOKALIKES = frozenset({"ServiceAccount", "ServiceCIDR", "IngressClass", "Endpoints", "ReplicaSet", "CSINode"})
_RETIRED_VERSION = re.compile(r"(extensions|apps|networking\.k8s\.io|discovery\.k8s\.io)/v1(alpha|beta)\d")
# A custom resource's group has a dot in it, and k8s.io is reserved.
_CUSTOM_VERSION = re.compile(r"[-a-z0-9]+(\.[-a-z0-9]+)+(?<!\.k8s\.io)/[-a-z0-9]+")


@dataclass(frozen=True)
class Found:
    """An object of any kind. Its `value` is the document's own map, which in a typed list may have no kind."""

    value: Body
    line: int
    api_version: str
    kind: str


@dataclass(frozen=True)
class EmptyList:
    """A list that says, on purpose, that there is nothing."""


@dataclass(frozen=True)
class Mistake:
    line: int
    message: str


Entry = Found | EmptyList | Mistake


def find_objects(document: ParsedDocument, kinds: Collection[str]) -> Iterator[Entry]:
    """Every object in a document, with lists flattened."""
    return _entries(document, document.value, document.line, kinds, {})


def _entries(document: ParsedDocument, value: Any, line: int, kinds: Collection[str], implied: Body) -> Iterator[Entry]:
    if not isinstance(value, dict):
        remedy = "put objects in a `kind: List`, or " if isinstance(value, list) else ""
        yield Mistake(line, f"is not a manifest: {show(value)} is not an object; {remedy}leave this file out")
        return
    for key in ("kind", "metadata"):
        if repeat := document.repeated_at(value, key):
            yield Mistake(repeat, f"a second `{key}` would replace the object above it; put `---` between objects")
            return
    api_version, kind = (value.get(key) or implied.get(key) for key in ("apiVersion", "kind"))
    if kind == "List":
        api_version = api_version or "v1"
    if not isinstance(api_version, str) or not isinstance(kind, str):
        yield Mistake(line, _not_a_manifest(value, "apiVersion" if isinstance(kind, str) else "kind"))
        return
    found = Found(value, line, api_version, kind)
    if message := _mistake(found, kinds):
        yield Mistake(line, message)
    elif _is_list(found):
        yield from _items(document, found, kinds)
    elif not api_version.startswith("kustomize.config.k8s.io/"):
        yield found


def _is_list(found: Found) -> bool:
    item_kind = found.kind.removesuffix("List")
    if item_kind == found.kind:
        return False
    return not item_kind or api_version_of(item_kind) == found.api_version or type(found.value.get("items")) is list


def _items(document: ParsedDocument, found: Found, kinds: Collection[str]) -> Iterator[Entry]:
    metadata, items = found.value.get("metadata"), found.value.get("items")
    if isinstance(metadata, dict) and metadata.get("continue"):
        yield Mistake(found.line, f"this {found.kind} is one page of several (metadata.continue); save the whole list")
    elif "items" not in found.value or not isinstance(items, list | None):
        yield Mistake(found.line, f"this {found.kind} has no list of `items`; check whether the file was cut short")
    elif not items:
        yield EmptyList()
    else:
        item_kind = found.kind.removesuffix("List")
        implied = {"apiVersion": found.api_version, "kind": item_kind} if item_kind else {}
        for index, item in enumerate(items):
            if item is not None:
                yield from _entries(document, item, document.line_of(items, [index], found.line), kinds, implied)


def _not_a_manifest(value: Body, key: str) -> str:
    if value.get(key):
        return f"{key} is {show(value[key])}, which is not text; fix it, or if this is a template, {RENDER_FIRST}"
    if misspelt := next((other for other in value if other != key and nearest(other, (key,))), None):
        return f"has no {key}, but has {show(misspelt)}; write it as `{key}`"
    if value.keys() & {"kind", "metadata", "items"}:
        return f"has no {key}; add it, or check whether the file was cut short"
    return f"is not a manifest, as it has no {key}; leave this file out, or if it belongs to a chart, {RENDER_FIRST}"


def is_retired_ingress(found: Found) -> bool:
    return found.kind == "Ingress" and bool(_RETIRED_VERSION.fullmatch(found.api_version))


def _is_custom(found: Found) -> bool:
    """networking.gke.io is someone else's group, and networking.k8.io a slip."""
    group, ours = (each.partition("/")[0] for each in (found.api_version, api_version_of(found.kind)))
    return bool(_CUSTOM_VERSION.fullmatch(found.api_version)) and not difflib.get_close_matches(group, [ours], 1, 0.9)


def _could_be_ours(api_version: str, kind: str) -> bool:
    """Tools such as Skaffold name a group without a dot, too, so only Kubernetes' own groups count."""
    group = api_version.rpartition("/")[0].lower()
    return group in ("", "core", "apps", "extensions") or api_version == api_version_of(kind)


def _mistake(found: Found, kinds: Collection[str]) -> str | None:
    """Why skipping this object as someone else's would be wrong."""
    kind, api_version = found.kind, found.api_version
    if api_version_of(kind) == api_version or _is_custom(found) or kind in _LOOKALIKES:
        return None
    if kind == "Status":
        return f"is an answer from the API server, not a manifest: {show(found.value.get('message'))}; save it again"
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
    if kind.endswith("List") and _is_list(found):
        return None
    meant = None if api_version_of(kind) else nearest(kind, (*sorted(kinds), "List"))
    if meant and _could_be_ours(api_version, meant):
        return f"kind is {show(kind)}, which Kubernetes does not know; did you mean {meant}?"
    if api_version == "v1" and kind.lower() in ("svc", "cm", "po"):
        return f"kind is {show(kind)}, which is only kubectl's short name; write the kind in full"
    return None
