"""Finds the API server and our credentials as kubectl does, with the Kubernetes client."""

import base64
import os
import threading
from pathlib import Path
from typing import Any

import yaml
from kubernetes.client import Configuration
from kubernetes.config import ConfigException, kube_config, load_incluster_config
from kubernetes.config.dateutil import parse_rfc3339
from kubernetes.config.exec_provider import ExecProvider

from exporter.config.load import KubeTarget
from exporter.errors import ExporterError
from exporter.kube.memory_files import MemoryFiles

PLUGIN_SECONDS = 120


def load_credentials(target: KubeTarget, base: Path) -> Configuration:
    named = str(base / Path(target.kubeconfig).expanduser()) if target.kubeconfig else os.environ.get("KUBECONFIG")
    paths = named or os.path.expanduser("~/.kube/config")
    configuration = Configuration()
    try:
        merged = kube_config.KubeConfigMerger(paths)
        if merged.config is not None:
            loader = _Loader(merged.config, _context(merged, target, paths), MemoryFiles(owner=configuration))
            loader.load_and_set(configuration)
        elif not named and not target.context and "KUBERNETES_SERVICE_HOST" in os.environ:
            load_incluster_config(configuration)
        else:
            raise ExporterError(f"there is no kubeconfig at {paths}; set KUBECONFIG, or read files with --manifests")
    except yaml.YAMLError as error:
        # The parser's own message quotes the line, which may hold a token.
        line = getattr(getattr(error, "problem_mark", None), "line", 0) + 1
        raise ExporterError(f"the kubeconfig {paths} is not valid YAML near line {line}; repair it") from None
    except (ConfigException, OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        # The client names a node of the file by printing all of it, credentials included.
        reason = str(error).partition("{")[0].strip()
        raise ExporterError(
            f"cannot load the cluster's credentials from {paths}: {reason}; try kubectl on it"
        ) from None
    return configuration


def _context(merged: Any, target: KubeTarget, paths: str) -> str:
    # Of several files the client takes the last current-context, and kubectl and the provider the first.
    currents = (merged.config_files[path].get("current-context") for path in merged.paths)
    context = target.context or next(filter(None, currents), "")
    known = [each["name"] for each in merged.config.value["contexts"]]
    if context not in known:
        wanted = f"no context {context!r}" if context else "no current context"
        remedy = f"set kubernetes:context to one of {', '.join(known)}" if known else "add one, or correct KUBECONFIG"
        raise ExporterError(f"the kubeconfig {paths} has {wanted}; {remedy}")
    return context


class _Loader(kube_config.KubeConfigLoader):  # type: ignore[misc]
    _cluster: Any
    _user: Any

    def __init__(self, config: Any, context: str, files: MemoryFiles) -> None:
        super().__init__(config, context, config_base_path=None)
        self._files = files

    def _load_cluster_info(self) -> None:
        """The client copies inline keys to temporary files, and they stay when the engine kills a provider."""
        cluster, user = self._cluster, self._user
        if self._files.available:
            self._cluster = self._with_paths(cluster, "certificate-authority")
            self._user = user and self._with_paths(user, "client-certificate", "client-key")
        super()._load_cluster_info()
        self._cluster, self._user = cluster, user  # an exec plugin may be shown the cluster again

    def _with_paths(self, node: Any, *names: str) -> Any:
        value = dict(node.value)
        for name in names:
            if data := value.pop(f"{name}-data", None):
                value[name] = self._files.add(base64.b64decode(data))
        return kube_config.ConfigNode(node.name, value, node.path)

    def _load_from_exec_plugin(self) -> bool:
        """The client logs a plugin's failure and carries on as an anonymous user. This raises instead."""
        if "exec" not in self._user:
            return False
        status = self._run_plugin()
        if status.get("token"):
            self.token = f"Bearer {status['token']}"
        else:
            self.cert_file, self.key_file = (
                self._files.add(status[name].encode())
                if self._files.available
                else kube_config.FileOrData(status, None, data_key_name=name, base64_file_content=False).as_file()
                for name in ("clientCertificateData", "clientKeyData")
            )
        if status.get("expirationTimestamp"):
            self.expiry = parse_rfc3339(status["expirationTimestamp"])
        return True

    def _run_plugin(self) -> dict[str, str]:
        plugin = self._user["exec"]
        outcome: list[Any] = []

        def run() -> None:
            try:
                outcome.append(ExecProvider(plugin, self._get_base_path(self._cluster.path), self._cluster).run())
            except (ConfigException, OSError, AttributeError, TypeError) as error:
                outcome.append(" ".join(str(error).removeprefix("exec: ").split())[:300])

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        thread.join(PLUGIN_SECONDS)
        result = outcome[0] if outcome else f"no answer in {PLUGIN_SECONDS} s"
        if isinstance(result, dict) and (result.get("token") or result.get("clientKeyData")):
            return result
        raise ExporterError(
            f"the kubeconfig's exec plugin {plugin.safe_get('command')} failed: "
            f"{result if isinstance(result, str) else 'it gave no credentials'}. Run it by hand, and log in again."
        )
