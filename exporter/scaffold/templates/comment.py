"""Keeps one comment on a pull or merge request up to date with each stack's report.

comment.py FOLDER                      posts the reports in the folder, on GitHub or on GitLab
comment.py --fold DIFF STATUS REPORT   adds what `pulumi preview` printed, and its exit status, to a report
"""

import json
import os
import re
import sys
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

MARKER = "<!-- service-exporter -->"
FOLD_MARKER = "\n\n<!-- pulumi preview -->\n"
MAX_BYTES = 65_000  # GitHub takes 65,536 characters.
MAX_DIFF_CHARACTERS = 30_000
PAGE_SIZE = 100
MOST_PAGES = 50


def folded(diff: str, status: int) -> str:
    """Tenants' text is in the diff, so the fence is longer than any run of backticks in it."""
    if len(diff) > MAX_DIFF_CHARACTERS:
        diff = diff[:MAX_DIFF_CHARACTERS] + "\n[The job's log has the rest.]"
    # GitLab runs a line that starts with a slash as a command.
    lines = (f" {line}" if line.startswith("/") else line for line in diff.strip().splitlines())
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", diff))])
    title = "<code>pulumi preview</code>" + (" failed" if status else "")
    return "\n".join([f"{FOLD_MARKER}<details><summary>{title}</summary>", "", fence, *lines, fence, "", "</details>"])


def add_fold(diff: Path, status: int, report: Path) -> None:
    """A stack that has no report stays without one, so that the comment says that it failed."""
    if text := _read(report):
        report.write_text(f"{text}{folded(_read(diff), status)}\n", encoding="utf-8")


def _read(file: Path) -> str:
    return file.read_text(encoding="utf-8", errors="replace").strip() if file.is_file() else ""


def read_report(folder: Path, stack: str) -> str:
    return _read(folder / f"{stack}.md") or f"### `{stack}`: failed; the job's log says why"


def compose(reports: list[str], run_url: str) -> str:
    """A report loses its diff, then all but its first line. A cut elsewhere could end a code span of tenants' text."""
    room = MAX_BYTES - len(run_url) - 300
    shown: dict[int, str] = {}
    headings = [report.partition("\n")[0] for report in reports]
    # Every heading before any detail, and in a huge fleet the quiet stacks last.
    order = sorted(range(len(reports)), key=lambda at: "no changes" in headings[at])
    for texts in (headings, [report.partition(FOLD_MARKER)[0] for report in reports], reports):
        for at in order:
            growth = len(texts[at].encode()) - (len(shown[at].encode()) if at in shown else -2)
            if growth <= room:
                shown[at] = texts[at]
                room -= growth
    cut = sum(shown.get(at) != report for at, report in enumerate(reports))
    footer = f"Left out to fit a comment: the details of {cut} of {len(reports)} stacks. " if cut else ""
    footer += f"[The run]({run_url}) has every report."
    return "\n\n".join([MARKER, *(shown[at] for at in order if at in shown), footer])


@dataclass(frozen=True)
class Discussion:
    """The comments of one pull or merge request."""

    url: str  # lists them, and takes a new one
    edit: tuple[str, str]  # the method that changes one, and its URL without the id
    token: str
    is_ours: Callable[[Any], bool]  # A person who quotes our comment copies its marker too.
    run_url: str
    remedy: str


def on_github() -> Discussion:
    env = os.environ
    issues = f"{env['GITHUB_API_URL']}/repos/{env['GITHUB_REPOSITORY']}/issues"
    return Discussion(
        url=f"{issues}/{int(env['PULL_REQUEST'])}/comments",
        edit=("PATCH", f"{issues}/comments"),
        token=env["GITHUB_TOKEN"],
        is_ours=lambda comment: (comment["user"] or {}).get("type") == "Bot",
        run_url=f"{env['GITHUB_SERVER_URL']}/{env['GITHUB_REPOSITORY']}/actions/runs/{env['GITHUB_RUN_ID']}",
        remedy="The job needs pull-requests: write.",
    )


def on_gitlab() -> Discussion:
    env = os.environ
    api, token = env["CI_API_V4_URL"], env.get("COMMENT_TOKEN", "")
    remedy = "Set COMMENT_TOKEN to an access token with the role Reporter and the scope api."
    notes = f"{api}/projects/{env['CI_PROJECT_ID']}/merge_requests/{env['CI_MERGE_REQUEST_IID']}/notes"
    us = call(token, remedy, "GET", f"{api}/user")["id"]
    return Discussion(
        notes, ("PUT", notes), token, lambda note: note["author"]["id"] == us, env["CI_PIPELINE_URL"], remedy
    )


def call(token: str, remedy: str, method: str, url: str, body: Any = None) -> Any:
    headers = {"Authorization": f"Bearer {token}", "Accept": "application/json", "Content-Type": "application/json"}
    request = urllib.request.Request(url, None if body is None else json.dumps(body).encode(), headers, method=method)
    try:
        with urllib.request.urlopen(request, timeout=30) as response:
            return json.load(response)
    except OSError as error:
        sys.exit(f"error: {method} {url} failed with {error}. {remedy}")


def find_comment(where: Discussion) -> int | None:
    for page in range(1, MOST_PAGES + 1):
        comments = call(where.token, where.remedy, "GET", f"{where.url}?per_page={PAGE_SIZE}&page={page}")
        for comment in comments:
            if where.is_ours(comment) and comment["body"].startswith(MARKER):
                return int(comment["id"])
        if len(comments) < PAGE_SIZE:
            break
    return None


def post(folder: Path) -> None:
    where = on_gitlab() if os.environ.get("GITLAB_CI") else on_github()
    body = {"body": compose([read_report(folder, stack) for stack in json.loads(os.environ["STACKS"])], where.run_url)}
    comment = find_comment(where)
    method, url = ("POST", where.url) if comment is None else (where.edit[0], f"{where.edit[1]}/{comment}")
    call(where.token, where.remedy, method, url, body)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--fold", diff, status, report]:
            add_fold(Path(diff), int(status), Path(report))
        case [folder]:
            post(Path(folder))
        case _:
            sys.exit(__doc__)
