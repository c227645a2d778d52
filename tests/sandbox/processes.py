"""Child processes that cannot outlive the tests.

Each child leads a session, because Pulumi moves its plugins to process groups of their own. Run as a script, this
file is the reaper: it reads the children's ids from a pipe and ends their sessions when the pipe closes.
"""

import contextlib
import functools
import os
import signal
import subprocess
import sys
import time
from pathlib import Path


def _stat(pid):
    """The fields of /proc/PID/stat that follow the command's name."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
    except OSError:
        return None


def started_at(pid):
    """With its id, this tells a process from a later one that is given the same id."""
    stat = _stat(pid)
    return int(stat[19]) if stat else None


def is_running(pid, started):
    stat = _stat(pid)
    return bool(stat) and stat[0] != "Z" and int(stat[19]) == started


def _members(session):
    stats = {int(name): _stat(name) for name in os.listdir("/proc") if name.isdigit()}
    return [pid for pid, stat in stats.items() if stat and stat[0] != "Z" and int(stat[3]) == session]


def end_session(leader, started):
    for _ in range(500):
        if started_at(leader) not in (None, started) or not (members := _members(leader)):
            return
        for pid in members:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.01)


@functools.cache
def _reaper():
    command = [sys.executable, "-I", "-S", __file__]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    return subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, start_new_session=True, **quiet)


class Child(subprocess.Popen):
    """A Popen in its own session and process group. Unless detached, it and its descendants die with this process."""

    def __init__(self, argv, *, detached=False, **options):
        super().__init__([str(arg) for arg in argv], start_new_session=True, **options)
        self.started = started_at(self.pid)
        self._watched = not detached
        self._tell_reaper("watch")

    def end(self):
        end_session(self.pid, self.started)
        self.wait()
        self._tell_reaper("forget")
        self._watched = False

    def _tell_reaper(self, verb):
        if self._watched:
            _reaper().stdin.write(f"{verb} {self.pid} {self.started}\n".encode())


class Server:
    """Programs that run together and keep their data and logs in one folder."""

    def __init__(self, dir, detached=False):
        self.dir = Path(dir).resolve()
        self.dir.mkdir(parents=True, exist_ok=True)
        self.children = {}
        self._detached = detached

    def start(self):
        if not self.children:
            try:
                self._start()
            except BaseException:
                self.stop()
                raise
        return self

    def stop(self):
        while self.children:
            self.children.popitem()[1].end()

    def restart(self):
        self.stop()
        return self.start()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()

    def _launch(self, program, *args):
        with (self.dir / f"{program.name}.log").open("ab") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self.children[program.name] = Child(
                [program, *args], detached=self._detached, cwd=self.dir, env={"HOME": str(self.dir)}, **streams
            )

    def _wait_until(self, ready, seconds=90):
        deadline, error = time.monotonic() + seconds, None
        while time.monotonic() < deadline and all(child.poll() is None for child in self.children.values()):
            try:
                if ready():
                    return
            except OSError as caught:
                error = caught
            time.sleep(0.05)
        logs = (f"{log}:\n{log.read_text(errors='replace')[-2000:]}" for log in self.dir.glob("*.log"))
        raise RuntimeError(f"{type(self).__name__} did not start: {error}\n" + "\n".join(logs))


def _reap():
    watched = set()
    for line in sys.stdin:
        verb, pid, started = line.split()
        (watched.add if verb == "watch" else watched.discard)((int(pid), int(started)))
    for leader, started in watched:
        end_session(leader, started)


if __name__ == "__main__":
    _reap()
