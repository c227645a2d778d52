"""Fixtures for every test. A server starts when it is first needed, and is emptied before each test that uses it."""

import os

import pytest
from hypothesis import HealthCheck, settings

from tests.released.checkout import FORMAT_1, unpack
from tests.sandbox import ConsulServer, KubeServer, Project, toolchain
from tests.sandbox.environment import AMBIENT_PREFIXES, NOWHERE, SEARCH_PATH

pytest_plugins = ["tests.rig.fixtures", "tests.selection"]

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "root: needs root; skipped for other users unless CI=true")
    # Before collection, because the Kubernetes client reads KUBECONFIG as it is imported.
    for name in [name for name in os.environ if name.startswith(AMBIENT_PREFIXES)]:
        del os.environ[name]
    os.environ.update(NOWHERE, PATH=os.pathsep.join([*SEARCH_PATH, os.environ.get("PATH", os.defpath)]))


def pytest_runtest_setup(item):
    if item.get_closest_marker("root") and os.geteuid() != 0 and os.environ.get("CI") != "true":
        pytest.skip("needs root")


def pytest_terminal_summary(terminalreporter, config):
    if not (config.getoption("fast") or config.getoption("collectonly")):
        terminalreporter.write_line(f"Toolchain: {toolchain.describe()}")


@pytest.fixture(scope="session")
def _first_toolchain():
    return toolchain.fingerprints()


@pytest.fixture(autouse=True)
def _same_toolchain(_first_toolchain):
    yield
    assert toolchain.fingerprints().items() >= _first_toolchain.items(), "the toolchain changed during the run"


@pytest.fixture(autouse=True)
def _no_ambient_servers(monkeypatch):
    for name in [name for name in os.environ if name.startswith(AMBIENT_PREFIXES)]:
        monkeypatch.delenv(name)
    for name, value in NOWHERE.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="session")
def _shared(tmp_path_factory):
    servers = {}

    def emptied(name, kind):
        if name not in servers:
            servers[name] = kind(tmp_path_factory.mktemp(name))
        servers[name].start().reset()  # An earlier test may have left it stopped.
        return servers[name]

    yield emptied
    for server in servers.values():
        server.stop()


@pytest.fixture
def kube(_shared):
    return _shared("kube", KubeServer)


@pytest.fixture
def kube2(_shared):
    return _shared("second-kube", KubeServer)


@pytest.fixture
def consul(_shared):
    return _shared("consul", ConsulServer)


@pytest.fixture
def project(tmp_path, kube, consul):
    project = Project(tmp_path / "project", kube, consul)
    yield project
    project.close()


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """A folder that holds the release of format 1."""
    return unpack(FORMAT_1, tmp_path_factory.mktemp("released"))
