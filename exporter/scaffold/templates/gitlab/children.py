"""Writes the child pipelines, since GitLab cannot compute a matrix. Usage: children.py FOLDER < STACKS.json"""

import json
import os
import sys
from pathlib import Path
from typing import Any


def child(name: str, stacks: list[str]) -> dict[str, Any]:
    always = {"workflow": {"rules": [{"when": "always"}]}}
    if not stacks:  # GitLab refuses a pipeline without a job.
        return always | {"nothing": {"script": ["echo Every stack runs inside its own cluster."]}}
    includes = [{"local": ".gitlab/setup.yml"}, {"local": f".gitlab/{name}.yml"}]
    return always | {"include": includes, ".each-stack": {"parallel": {"matrix": [{"STACK": stacks}]}}}


def main() -> None:
    stacks, only = json.load(sys.stdin), os.environ.get("ONLY_STACK")
    if only and only not in stacks:
        sys.exit(f"error: no stack has the name in ONLY_STACK; use one of {', '.join(stacks)}")
    skipped = os.environ.get("IN_CLUSTER_STACKS", "").replace(",", " ").split()
    published = [only] if only else [stack for stack in stacks if stack not in skipped]
    for name, chosen in (("preview", stacks), ("up", published), ("render", stacks)):
        Path(sys.argv[1], f"{name}.yml").write_text(json.dumps(child(name, chosen)))


if __name__ == "__main__":
    main()
