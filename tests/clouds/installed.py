"""What scripts/bootstrap-clouds installs, each part when it is first needed."""

import functools
import subprocess

from tests.sandbox import ROOT


@functools.cache
def installed(part):
    subprocess.run([ROOT / "scripts" / "bootstrap-clouds", part], check=True)
    return ROOT / ".tools" / "clouds" / part


def provider_binary(name):
    return next((installed("providers") / "plugins").rglob(f"terraform-provider-{name}_*"))
