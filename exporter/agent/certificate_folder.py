"""Follows the folder of --certificates, and reads each certificate's names and expiry."""

import time
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.x509.oid import NameOID

from exporter.targets.haproxy.certificates import Certificates, Stamp, find_certificates, key_name, stamp

ROTATION_SECONDS = 4


@dataclass(frozen=True)
class FolderCertificate:
    name: str
    files: tuple[Path, ...]  # the chain's, and the key's if that is another
    version: Stamp
    hosts: tuple[str, ...] = ()
    expires: datetime | None = None
    is_rsa: bool = True


class CertificateFolder:
    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._stamp: Stamp | None = None
        self._lost_at: float | None = None
        self._described: dict[str, FolderCertificate] = {}
        self.found = Certificates()

    @property
    def usable(self) -> list[FolderCertificate]:
        return [self._described[name] for name in self.found.names]

    def look(self) -> bool:
        """Whether it has changed."""
        now = stamp(self._path)
        if now == self._stamp:
            return False
        found = find_certificates(self._path)
        # A certificate and its key are seldom replaced in the same instant.
        if set(self.found.names) - set(found.names):
            self._lost_at = self._lost_at or time.monotonic()
            if time.monotonic() < self._lost_at + ROTATION_SECONDS:
                return False
        stamps = {each[0]: each for each in now}
        for name in found.names:
            assert found.folder
            parts = [each for each in dict.fromkeys([name, key_name(name)]) if each in stamps]
            files = tuple(found.folder / each for each in parts or [name])
            self._described[name] = _describe(name, files, tuple(stamps[each] for each in parts))
        self._stamp, self.found, self._lost_at = now, found, None
        return True


def _describe(name: str, files: tuple[Path, ...], version: Stamp) -> FolderCertificate:
    try:
        leaf = x509.load_pem_x509_certificate(files[0].read_bytes())
        # HAProxy serves a certificate for its common name as well as for its alternative names.
        hosts = [str(each.value) for each in leaf.subject.get_attributes_for_oid(NameOID.COMMON_NAME)]
        for each in leaf.extensions:
            if isinstance(each.value, x509.SubjectAlternativeName):
                hosts += each.value.get_values_for_type(x509.DNSName)
        is_rsa = isinstance(leaf.public_key(), rsa.RSAPublicKey)
    except (OSError, ValueError, UnsupportedAlgorithm, x509.InvalidVersion, x509.DuplicateExtension):
        return FolderCertificate(name, files, version)  # OpenSSL has accepted it, so it is served all the same.
    names = tuple(dict.fromkeys(host.lower() for host in hosts))
    return FolderCertificate(name, files, version, names, leaf.not_valid_after_utc, is_rsa)
