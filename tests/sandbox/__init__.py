"""Real Kubernetes, Consul and Pulumi on loopback. See docs/development.md."""

from tests.sandbox.consul import ConsulServer, Entry
from tests.sandbox.environment import BIN, ROOT, sandbox_env
from tests.sandbox.kube import KubeServer
from tests.sandbox.network import HttpError, free_port
from tests.sandbox.project import Project, Result, Stack
from tests.sandbox.proxy import FaultProxy

__all__ = [
    "BIN",
    "ROOT",
    "ConsulServer",
    "Entry",
    "FaultProxy",
    "HttpError",
    "KubeServer",
    "Project",
    "Result",
    "Stack",
    "free_port",
    "sandbox_env",
]
