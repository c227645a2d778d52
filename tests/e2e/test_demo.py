"""`scripts/demo`, and the report that the README takes from it."""

import subprocess

import pytest

from tests.sandbox import ROOT


@pytest.mark.slow
def test_the_demo_ends_with_answers_from_two_clusters_and_the_readme_shows_its_report():
    result = subprocess.run([ROOT / "scripts" / "demo"], capture_output=True, text=True, timeout=400)
    assert result.returncode == 0, result.stdout + result.stderr
    for words in ("No ModifyIndex moved.", "answered by east-1", "answered by west-2", "The sandbox is stopped"):
        assert words in result.stdout
    table = result.stdout.split("$ service-exporter routes")[1]
    assert "east 50%, west 50%" in table
    assert "http://store.example.net:18080/" in table
    report = result.stdout.split("--format markdown\n")[1].split("\n\n== ")[0]
    assert "\n".join(f"> {line}".rstrip() for line in report.splitlines()) in (ROOT / "README.md").read_text()
