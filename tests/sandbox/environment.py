"""The environment of every program that the sandbox runs."""

import contextlib
import hashlib
import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def _programs():
    """One folder of links to every program: those in SANDBOX_TOOLCHAIN, and scripts/bootstrap's for the rest."""
    defaults = ROOT / ".tools" / "bin"
    if not os.environ.get("SANDBOX_TOOLCHAIN"):
        return defaults
    toolchain = Path(os.environ["SANDBOX_TOOLCHAIN"]).resolve()
    if not toolchain.is_dir():
        raise SystemExit(f"SANDBOX_TOOLCHAIN names {toolchain}, which is not a folder")
    os.environ["SANDBOX_TOOLCHAIN"] = str(toolchain)  # Children run in other folders.
    chosen = {path.name: path for folder in (defaults, toolchain) for path in sorted(folder.iterdir())}
    links = ROOT / ".tools" / "toolchains" / hashlib.sha256(repr(chosen).encode()).hexdigest()[:12]
    links.mkdir(parents=True, exist_ok=True)
    for name, path in chosen.items():
        with contextlib.suppress(FileExistsError):
            (links / name).symlink_to(path)
    return links


BIN = _programs()
SEARCH_PATH = [str(ROOT / ".venv" / "bin"), str(BIN)]

AMBIENT_PREFIXES = ("KUBE", "CONSUL_", "PULUMI_", "EXPORTER_")
NOWHERE = {"KUBECONFIG": "/nonexistent/kubeconfig", "CONSUL_HTTP_ADDR": "127.0.0.1:1"}


def official_plugins():
    return os.environ.get("SANDBOX_OFFICIAL_PLUGINS") == "1"


def sandbox_variables(home, kube=None, consul=None):
    """The variables that point Pulumi and the clients at the sandbox."""
    home = Path(home).resolve()
    for folder in ("state", "pulumi"):
        (home / folder).mkdir(parents=True, exist_ok=True)
    variables = NOWHERE | {
        "PULUMI_HOME": str(home / "pulumi"),
        "PULUMI_BACKEND_URL": f"file://{home / 'state'}",
        "PULUMI_CONFIG_PASSPHRASE": "sandbox",
        "PULUMI_SKIP_UPDATE_CHECK": "true",
        "KUBECACHEDIR": str(home / "kube-cache"),
        "CHECKPOINT_DISABLE": "1",
    }
    if official_plugins():
        _share_downloads(home / "pulumi" / "plugins")
        variables["PULUMI_IGNORE_AMBIENT_PLUGINS"] = "true"
    else:
        variables["PULUMI_DISABLE_AUTOMATIC_PLUGIN_ACQUISITION"] = "true"
    if kube:
        variables["KUBECONFIG"] = str(kube.kubeconfig)
    if consul:
        variables["CONSUL_HTTP_ADDR"] = consul.address
    return variables


def sandbox_env(home, kube=None, consul=None):
    """A whole environment that reaches the given servers and no others. Consul's token and TLS files are left out."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(AMBIENT_PREFIXES)}
    env["PATH"] = os.pathsep.join([*SEARCH_PATH, os.environ.get("PATH", os.defpath)])
    env["NO_PROXY"] = env["no_proxy"] = "127.0.0.1,localhost"
    return env | sandbox_variables(home, kube, consul)


def _share_downloads(plugins):
    shared = ROOT / ".tools" / "official-plugins"
    shared.mkdir(exist_ok=True)
    if not plugins.exists():
        plugins.symlink_to(shared)
