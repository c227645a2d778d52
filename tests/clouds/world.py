"""Kubernetes, Consul, Pulumi and a cloud's provider, in a network namespace that has nothing but loopback."""

import contextlib
import os
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.clouds.installed import installed
from tests.rig.namespaces import Namespace
from tests.sandbox import ConsulServer, KubeServer, Project

_AMBIENT = ("OS_", "GOOGLE_", "GCLOUD_", "CLOUDSDK_", "BIGIP_", "ALICLOUD_", "ALIBABA_")


@dataclass
class World:
    dir: Path
    closing: contextlib.ExitStack
    namespace: Namespace
    kube: KubeServer
    consul: ConsulServer
    project: Project

    def stack(self, config, package, binary, variables):
        """A stack whose `package` plugin is the provider `binary`, with only the given cloud `variables`."""
        launcher = self.dir / "bin" / f"pulumi-resource-{package}"
        launcher.parent.mkdir(exist_ok=True)
        command = [sys.executable, Path(__file__).parent / "adapters" / "bridge.py", package, binary]
        launcher.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
        launcher.chmod(0o755)
        stack = self.project.stack("prod", config | {"kubernetes:context": None})
        stack.env = {name: value for name, value in stack.env.items() if not name.startswith(_AMBIENT)} | variables
        stack.env["PATH"] = os.pathsep.join([str(launcher.parent), stack.env["PATH"]])
        stack.env["PYTHONPATH"] = str(installed("sdk"))
        stack.env["HOME"] = str(self.dir)
        return stack

    def status(self, kind, ref):
        namespace, name = ref.split("/")
        return self.kube.get(kind, name, namespace)["status"]["loadBalancer"].get("ingress", [])


@contextlib.contextmanager
def isolated_world(dir):
    """Whatever this thread starts or dials meanwhile stays in the namespace, so install everything first."""
    installed("sdk")
    with contextlib.ExitStack() as closing:
        namespace = Namespace(closing)
        closing.enter_context(namespace.entered())
        kube = closing.enter_context(KubeServer(dir / "kube"))
        consul = closing.enter_context(ConsulServer(dir / "consul"))
        project = Project(dir / "project", kube, consul)
        closing.callback(project.close)
        yield World(dir, closing, namespace, kube, consul, project)
