"""The code of each release, taken from this repository's history."""

import io
import subprocess
import tarfile

from tests.sandbox.environment import ROOT

FORMAT_1 = "65cd1cf"


def unpack(commit, folder):
    """With the folder on PYTHONPATH, `import exporter` gives that commit's code."""
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
    assert archive.returncode == 0, f"this clone lacks commit {commit}; run `git fetch --unshallow`"
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder
