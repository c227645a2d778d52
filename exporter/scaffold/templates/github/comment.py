"""Keeps one comment on a pull request up to date with each stack's report. Usage: comment.py FOLDER"""

import json
import os
import sys
import urllib.request
from pathlib import Path
from typing import Any

MARKER = "<!-- service-exporter -->"
MAX_BYTES = 65_000  # GitHub takes 65,536 characters.
PAGE_SIZE = 100
MOST_PAGES = 50


def read_report(folder: Path, stack: str) -> str:
    file = folder / f"{stack}.md"
    text = file.read_text(encoding="utf-8").strip() if file.is_file() else ""
    return text or f"### `{stack}`: failed; the job's log says why"


def compose(reports: list[str], run_url: str) -> str:
    """A report is shown whole or as its first line, since cutting one could end a code span around tenants' text."""
    room = MAX_BYTES - len(run_url) - 300
    shown: dict[int, str] = {}
    headings = [report.partition("\n")[0] for report in reports]
    # Every heading before any detail, and in a huge fleet the quiet stacks last.
    order = sorted(range(len(reports)), key=lambda at: "no changes" in headings[at])
    for texts in (headings, reports):
        for at in order:
            growth = len(texts[at].encode()) - (len(shown[at].encode()) if at in shown else -2)
            if growth <= room:
                shown[at] = texts[at]
                room -= growth
    cut = sum(shown.get(at) != report for at, report in enumerate(reports))
    footer = f"Left out to fit a comment: the details of {cut} of {len(reports)} stacks. " if cut else ""
    footer += f"[The run]({run_url}) has every report."
    return "\n\n".join([MARKER, *(shown[at] for at in order if at in shown), footer])


def call(method: str, path: str, body: Any = None) -> Any:
    request = urllib.request.Request(
        f"{os.environ['GITHUB_API_URL']}/repos/{os.environ['GITHUB_REPOSITORY']}/{path}",
        data=None if body is None else json.dumps(body).encode(),
        method=method,
        headers={
            "Authorization": f"Bearer {os.environ['GITHUB_TOKEN']}",
            "Accept": "application/vnd.github+json",
            "Content-Type": "application/json",
        },
    )
    try:
        with urllib.request.urlopen(request, timeout=30) as response:
            return json.load(response)
    except OSError as error:
        sys.exit(f"error: GitHub answered {method} {path} with {error}. The job needs pull-requests: write.")


def find_comment(pull_request: int) -> int | None:
    for page in range(1, MOST_PAGES + 1):
        comments = call("GET", f"issues/{pull_request}/comments?per_page={PAGE_SIZE}&page={page}")
        for comment in comments:
            # A person who quotes the comment copies its marker too.
            if (comment["user"] or {}).get("type") == "Bot" and comment["body"].startswith(MARKER):
                return int(comment["id"])
        if len(comments) < PAGE_SIZE:
            break
    return None


def main() -> None:
    env = os.environ
    reports = [read_report(Path(sys.argv[1]), stack) for stack in json.loads(env["STACKS"])]
    run_url = f"{env['GITHUB_SERVER_URL']}/{env['GITHUB_REPOSITORY']}/actions/runs/{env['GITHUB_RUN_ID']}"
    body = {"body": compose(reports, run_url)}
    pull_request = int(env["PULL_REQUEST"])
    if (comment := find_comment(pull_request)) is not None:
        call("PATCH", f"issues/comments/{comment}", body)
    else:
        call("POST", f"issues/{pull_request}/comments", body)


if __name__ == "__main__":
    main()
