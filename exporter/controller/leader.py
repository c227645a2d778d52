"""Elects one process with a Consul session, and keeps what one leader leaves for the next.

Consul frees the lock no sooner than TTL + LOCK_DELAY after a renewal. An engine is dead at most CERTAIN + SILENCE +
GRACE after it, even if this process is frozen or killed. So two leaders' engines never overlap. Only a holder
that is proved dead, with its engine, loses the lock sooner.
"""

import contextlib
import fcntl
import json
import logging
import math
import os
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import field, replace
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from exporter.consul.client import ConsulClient, ConsulConnection, KeyValue
from exporter.consul.reading import is_watched
from exporter.consul.transactions import SESSION_TTL_SECONDS, Write, commit
from exporter.controller.engine import Engine, Lock, StackLocked, Supervision
from exporter.errors import ExporterError
from exporter.frozen import frozen
from exporter.model.keys import owner_flags, watch_lock_key
from exporter.model.published import Published
from exporter.model.settings import Settings
from exporter.planner.result import Plan

MOST_ENGINES = 20
MOST_DELETIONS = 10_000  # keeps the value under Consul's limit
# An engine takes the stack's lock as it starts. Both times are of one host's clock, and the lock's is rounded down.
_LOCKING_SECONDS = (-2, 120)


class EngineRun(NamedTuple):
    host: str
    pid: int
    started: float

    def took(self, lock: Lock) -> bool:
        earliest, latest = _LOCKING_SECONDS
        is_timely = earliest <= lock.taken.timestamp() - self.started <= latest
        return (lock.host, lock.pid) == (self.host, self.pid) and is_timely


@frozen
class Handover:
    engines: tuple[EngineRun, ...] = ()  # the latest that may have taken the stack's lock
    deleted: Mapping[int, float] = field(default_factory=dict)  # when, by the object's flags
    held: bool = False  # then no deletion ages, or waiting would approve the rest

    def document(self, holder: str) -> dict[str, Any]:
        return {"holder": holder, "engines": self.engines, "deleted": self.deleted, "held": self.held}

    def with_engine(self, engine: EngineRun) -> "Handover":
        return replace(self, engines=(*self.engines, engine)[-MOST_ENGINES:])

    def explains(self, locks: Sequence[Lock]) -> bool:
        """Whether leaders' engines took every one of these. `pulumi cancel` removes them all."""
        return bool(locks) and all(any(engine.took(lock) for engine in self.engines) for lock in locks)

    def recently_deleted(self, now: float, window: float) -> dict[int, float]:
        return {flags: at for flags, at in self.deleted.items() if window and (self.held or now - at < window)}

    def after(self, plan: Plan, published: Published, now: float, window: float) -> "Handover":
        """Once `plan` is under way."""
        recent = self.recently_deleted(now, window)
        verdict = next((verdict for verdict in plan.verdicts if verdict.guard == "delete"), None)
        if not window or (verdict and verdict.approved and not plan.blocked_by("hold")):
            return replace(self, deleted={}, held=False)
        # An object that gains a key has come back, or has only moved. One that keeps its other keys still counts.
        returning = {plan.entries[change.key].flags for change in plan.changes if change.action == "create"}
        for change in plan.changes:
            if change.action == "delete" and not change.owner.startswith("Cluster/"):
                recent[published.entries[change.key].flags or owner_flags(change.owner)] = int(now)
        newest = sorted(recent.keys() - returning, key=lambda flags: (-recent[flags], flags))[:MOST_DELETIONS]
        return replace(self, deleted={flags: recent[flags] for flags in newest}, held=verdict is not None)


def parse_record(value: bytes) -> Handover:
    """Junk is an empty record, which clears no lock."""
    try:
        document = json.loads(value)
        engines = tuple(EngineRun(str(host), int(pid), float(at)) for host, pid, at in document["engines"])
        deleted = {int(flags): int(at) for flags, at in document["deleted"].items()}
        return Handover(engines, deleted, bool(document["held"]))
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError):
        return Handover()


log = logging.getLogger(__name__)

TTL_SECONDS = SESSION_TTL_SECONDS
LOCK_DELAY_SECONDS = 10
RENEW_SECONDS = 1
CERTAIN_SECONDS = 7
SILENCE_SECONDS = 7
GRACE_SECONDS = 2
RESIGN_SECONDS = 3


class Leadership(Supervision):
    silence_seconds = SILENCE_SECONDS
    grace_seconds = GRACE_SECONDS
    removes_torn_files = True

    def __init__(
        self,
        connect: Callable[[], ConsulConnection],
        settings: Settings,
        on_change: Callable[[], None],
        command: str = "watch",
    ) -> None:
        self._connect, self._on_change = connect, on_change
        self._key = watch_lock_key(settings.kv_prefix, settings.cluster_id)
        self._holder, self._command = f"{socket.gethostname()} (pid {os.getpid()})", command
        self._client = ConsulClient(connect(), retries=0)
        self._watched = command == "watch"  # The key keeps this for good, so that every run of the stack plans alike.
        self._session: str | None = None
        self._presence = Presence()
        self._certain_until = -math.inf
        self._answered = -math.inf
        self._failure: str | None = None
        self._resigned = threading.Event()
        self._writing = threading.RLock()
        self._thread = threading.Thread(target=self._run, name="leadership", daemon=True)
        self.candidate = False  # set by the main loop, and cleared only between updates
        self.record = Handover()
        self.term = 0  # counts the times that this replica was elected

    def start(self) -> None:
        self._thread.start()

    def resign(self, *, leave_nothing: bool = False) -> None:
        """Call it when no engine runs. Another replica can then take over at once."""
        if leave_nothing and not (self._watched or self.record.deleted or self.record.held):
            with self._writing, contextlib.suppress(ExporterError):
                lock, stored = self.held_lock(), self._client.get(self._key)
                self.candidate, self._certain_until = False, -math.inf
                commit(self._client, [Write(self._key, stored.modify_index if stored else 0)], lambda: lock)
        self._resigned.set()
        self._thread.join(RESIGN_SECONDS)

    @property
    def is_leader(self) -> bool:
        return time.monotonic() < self._certain_until

    @property
    def problem(self) -> str | None:
        is_silent = time.monotonic() - self._answered > TTL_SECONDS
        return self._failure or ("Consul is not answering" if is_silent else None)

    @property
    def failure(self) -> str | None:
        """Why the last attempt to renew the session or take the lock failed."""
        return self._failure

    def held_lock(self) -> tuple[str, str]:
        """The lock's key and the session that holds it."""
        if not (self.is_leader and (session := self._session)):
            raise ExporterError("this process is no longer the leader, so it writes nothing")
        return self._key, session

    def amend(self, change: Callable[[Handover], Handover]) -> None:
        with self._writing:
            if (record := change(self.record)) != self.record:
                self.save(record)

    def save(self, record: Handover) -> None:
        """Consul takes the write only from the session that holds the lock."""
        with self._writing:
            if not (self.is_leader and self._put("acquire", record)):
                raise ExporterError("this replica is no longer the leader, so it starts no update")
            self.record = record

    def starting(self, pid: int) -> None:
        self.amend(lambda record: record.with_engine(EngineRun(socket.gethostname(), pid, time.time())))

    def inherited_descriptors(self) -> tuple[int, ...]:
        return self._presence.descriptors

    def confirm(self) -> None:
        self.held_lock()

    def may_continue(self) -> bool:
        return self.is_leader

    def ended(self, pid: int, locked_out: bool) -> None:
        # Or a long wait for someone's lock would push a dead leader's engine out of the record.
        if locked_out:
            with contextlib.suppress(ExporterError):
                ours = (socket.gethostname(), pid)
                self.amend(lambda record: replace(record, engines=tuple(e for e in record.engines if e[:2] != ours)))

    def clear_dead_lock(self, engine: Engine, error: StackLocked) -> None:
        """Raises the error again unless every lock on the stack is of an earlier leader's engine."""
        if not self.record.explains(error.locks):
            raise error
        log.warning("removing the lock that a dead leader's engine left on %s", engine.stack)
        engine.write(["cancel", "--yes", "--stack", engine.stack])

    def _run(self) -> None:
        while not self._resigned.is_set():
            try:
                if self._failure:
                    self._client = ConsulClient(self._connect(), retries=0)
                self._campaign()
                self._failure, self._answered = None, time.monotonic()
            except Exception as error:  # whatever answered, this thread must go on
                problem = str(error) if isinstance(error, ExporterError) else f"cannot hold an election: {error!r}"
                if not self._failure:
                    log.warning("%s", problem)
                self._failure = problem
            self._resigned.wait(RENEW_SECONDS)
        with contextlib.suppress(ExporterError):
            if self.is_leader:
                self._release()
            if self._session:
                self._client.call("PUT", f"session/destroy/{self._session}")
            self._presence.withdraw()

    def _campaign(self) -> None:
        asked = time.monotonic()
        if not (self._session and self._client.call("PUT", f"session/renew/{self._session}")):
            self._certain_until, self._session = -math.inf, None
            self._session = self._new_session()
            self._presence.announce(self._session)
        with self._writing:
            stored = self._client.get(self._key)
            if stored and stored.session == self._session:
                return self._lead(asked) if self.candidate else self._release()
            self._certain_until = -math.inf
            if self.candidate and (not (stored and stored.session) or self._free_if_dead(stored, stored.session)):
                self._watched = self._watched or is_watched(stored)
                record = parse_record(stored.value) if stored else self.record
                if self._put("acquire", record):
                    self.record, self.term = record, self.term + 1
                    self._lead(asked)
        return None

    def _free_if_dead(self, lock: KeyValue, session: str) -> bool:
        """Ending the session would start its lock delay, so the lock is first released in its name."""
        if not is_known_dead(session):
            return False
        if not self._client.call("PUT", f"kv/{self._key}", {"release": session}, lock.value):
            return False
        log.info("the process that held the lock has died on this machine, so there is no need to wait for it")
        _forget_presence(session)
        with contextlib.suppress(ExporterError):  # It would expire by itself.
            self._client.call("PUT", f"session/destroy/{session}")
        return True

    def _lead(self, renewed: float) -> None:
        was_leader, self._certain_until = self.is_leader, renewed + CERTAIN_SECONDS
        if not was_leader:
            self._on_change()

    def _release(self) -> None:
        self._certain_until = -math.inf
        self._put("release", self.record)

    def _new_session(self) -> str:
        # With no checks, only the TTL ends it: trouble on the Consul agent's own node does not.
        body = {"Name": f"service-exporter {self._command} on {self._holder}", "Checks": [], "NodeChecks": []}
        body |= {"TTL": f"{TTL_SECONDS}s", "LockDelay": f"{LOCK_DELAY_SECONDS}s", "Behavior": "release"}
        return str(self._client.call("PUT", "session/create", body=body)["ID"])

    def _put(self, action: str, record: Handover) -> bool:
        if not (session := self._session):
            return False
        value = record.document(self._holder) | {"watched": self._watched}
        return bool(self._client.call("PUT", f"kv/{self._key}", {action: session}, value))


# Proof for another process on the same machine that a session's holder is dead. The holder keeps a file locked, which
# is named after its session. The kernel frees that lock only when the holder and whatever watches over its engine have
# ended. Unlike a process id, that also works across the containers of a pod.

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class Presence:
    """Without a folder to write to it proves nothing, and others wait for the session to expire."""

    def __init__(self) -> None:
        self._path: Path | None = None
        self.descriptors: tuple[int, ...] = ()  # a process that inherits these keeps the lock too

    def announce(self, session: str) -> None:
        """Call it before the session takes a lock. It replaces the session that was announced before."""
        with contextlib.suppress(OSError):
            self._path = (self._path or self._create()).rename(_path_of(session))

    def withdraw(self) -> None:
        if self._path:
            _remove(self._path)

    def _create(self) -> Path:
        descriptor, name = tempfile.mkstemp(prefix="service-exporter-")
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        os.write(descriptor, _machine())
        self.descriptors = (descriptor,)
        return Path(name)


def is_known_dead(session: str) -> bool:
    """A missing file proves nothing. Neither does another user's, nor one that another machine wrote."""
    try:
        with open(os.open(_path_of(session), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return os.fstat(file.fileno()).st_uid == os.geteuid() and file.read() == _machine()
    except OSError:
        return False


def _forget_presence(session: str) -> None:
    _remove(_path_of(session))


def _path_of(session: str) -> Path:
    return Path(tempfile.gettempdir(), f"service-exporter-{quote(session, safe='')}.lock")


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def _machine() -> bytes:
    return _BOOT_ID.read_bytes() if _BOOT_ID.exists() else socket.gethostname().encode()
