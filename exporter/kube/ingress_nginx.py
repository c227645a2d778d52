"""Finds a cluster's ingress-nginx controllers, and reads their flags and ConfigMaps."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from exporter.errors import ExporterError
from exporter.frozen import frozen
from exporter.kube.api import ApiError, Json, Place
from exporter.kube.snapshots import connect
from exporter.manifests.reader import read_manifests
from exporter.stack_config import Config

_WORKLOADS = ("Deployment", "DaemonSet")
# Where its own manifests and its chart put them.
_USUAL_FLAGS = {
    "configmap": "ingress-nginx/ingress-nginx-controller",
    "tcp-services-configmap": "ingress-nginx/tcp-services",
    "udp-services-configmap": "ingress-nginx/udp-services",
}
_HEADER_KEYS = ("add-headers", "proxy-set-headers")  # each names a further ConfigMap
_SIGNS = re.compile(r"/nginx-ingress-controller\b|k8s\.io/ingress-nginx|ingress-nginx/controller|^--configmap=.*nginx")

Data = Mapping[str, str]


@frozen
class Controller:
    owner: str  # its workload, or its ConfigMap if only that was found
    flags: Data
    config_maps: Mapping[str, Data | None]  # all that it names, by namespace/name. None: missing, or forbidden.

    @property
    def ingress_class(self) -> str:
        return self.flags.get("ingress-class", "nginx")

    def data_of(self, flag: str) -> Data:
        return self.config_maps.get(self.flags.get(flag, "")) or {}


def read_controllers(config: Config, namespace: str) -> list[Controller]:
    """From the manifests if the config has any, and else from the API."""
    workloads, get = _from_files(config, namespace) if config.settings.manifests else _from_api(config)
    controllers = [_controller(owner, flags, get) for body in workloads for owner, flags in _containers(body)]
    if controllers or get(_USUAL_FLAGS["configmap"]) is None:
        return controllers
    present = {flag: ref for flag, ref in _USUAL_FLAGS.items() if get(ref) is not None}
    return [_controller(f"ConfigMap/{present['configmap']}", present, get)]


def _from_files(config: Config, namespace: str) -> tuple[list[Json], Callable[[str], Data | None]]:
    paths = config.settings.manifests
    if "-" in paths:
        raise ExporterError("--ingress-nginx cannot read --manifests from standard input; write them to a file")
    manifests = read_manifests(paths, namespace=namespace, kinds=[*_WORKLOADS, "ConfigMap"], base=config.manifests_base)
    bodies = {manifest.id: manifest.written or manifest.body for manifest in manifests}
    workloads = [body for body in bodies.values() if body["kind"] in _WORKLOADS]
    return workloads, lambda ref: _data(bodies.get(f"ConfigMap/{ref}"))


def _from_api(config: Config) -> tuple[list[Json], Callable[[str], Data | None]]:
    api = connect(config)

    def get(ref: str) -> Data | None:
        namespace, _, name = ref.partition("/")
        return _data(_unless_forbidden(lambda: api.get(Place("ConfigMap", namespace, name)))) if name else None

    def listed(kind: str) -> list[Json]:
        return _unless_forbidden(lambda: api.list(Place(kind), dict).items) or []

    return [body for kind in _WORKLOADS for body in listed(kind)], get


def _unless_forbidden(call: Callable[[], Any]) -> Any:
    try:
        return call()
    except ApiError as error:
        if error.status != 403:
            raise
        return None


def _data(body: Json | None) -> Data | None:
    if body is None:
        return None
    data = _below(body, "data")
    entries = data.items() if isinstance(data, dict) else ()
    return {str(key): str(value).strip() for key, value in entries if value is not None}


def _below(value: Any, *path: str) -> Any:
    """No schema has checked these objects."""
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value


def _items(value: Any, *path: str) -> list[Any]:
    items = _below(value, *path)
    return items if isinstance(items, list) else []


def _containers(workload: Json) -> Iterator[tuple[str, Data]]:
    namespace, name = workload["metadata"]["namespace"], workload["metadata"]["name"]
    for container in _items(workload, "spec", "template", "spec", "containers"):
        words = [str(word) for word in (*_items(container, "command"), *_items(container, "args"))]
        if any(map(_SIGNS.search, [*words, str(_below(container, "image"))])):
            variables = {"POD_NAMESPACE": namespace}
            for variable in _items(container, "env"):
                is_namespace = _below(variable, "valueFrom", "fieldRef", "fieldPath") == "metadata.namespace"
                variables[_below(variable, "name")] = namespace if is_namespace else _below(variable, "value")
            yield f"{workload['kind']}/{namespace}/{name}", _flags([_filled_in(word, variables) for word in words])


def _filled_in(word: str, variables: Mapping[str, Any]) -> str:
    return re.sub(r"\$\((\w+)\)", lambda use: str(variables.get(use[1]) or use[0]), word)


def _flags(words: Sequence[str]) -> Data:
    flags = {}
    for word, following in zip(words, [*words[1:], "-"], strict=False):
        if word.startswith("--"):
            name, has_value, value = word.removeprefix("--").partition("=")
            flags[name] = value if has_value else "true" if following.startswith("-") else following
    return flags


def _controller(owner: str, flags: Data, get: Callable[[str], Data | None]) -> Controller:
    config_maps = {flags[flag]: get(flags[flag]) for flag in _USUAL_FLAGS if flags.get(flag)}
    main = config_maps.get(flags.get("configmap", "")) or {}
    return Controller(owner, flags, config_maps | {main[key]: get(main[key]) for key in _HEADER_KEYS if main.get(key)})
