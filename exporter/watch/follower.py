"""Notices changes in Consul with blocking queries. It only wakes the loop, which reads for itself."""

import logging
import threading
import time
from collections.abc import Callable

from exporter.consul.client import ConsulClient
from exporter.consul.connection import ConsulConnection
from exporter.errors import ExporterError
from exporter.model.keys import belongs_to_cluster, leader_key, marker_key
from exporter.model.settings import Settings
from exporter.plan.records import catalog
from exporter.watch.approval import approval_key
from exporter.watch.pacing import Backoff

log = logging.getLogger(__name__)

WAIT_SECONDS = 30
PAUSE_SECONDS = 1  # between queries, so that a busy fleet does not cost a listing for each write
LONGEST_RETRY_SECONDS = 5

# Blocks until Consul is past the index. Gives the new index, and a hash of what matters to this cluster.
Poll = Callable[[ConsulClient, Settings, int], tuple[int, int]]


def poll_keys(client: ConsulClient, settings: Settings, index: int) -> tuple[int, int]:
    prefix, cluster_id = settings.kv_prefix, settings.cluster_id
    others = (f"{prefix}/balancers/", marker_key(prefix, ""), leader_key(prefix, cluster_id), approval_key(settings))
    listing = client.list(f"{prefix}/", index, WAIT_SECONDS if index else 0)
    found = (e for e in listing.entries if e.key.startswith(others) or belongs_to_cluster(prefix, cluster_id, e.key))
    return listing.index, hash(tuple(found))


def poll_catalog(client: ConsulClient, settings: Settings, index: int) -> tuple[int, int]:
    query = {"index": str(index), "wait": f"{WAIT_SECONDS}s"}
    response = client.send("GET", f"catalog/node/{catalog.node_name(settings.cluster_id)}", query, wait=WAIT_SECONDS)
    if response.status != 200:
        raise ExporterError(f"Consul answered a read of its catalog with {response.status}; check that it has a leader")
    return int(response.headers["X-Consul-Index"]), hash(response.data)


class Follower:
    def __init__(
        self, connect: Callable[[], ConsulConnection], settings: Settings, poll: Poll, on_change: Callable[[], None]
    ) -> None:
        self._connect, self._settings, self._poll, self._on_change = connect, settings, poll, on_change
        self.problem: str | None = "Consul has not answered yet"
        threading.Thread(target=self._run, name=poll.__name__, daemon=True).start()

    def _run(self) -> None:
        backoff = Backoff(0.25, LONGEST_RETRY_SECONDS)
        while True:
            # Anew after a failure: a token may have been rotated, and Consul may come back with a lower index.
            index, seen = 0, None
            try:
                client = ConsulClient(self._connect(), retries=0)
                while True:
                    index, now = self._poll(client, self._settings, index)
                    index, self.problem, backoff.failures = max(index, 1), None, 0
                    if now != seen:
                        seen = now
                        self._on_change()
                    time.sleep(PAUSE_SECONDS)
            except Exception as error:  # whatever answered, this thread must go on
                self.problem = str(error) if isinstance(error, ExporterError) else f"cannot read Consul: {error!r}"
                if not backoff.failures:
                    log.warning("%s", self.problem)
            time.sleep(backoff.next_delay())
