"""Runs the procedures of the manual as they are written, while requests go through HAProxy."""

import contextlib
import re
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from tests.sandbox import ROOT


def steps(heading, language="sh", page="operating"):
    """The code blocks under a heading of the page, in order."""
    text = (ROOT / f"docs/{page}.md").read_text()
    (section,) = re.findall(rf"^#+ {re.escape(heading)}\n(.*?)(?=^#+ |\Z)", text, re.MULTILINE | re.DOTALL)
    return re.findall(rf"^ *```{language}\n(.*?)^ *```$", section, re.MULTILINE | re.DOTALL)


def run_step(stack, step, check=True, env=None):
    """In the stack's project, with its cluster as the current context."""
    return stack._run(["bash", "-euo", "pipefail", "-c", step], check, env)


@contextlib.contextmanager
def requests_to(live, host, **options):
    """Counts who answers, for as long as the block runs."""
    answers, done = Counter(), threading.Event()

    def ask():
        for _ in range(20_000):
            if done.wait(0.03):
                return
            answers.update(live.count(1, host, **options))

    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(ask)
        try:
            yield answers
        finally:
            done.set()
    asking.result()
