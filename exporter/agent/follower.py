"""Follows a Consul prefix with blocking queries."""

import logging
import random
import threading
import time
from collections.abc import Callable

from exporter.consul.client import ConsulClient, KeyListing
from exporter.consul.connection import ConsulConnection
from exporter.errors import ExporterError

log = logging.getLogger(__name__)

WAIT_SECONDS = 30
PAUSE_SECONDS = 0.02  # between queries, so that a burst of writes does not cost a listing each
MAX_RETRY_SECONDS = 5


def values_of(listing: KeyListing) -> dict[str, str]:
    return {entry.key: entry.value.decode(errors="replace") for entry in listing.entries}


class Follower:
    """`values` is the latest whole listing, or None before the first. A failed read never changes it."""

    def __init__(self, connect: Callable[[], ConsulConnection], prefix: str, on_change: Callable[[], None]) -> None:
        self._connect, self._prefix, self._on_change = connect, prefix, on_change
        self.values: dict[str, str] | None = None
        self.problem: str | None = "Consul has not answered yet"
        self.answered_at = 0.0

    def start(self) -> None:
        threading.Thread(target=self._follow, name="consul", daemon=True).start()

    def _follow(self) -> None:
        client, index, delay = None, 0, 0.2
        while True:
            try:
                # Connecting anew reads a rotated token or certificate.
                client = client or ConsulClient(self._connect(), retries=0)
                listing = client.list(self._prefix, index, WAIT_SECONDS if index else 0)
            except Exception as error:  # whatever answered, this thread must go on
                self._failed(str(error) if isinstance(error, ExporterError) else f"cannot read Consul: {error!r}")
                # Consul may come back with a lower index, and a query for the old one would block.
                client, index = None, 0
                time.sleep(delay * random.uniform(0.5, 1))
                delay = min(delay * 2, MAX_RETRY_SECONDS)
                continue
            if self.problem:
                log.info("following %s in Consul at %s", self._prefix, client.connection.url)
            index, delay = max(listing.index, 1), 0.2
            self.problem, self.answered_at = None, time.time()
            if (values := values_of(listing)) != self.values:
                self.values = values
                self._on_change()
            time.sleep(PAUSE_SECONDS)

    def _failed(self, problem: str) -> None:
        if problem != self.problem:
            log.warning("%s", problem)
        self.problem = problem
