"""Reads manifests. A mistake is an error and never an empty list, since an empty list deletes routes."""

import sys
from collections.abc import Collection, Sequence
from pathlib import Path

from exporter.errors import ExporterError
from exporter.manifests.check import DEFAULT_LABELS, check_and_decode, is_unrelated_config_map, refuse
from exporter.manifests.discovery import Found, Mistake, find_objects, is_retired_ingress
from exporter.manifests.documents import ParsedDocument, load_documents
from exporter.manifests.manifest import KINDS, Body, Manifest, api_version_of, object_id
from exporter.manifests.paths import File, find_files
from exporter.manifests.text import read_stream, read_text
from exporter.model.objects import Secret
from exporter.model.schema.common import DNS_LABEL
from exporter.model.schema.shapes import Problems

__all__ = ["KINDS", "Manifest", "read_manifests"]

STANDARD_INPUT = "<stdin>"
_ENOUGH_PROBLEMS = 1000  # only the first screenful is shown
_STACK_CONFIG_KEYS = {"config", "encryptionsalt", "encryptedkey", "secretsprovider", "environment"}
_KUSTOMIZATIONS = ("kustomization.yaml", "kustomization.yml", "kustomization")


def read_manifests(
    paths: Sequence[str],
    *,
    namespace: str = "default",
    kinds: Collection[str] = KINDS,
    base: Path | None = None,
    allow_empty: bool = False,
    labels: Collection[str] = DEFAULT_LABELS,
) -> list[Manifest]:
    """The objects of `kinds` in files, folders and `-` (standard input), in the order met.

    Relative paths start at `base`. `labels` are the selectors of the ConfigMaps that matter.
    Raises ExporterError with every problem found.
    """
    report = Problems()
    DNS_LABEL(namespace, ("namespace",), report)
    refuse([str(problem) for problem in report.problems])
    reader = _Reader(namespace, kinds, allow_empty, labels)
    for path in dict.fromkeys(paths):
        try:
            if path == "-":
                reader.read_standard_input()
            else:
                reader.read_path(path, base)
        except ExporterError as error:
            reader.problems += error.problems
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

    def read_standard_input(self) -> None:
        if sys.stdin is None or sys.stdin.isatty():
            raise ExporterError(f"{STANDARD_INPUT}: nothing is piped in; pipe manifests to this command or name a path")
        text = read_stream(sys.stdin.buffer, STANDARD_INPUT)
        if not self.read_documents(text, STANDARD_INPUT) and not self.allow_empty:
            raise ExporterError(f"{STANDARD_INPUT}: holds no Kubernetes objects; check the command that feeds it")

    def read_path(self, path: str, base: Path | None) -> None:
        files = find_files(path, base)
        for file in files:
            if file.identity not in self.has_content:
                self.has_content[file.identity] = self.read_file(file)
        if not self.allow_empty and not any(self.has_content[file.identity] for file in files):
            raise ExporterError(f"{path}: {_why_empty(files, path)}")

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
        for document in load_documents(text, file):
            if document.value == {} or _is_stack_config(document) or (is_kustomization and _has_no_type(document)):
                continue
            for entry in find_objects(document, self.kinds):
                has_content = True
                if len(self.problems) > _ENOUGH_PROBLEMS:
                    return True
                if isinstance(entry, Mistake):
                    self.problems.append(f"{file}:{entry.line}: {entry.message}")
                elif isinstance(entry, Found) and self.wants(entry):
                    self.read_object(entry, document, file)
        return has_content

    def wants(self, found: Found) -> bool:
        return found.kind in self.kinds and (
            api_version_of(found.kind) == found.api_version or is_retired_ingress(found)
        )

    def read_object(self, found: Found, document: ParsedDocument, file: str) -> None:
        written = _as_written(found, self.namespace)
        body, problems, decoded = check_and_decode(written, self.labels)
        if (
            problems
            and _is_bystander(written, self.labels)
            and all(problem.path == ("metadata", "name") for problem in problems)
        ):
            return
        if found.kind == "Secret":
            # It must not stop a run, nor hide the cluster's Secret behind an encrypted one or an empty stand-in.
            if isinstance(decoded, Secret) and (decoded.chain or decoded.key) and "sops" not in written:
                self.manifests.setdefault(decoded.owner, Manifest(body, file, found.line, written, decoded))
            return
        for problem in problems:
            line = document.line_of(found.value, problem.path, found.line)
            self.problems.append(f"{file}:{line}: {object_id(written)}: {problem}")
        if problems:
            return
        manifest = Manifest(body, file, found.line, written, decoded)
        first = self.manifests.setdefault(manifest.id, manifest)
        if first.body != body and not all(is_unrelated_config_map(each, self.labels) for each in (first.body, body)):
            self.problems.append(
                f"{manifest.place}: {manifest.id} is also at {first.place}, and the two differ; keep one of them"
            )


def _has_no_type(document: ParsedDocument) -> bool:
    return isinstance(document.value, dict) and document.value.get("kind") in (None, "Kustomization", "Component")


def _is_stack_config(document: ParsedDocument) -> bool:
    """A project may keep its own stacks' files beside its manifests."""
    value = document.value
    config = value.get("config") if isinstance(value, dict) and value.keys() <= _STACK_CONFIG_KEYS else None
    return isinstance(config, dict) and any(str(key).startswith("exporter:") for key in config)


def _as_written(found: Found, namespace: str) -> Body:
    written = {**found.value, "apiVersion": found.api_version, "kind": found.kind}
    if is_retired_ingress(found):
        # Its class is enough for the planner, which keeps the route that skipping it would delete.
        spec = written.get("spec")
        written["spec"] = {"ingressClassName": spec.get("ingressClassName") if isinstance(spec, dict) else None}
    if isinstance(written.get("metadata"), dict):
        metadata = written["metadata"] = dict(written["metadata"])
        if found.kind == "Node":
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
