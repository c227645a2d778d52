"""The private folder in which HAProxy finds unsealed certificates.

A certificate's file is named by its digest and never changes, so the last good one is never overwritten. Each line of
HAProxy's list names a link to it, because the runtime API tells lines apart by their file.
"""

import hashlib
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from exporter.agent.unsealing import Unsealed, parse_pair
from exporter.errors import ExporterError

SECRETS_FOLDER = "certificates"


def check_secrets_folder(folder: Path) -> None:
    if not re.fullmatch(r"[-\w./@+=]+", str(folder), re.ASCII):
        raise ExporterError(
            f"--private-key: HAProxy's list of certificates cannot name files under {str(folder)!r}; "
            "give a --dir of letters, digits, '-', '_' and '.'"
        )


class SecretFiles:
    def __init__(self, folder: Path) -> None:
        self._folder = folder / SECRETS_FOLDER
        self._present: set[str] = set()

    def store(self, certificate: Unsealed) -> None:
        if (name := f"{certificate.digest}.pem") in self._present:
            return
        self._folder.mkdir(mode=0o700, exist_ok=True)
        if not (self._folder / name).exists():
            new = self._folder / "new"
            with open(new, "w", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                file.write(certificate.pem)
                file.flush()
                os.fsync(file.fileno())
            new.replace(self._folder / name)
        self._present.add(name)

    def read(self, digest: str) -> Unsealed | None:
        try:
            return parse_pair((self._folder / f"{digest}.pem").read_text())
        except (OSError, UnicodeError, ExporterError):
            return None

    def link(self, digest: str, filters: Sequence[str]) -> str:
        name = f"{digest}-{hashlib.sha256(' '.join(filters).encode()).hexdigest()[:16]}.pem"
        if name not in self._present:
            if not (self._folder / name).is_symlink():
                (self._folder / name).symlink_to(f"{digest}.pem")
            self._present.add(name)
        return f"{self._folder}/{name}"

    def keep_only(self, links: Collection[str]) -> None:
        """A key that nothing serves does not stay on the disk."""
        names = {os.path.basename(link) for link in links}
        names |= {f"{name.partition('-')[0]}.pem" for name in names}
        for name in set(os.listdir(self._folder)) - names if self._folder.exists() else ():
            (self._folder / name).unlink()
        self._present &= names
