"""The agent's folder: a generation of files for each configuration, `current` linked to one, and what is served."""

import fcntl
import hashlib
import logging
import os
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from exporter.agent.last_good import Selection
from exporter.agent.rewind import History
from exporter.agent.tls import SecretInUse
from exporter.errors import ExporterError
from exporter.model.routes import UnreadableDocument
from exporter.targets.haproxy.reader import Reader

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Saved:
    """Enough to serve again without Consul."""

    choice: Selection = field(default_factory=Selection)
    templates: dict[str, str] = field(default_factory=dict)
    sockets: list[tuple[str, int]] = field(default_factory=list)
    secrets: dict[str, SecretInUse] = field(default_factory=dict)  # by host. The keys are in their own files.
    history: History = field(default_factory=History)


_SAVED = TypeAdapter(Saved)


def default_folder(name: str, consul_url: str, kv_prefix: str) -> Path:
    digest = hashlib.sha256(f"{os.getuid()} {consul_url} {kv_prefix}".encode()).hexdigest()[:10]
    path = Path(tempfile.gettempdir(), f"service-exporter-{name}-{digest}")
    try:
        path.mkdir(mode=0o700, exist_ok=True)
        ours = path.lstat().st_uid == os.getuid()
    except OSError as error:
        raise ExporterError(f"cannot make {path}: {error.strerror}; give a writable folder with --dir") from None
    if not ours:
        raise ExporterError(f"{path} belongs to another user; give a folder with --dir")
    return path


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.current = self.path / "current"
        self._generations = self.path / "generations"
        self._saved: Saved | None = None
        try:
            self._generations.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(self.path / "lock", os.O_CREAT | os.O_RDWR, 0o600)
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ExporterError(f"another agent is using {self.path}; stop it, or give another --dir") from None
        except OSError as error:
            raise ExporterError(f"cannot use {self.path}: {error.strerror}; give a writable --dir") from None
        if self.current.exists() and not self.current.is_symlink():
            raise ExporterError(f"{self.current} is not the agent's own link; move it away, or give another --dir")

    def stage(self, files: Mapping[str, str]) -> Path:
        """Writes a new generation, and removes all others but the current one."""
        current = self.current.resolve()
        for old in self._generations.glob("files-*"):
            if old.resolve() != current:
                shutil.rmtree(old, ignore_errors=True)
        generation = Path(tempfile.mkdtemp(prefix="files-", dir=self._generations))
        generation.chmod(0o755)
        for name, text in files.items():
            _write(generation / name, text.encode())
        return generation

    def activate(self, generation: Path) -> None:
        """One rename swaps the configuration and its maps together."""
        if self.current.resolve() == generation.resolve():
            return  # A full disk may have no room even for a link.
        link = self.path / "current.new"
        link.unlink(missing_ok=True)
        link.symlink_to(generation.relative_to(self.path))
        link.replace(self.current)

    def replace(self, name: str, data: bytes) -> None:
        _write(self.path / f"{name}.new", data)
        (self.path / f"{name}.new").replace(self.path / name)

    def save(self, saved: Saved) -> None:
        if saved != self._saved:
            self.replace("state.json", _SAVED.dump_json(saved))
            self._saved = saved

    def load(self, reader: Reader) -> Saved:
        file = self.path / "state.json"
        try:
            saved = _SAVED.validate_json(file.read_bytes())
        except FileNotFoundError:
            return Saved()
        except (OSError, ValidationError):
            log.warning("%s cannot be read, so it is ignored", file)
            return Saved()
        for key, value in saved.choice.values.items():
            if not reader.place(key) or isinstance(reader.decode(key, value), UnreadableDocument):
                log.warning("%s is of another balancer or release, so it is ignored", file)
                return Saved()
        return saved


def _write(path: Path, data: bytes) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
