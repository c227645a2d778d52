# What the two bootstrap scripts share. Source it in the repository's top folder.
root=$PWD
rattler=py-rattler==0.30.0

say() { echo "bootstrap: $*" >&2; }
fail() { say "$@"; exit 1; }
digest() { { echo "$root"; cat; } | sha256sum; }
is_current() { [[ -f $1 && $(<"$1") == "$2" ]]; }

install_with_rattler() {
  .venv/bin/python -m pip install -q --disable-pip-version-check --upgrade --target .tools/rattler "$rattler"
  PYTHONPATH=.tools/rattler .venv/bin/python - "$@" <<'PYTHON'
import asyncio
import os
import sys

from rattler import VirtualPackage, install, solve


async def main(prefix, *specs):
    records = await solve(["conda-forge"], specs, virtual_packages=VirtualPackage.detect())
    await install(records, prefix, show_progress=False)


asyncio.run(main(*sys.argv[1:]))
os._exit(0)  # Rattler's own threads can crash an interpreter that is shutting down.
PYTHON
}

# Takes a folder's name under .tools, then conda-forge packages.
make_conda() {
  local installer stamp verb=create prefix=$root/.tools/$1
  shift
  stamp=$(echo "$@" | digest)
  if is_current "$prefix/.stamp" "$stamp"; then return; fi
  say "installing ${*%%==*} into .tools"
  if [[ -f $prefix/conda-meta/history ]]; then verb=install; fi
  if installer=$(type -P micromamba || type -P mamba || type -P conda); then
    "$installer" "$verb" -y -q -p "$prefix" --override-channels -c conda-forge "$@" >&2
  else
    install_with_rattler "$prefix" "$@" >&2
  fi
  echo "$stamp" >"$prefix/.stamp"
}
