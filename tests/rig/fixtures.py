"""Fixtures for tests that send traffic through a balancer."""

import pytest

from tests.rig.balancer import Rig


@pytest.fixture
def rig(tmp_path):
    """For rendered files that run without an agent."""
    with Rig(tmp_path) as rig:
        yield rig


@pytest.fixture
def live(tmp_path, consul):
    with Rig(tmp_path, consul) as rig:
        yield rig
