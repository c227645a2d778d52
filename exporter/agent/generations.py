"""The agent's folder: a generation of files for each configuration, `current` linked to one, and what is served."""

import fcntl
import hashlib
import logging
import os
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import field
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from exporter.agent.last_good import History, Selection
from exporter.agent.runtime_api import serving_pid
from exporter.agent.tls import SecretInUse
from exporter.errors import ExporterError
from exporter.frozen import frozen
from exporter.haproxy.reader import Reader
from exporter.model.codec import UnreadableDocument

log = logging.getLogger(__name__)


@frozen
class Saved:
    """Enough to serve again without Consul."""

    choice: Selection = field(default_factory=Selection)
    templates: dict[str, str] = field(default_factory=dict)
    sockets: list[tuple[str, int]] = field(default_factory=list)
    secrets: dict[str, SecretInUse] = field(default_factory=dict)  # by host. The keys are in their own files.
    history: History = field(default_factory=History)
    gateway_secrets: dict[str, str] = field(default_factory=dict)  # the digest of each, by label


_SAVED = TypeAdapter(Saved)


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.current = self.path / "current"
        self._generations = self.path / "generations"
        self._saved: Saved | None = None
        try:
            self._generations.mkdir(parents=True, exist_ok=True)
            self._lock = _lock(self.path)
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


def _lock(folder: Path) -> int:
    handle = os.open(folder / "lock", os.O_CREAT | os.O_RDWR, 0o600)
    try:
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(handle)
        raise ExporterError(f"another agent is using {folder}; stop it, or give another --dir") from None
    return handle


def _write(path: Path, data: bytes) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def default_folder(name: str, consul_url: str, kv_prefix: str, supervised: bool) -> Path:
    """In the user's state folder if that can be written, and else a temporary one, which moves there once it can."""
    digest = hashlib.sha256(f"{os.getuid()} {consul_url} {kv_prefix}".encode()).hexdigest()[:10]
    temporary = Path(tempfile.gettempdir(), f"service-exporter-{name}-{digest}")
    try:
        lasting = _state_home() / "service-exporter" / f"{name}-{digest}"
        lasting.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not lasting.exists() and temporary.is_dir() and not temporary.is_symlink() and _is_ours(temporary):
            # The programs of a killed agent can be taken over only where they run.
            if supervised and serving_pid(temporary):
                return temporary
            _move(temporary, lasting)
        return _private(lasting)
    except (OSError, RuntimeError) as error:
        log.warning("%s is used, which may not outlast a reboot: %s; give a folder with --dir", temporary, error)
    try:
        return _private(temporary)
    except OSError as error:
        raise ExporterError(f"cannot make {temporary}: {error.strerror}; give a writable folder with --dir") from None


def _state_home() -> Path:
    given = Path(os.environ.get("XDG_STATE_HOME", ""))
    return given if given.is_absolute() else Path.home() / ".local/state"


def _is_ours(path: Path) -> bool:
    return path.lstat().st_uid == os.getuid()


def _private(path: Path) -> Path:
    path.mkdir(mode=0o700, exist_ok=True)
    if not _is_ours(path):
        raise ExporterError(f"{path} belongs to another user; give a folder with --dir")
    return path


def _move(old: Path, new: Path) -> None:
    """The new folder appears whole or not at all. A link stays behind, since the files name the old path."""
    lock = _lock(old)
    try:
        copy = new.with_name(f"{new.name}.new")
        shutil.rmtree(copy, ignore_errors=True)
        _private(copy)
        no_files = shutil.ignore_patterns("*.sock", "*.pipe")
        shutil.copytree(old, copy, symlinks=True, dirs_exist_ok=True, ignore=no_files, copy_function=_copy)
        copy.rename(new)
        with suppress(OSError):
            shutil.rmtree(old)
            old.symlink_to(new)
    finally:
        os.close(lock)
    log.info("moved %s to %s", old, new)


def _copy(old: str, new: str) -> None:
    _write(Path(new), Path(old).read_bytes())
    shutil.copymode(old, new)
