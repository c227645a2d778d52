"""Bounded waits."""

import time


def wait_for(condition, seconds=90, explain=lambda: "", pause=0.05):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s\n{explain()}"
        time.sleep(pause)
    return result
