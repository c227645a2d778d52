"""Elects one process with a Consul session, and lets the engine run only while that is certain to hold.

Consul frees the lock no sooner than TTL + LOCK_DELAY after a renewal. An engine is dead at most CERTAIN + SILENCE +
GRACE after it, even if this process is frozen or killed. So two leaders' engines never overlap.
"""

import contextlib
import logging
import math
import os
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import replace

from exporter.consul.client import ConsulClient
from exporter.consul.connection import ConsulConnection
from exporter.consul.transactions import delete_if_unchanged, require_session, transact
from exporter.errors import ExporterError
from exporter.model.keys import watch_lock_key
from exporter.model.settings import Settings
from exporter.sync.engine import Engine, StackLocked, Supervision
from exporter.sync.handover import EngineRun, Handover, parse_record

log = logging.getLogger(__name__)

TTL_SECONDS = 10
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
        self._session: str | None = None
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
        if leave_nothing and not (self.record.deleted or self.record.held or self.record.unrecorded_since):
            with self._writing, contextlib.suppress(ExporterError):
                fence, found = require_session(*self.held_lock()), self._client.get(self._key)
                self.candidate, self._certain_until = False, -math.inf
                transact(self._client, [fence, delete_if_unchanged(self._key, found.modify_index if found else 0)])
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

    def _campaign(self) -> None:
        asked = time.monotonic()
        if not (self._session and self._client.call("PUT", f"session/renew/{self._session}")):
            self._certain_until, self._session = -math.inf, None
            self._session = self._new_session()
        with self._writing:
            found = self._client.get(self._key)
            if found and found.session == self._session:
                return self._lead(asked) if self.candidate else self._release()
            self._certain_until = -math.inf
            if self.candidate and not (found and found.session):
                record = parse_record(found.value) if found else self.record
                if self._put("acquire", record):
                    self.record, self.term = record, self.term + 1
                    self._lead(asked)
        return None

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
        return bool(self._client.call("PUT", f"kv/{self._key}", {action: session}, record.document(self._holder)))
