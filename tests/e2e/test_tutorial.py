"""The tutorial's commands, as they are written, print what it says that they do."""

import os
import re
import subprocess

import pytest

from tests.sandbox import ROOT
from tests.sandbox.processes import Child


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```$", (ROOT / "docs/tutorial.md").read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.slow
def test_the_tutorial_goes_from_an_empty_folder_to_a_served_request(tmp_path_factory):
    folder = tmp_path_factory.mktemp("t")  # short, for HAProxy's socket
    env = os.environ | {"SANDBOX_DIR": str(folder), "TMPDIR": str(folder)}
    with (folder / "output").open("w") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        shell = Child(["bash", "-euo", "pipefail", "-c", "".join(blocks("sh"))], cwd=ROOT, env=env, **streams)
    try:
        shell.wait(500)
    finally:
        shell.end()
        subprocess.run([ROOT / "scripts/sandbox", "stop"], env=env, capture_output=True, check=True)
    printed = (folder / "output").read_text()
    assert shell.returncode == 0, printed
    promised = [line for block in blocks("text") for line in block.splitlines()]
    assert promised
    assert [line for line in promised if line not in printed] == [], printed
