"""Runs the command in this process, in a scratch folder."""

import sys

import pytest
import yaml

from exporter.cli.main import main
from tests.sandbox.project import Result


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["service-exporter", *map(str, arguments)])
        with pytest.raises(SystemExit) as exited:
            main()
        return Result(exited.value.code or 0, *capsys.readouterr())

    monkeypatch.chdir(tmp_path)
    return run


@pytest.fixture
def offline(run, tmp_path):
    """Runs a command on these objects, with no server and no stack."""

    def offline(objects, *arguments):
        (tmp_path / "cluster.yaml").write_text(yaml.safe_dump_all(objects))
        return run(*arguments, "--offline", "--manifests", "cluster.yaml", "--set", "clusterId=prod")

    return offline
