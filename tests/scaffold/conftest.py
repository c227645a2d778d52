import sys
from functools import partial

import pytest

from exporter.cli.main import main
from tests.sandbox import Result


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs `service-exporter` in this process, in tmp_path."""
    monkeypatch.chdir(tmp_path)

    def run(*args, check=True):
        monkeypatch.setattr(sys, "argv", ["service-exporter", *map(str, args)])
        with pytest.raises(SystemExit) as stopped:
            main()
        result = Result(stopped.value.code or 0, *capsys.readouterr())
        assert not (check and result.returncode), result.output
        return result

    return run


@pytest.fixture
def init(command):
    return partial(command, "init")
