"""Keeps the mirror of Consul current. It lists the keys only after a write that was not this process's own."""

import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager

from exporter.consul.client import ConsulClient
from exporter.consul.connection import ConsulConnection
from exporter.consul.follower import ConsulFollower, Reading
from exporter.consul.reading import instances_of
from exporter.model.published import Instance
from exporter.sync.mirror import ConsulMirror
from exporter.watch.approval import approval_key

LIST_SECONDS = 1  # between lists, so that a busy fleet does not cost one for each write
VERIFY_SECONDS = 10  # a write of our own can hide one that came just before it, so the keys are listed after this long


class ConsulChanges:
    def __init__(
        self,
        connect: Callable[[], ConsulConnection],
        mirror: ConsulMirror,
        writing: AbstractContextManager[object],
        on_change: Callable[[], None],
    ) -> None:
        """`writing` is held from the start of each of our own writes until the mirror knows of it."""
        self._mirror, self._writing, self._on_change = mirror, writing, on_change
        self._listed_at, self._verify_at = -math.inf, math.inf
        self._keys = ConsulFollower(connect, self._read, lambda _: on_change(), pause=0)
        self._catalog = ConsulFollower(connect, instances_of(mirror.settings.cluster_id), self._saw, LIST_SECONDS)
        self._keys.start()
        if mirror.settings.catalog:
            self._catalog.start()

    def stop(self) -> None:
        self._keys.stop()
        self._catalog.stop()

    @property
    def problem(self) -> str | None:
        return self._keys.problem or (self._catalog.problem if self._mirror.settings.catalog else None)

    def _saw(self, reading: Reading[Instance]) -> None:
        self._mirror.saw_instances(reading.entries)
        self._on_change()

    def _read(self, client: ConsulClient, before: Reading[None] | None, wait: float) -> Reading[None]:
        mirror = self._mirror
        if before and wait:
            index = mirror.prefix_index(client, before.index, max(min(wait, self._verify_at - time.monotonic()), 0.01))
            with self._writing:
                is_ours = index in mirror.own_indexes
            if index == mirror.index:
                self._verify_at = math.inf
            elif is_ours:
                self._verify_at = min(self._verify_at, time.monotonic() + VERIFY_SECONDS)
            if (is_ours or index == mirror.index) and time.monotonic() < self._verify_at:
                return Reading({}, index)
            time.sleep(max(self._listed_at + LIST_SECONDS - time.monotonic(), 0))
        published, approval = mirror.published, mirror.get(key := approval_key(mirror.settings))
        mirror.reload(client, whole=not wait)
        self._listed_at, self._verify_at = time.monotonic(), math.inf
        matters = mirror.published is not published or mirror.get(key) != approval
        return Reading({}, mirror.index, frozenset({mirror.settings.kv_prefix} if matters else ()))
