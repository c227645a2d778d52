"""Tunes Python's garbage collector, which by default takes a sixth of a large run and frees next to nothing."""

import atexit
import gc

_USUAL = gc.get_threshold()
SELDOM = 100_000
HARDLY_EVER = 2_000_000  # for a command that reads one cluster and ends


def collect_less(allocations_between_collections: int = SELDOM) -> None:
    gc.set_threshold(allocations_between_collections)
    atexit.register(gc.freeze)  # or the interpreter would search everything for cycles as it exits


def collect_as_usual() -> None:
    gc.set_threshold(*_USUAL)
