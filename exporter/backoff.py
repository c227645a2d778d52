"""How long to wait before trying again."""

import random
from dataclasses import dataclass


@dataclass
class Backoff:
    first: float
    longest: float
    failures: int = 0  # set it to 0 after a success

    def next_delay(self) -> float:
        """Doubles up to `longest`, with jitter so that replicas and clusters do not retry in step."""
        self.failures += 1
        return min(self.first * 2.0 ** min(self.failures - 1, 30), self.longest) * random.uniform(0.75, 1)
