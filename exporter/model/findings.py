"""What the planner has to say about an object."""

from dataclasses import dataclass
from typing import Literal

_QUOTED_LENGTH = 120


@dataclass(frozen=True, order=True)
class Finding:
    severity: Literal["error", "warning"]
    object: str
    message: str
    file: str = ""
    line: int = 0
    rival: str = ""  # the owner in this cluster that has what `object` asks for

    def __str__(self) -> str:
        place = f" ({self.file}:{self.line})" if self.file else ""
        return f"{self.object}{place}: {self.message}"


class Broken(Exception):
    """An object cannot be published as it stands. It keeps what it last published."""

    def __init__(self, *reasons: str) -> None:
        super().__init__("; ".join(reasons))
        self.reasons = reasons


class Pending(Exception):
    """A manifest is right, but the API server has yet to assign its node port."""


class Findings:
    """Collects findings, each once."""

    def __init__(self) -> None:
        self.found: set[Finding] = set()

    def error(self, owner: str, *messages: str, rival: str = "") -> None:
        self.found.update(Finding("error", owner, message, rival=rival) for message in messages)

    def warn(self, owner: str, *messages: str) -> None:
        self.found.update(Finding("warning", owner, message) for message in messages)


def quoted(text: str) -> str:
    """A tenant's text, short and on one line."""
    return repr(text) if len(text) <= _QUOTED_LENGTH else f"{text[:_QUOTED_LENGTH]!r}..."
