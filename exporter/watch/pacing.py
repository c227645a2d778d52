"""When to start an update, after a burst of changes."""

import threading
import time
from dataclasses import dataclass

QUIET_STEP_SECONDS = 0.1
LONGEST_QUIET_SECONDS = 1
LONGEST_BATCH_SECONDS = 10


@dataclass(frozen=True)
class Batch:
    first: float
    last: float
    count: int = 1
    least_quiet: float = 0

    @property
    def due(self) -> float:
        """A lone change is acted on almost at once. The more there are, the longer a pause must be to end the burst."""
        quiet = max(min(QUIET_STEP_SECONDS * self.count, LONGEST_QUIET_SECONDS), self.least_quiet)
        return min(self.last + quiet, self.first + LONGEST_BATCH_SECONDS)


class Changes:
    """Any thread reports a change, and the main loop takes them in batches."""

    def __init__(self, least_quiet: float = 0) -> None:
        self._least_quiet = least_quiet
        self._arrived = threading.Condition()
        self._batch: Batch | None = None

    def report(self) -> None:
        with self._arrived:
            now, batch = time.monotonic(), self._batch
            first, count = (batch.first, batch.count + 1) if batch else (now, 1)
            self._batch = Batch(first, now, count, self._least_quiet)
            self._arrived.notify()

    def take(self, seconds: float) -> bool:
        """Waits at most that long for a batch to be due."""
        deadline = time.monotonic() + seconds
        with self._arrived:
            while True:
                now = time.monotonic()
                if self._batch and self._batch.due <= now:
                    self._batch = None
                    return True
                if now >= deadline:
                    return False
                self._arrived.wait(min(self._batch.due if self._batch else deadline, deadline) - now)
