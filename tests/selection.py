"""A pytest plugin that knows which tests need servers: `--fast` leaves them out, and a full run starts with them."""

from collections import Counter

import pytest

from tests.sandbox.processes import Child

# Every fixture that gives a shared server depends on the first.
_SERVER_FIXTURES = {"_shared", "rig"}


def pytest_addoption(parser):
    parser.addoption("--fast", action="store_true", help="run only the tests that need no server")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: left out by --fast, although no fixture shows that it needs a server")
    if config.getoption("fast"):
        # Some tests start a server of their own, which no fixture shows.
        patch = pytest.MonkeyPatch()
        patch.setattr(Child, "__init__", _skip_instead)
        config.add_cleanup(patch.undo)


def _skip_instead(child, *_, **__):
    child._child_created = False  # Popen's destructor reads it.
    pytest.skip("starts a server")


def is_slow(item):
    return bool(_SERVER_FIXTURES & set(item.fixturenames) or any(map(item.get_closest_marker, ("root", "slow"))))


def pytest_collection_modifyitems(config, items):
    if config.getoption("fast"):
        config.hook.pytest_deselected(items=[item for item in items if is_slow(item)])
        items[:] = [item for item in items if not is_slow(item)]
        return
    # A worker takes a whole file at a time. With the long files first, both workers end together.
    cost = Counter()
    for item in filter(is_slow, items):
        cost[item.path] += 5 if "project" in item.fixturenames or item.get_closest_marker("slow") else 1
    items.sort(key=lambda item: -cost[item.path])
