import sys

import pytest

from exporter.cli.main import main
from tests.sandbox import Result


@pytest.fixture
def init(tmp_path, monkeypatch, capsys):
    """Runs `service-exporter init` in this process, in tmp_path."""
    monkeypatch.chdir(tmp_path)

    def run(*args, check=True):
        monkeypatch.setattr(sys, "argv", ["service-exporter", "init", *map(str, args)])
        with pytest.raises(SystemExit) as stopped:
            main()
        result = Result(stopped.value.code or 0, *capsys.readouterr())
        assert not (check and result.returncode), result.output
        return result

    return run
