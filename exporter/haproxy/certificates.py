"""Finds the usable certificates in a folder. HAProxy reads them where they are, so no key is ever copied."""

import os
import re
import ssl
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from cryptography import x509
from cryptography.x509.oid import NameOID

from exporter.frozen import frozen

_DEPTH = 3
# HAProxy's list of certificates has no quoting.
_PLAIN_NAME = re.compile(r"[A-Za-z0-9_*][-A-Za-z0-9_.*@+=/]*")
_DEFAULT_NAMES = ("default.pem", "default.crt", "default/tls.crt")

Stamp = tuple[tuple[str, int, int, int], ...]


@frozen
class Certificates:
    folder: Path | None = None
    names: tuple[str, ...] = ()  # relative to the folder, the default one first
    warnings: tuple[str, ...] = ()
    sealed_files: frozenset[tuple[str, str]] = frozenset()  # for Gateways: the file of each sealed text
    default_hosts: tuple[str, ...] = ()  # the names in the default one

    @property
    def has_default(self) -> bool:
        return any(name in _DEFAULT_NAMES for name in self.names[:1])

    def without(self, name: str, reason: str) -> "Certificates":
        names = tuple(other for other in self.names if other != name)
        warnings = (*self.warnings, f"certificate {name!r} is left out: {reason}")
        hosts = self.default_hosts if names[:1] == self.names[:1] else ()
        return replace(self, names=names, warnings=warnings, default_hosts=hosts)


def stamp(folder: Path | None) -> Stamp:
    """Changes when any file does, also when a Secret's mount swaps its links."""
    return tuple(_walk(folder, "", _DEPTH)) if folder else ()


def find_certificates(folder: Path | None) -> Certificates:
    if folder is None:
        return Certificates()
    if not os.path.isdir(folder):  # It may yet be mounted.
        return Certificates(folder.absolute(), warnings=(f"--certificates {folder} is not a folder; correct the path",))
    files = {name for name, *_ in stamp(folder)}
    candidates = [name for name in files if name.endswith((".pem", ".crt")) and Path(name).name != "ca.crt"]
    certificates = Certificates(
        folder.absolute(), tuple(sorted(candidates, key=lambda name: (name not in _DEFAULT_NAMES, name)))
    )
    for name in certificates.names:
        if problem := _problem(folder, name, key_name(name) if key_name(name) in files else name):
            certificates = certificates.without(name, problem)
    if certificates.has_default:
        # OpenSSL has accepted it, so it is served even if its names cannot be read.
        with suppress(OSError, ValueError, x509.InvalidVersion, x509.DuplicateExtension):
            leaf = x509.load_pem_x509_certificate((folder / certificates.names[0]).read_bytes())
            return replace(certificates, default_hosts=hosts_of(leaf))
    return certificates


def hosts_of(leaf: x509.Certificate) -> tuple[str, ...]:
    """HAProxy serves a certificate for its common name as well as for its alternative names."""
    hosts = [str(attribute.value) for attribute in leaf.subject.get_attributes_for_oid(NameOID.COMMON_NAME)]
    for extension in leaf.extensions:
        if isinstance(extension.value, x509.SubjectAlternativeName):
            hosts += extension.value.get_values_for_type(x509.DNSName)
    return tuple(dict.fromkeys(host.lower() for host in hosts))


def key_name(name: str) -> str:
    """Where a certificate's key is, unless it is in the same file."""
    return f"{name.removesuffix('.crt')}.key" if name.endswith(".crt") else name


def _problem(folder: Path, name: str, key: str) -> str | None:
    if not _PLAIN_NAME.fullmatch(name):
        return "name it with letters, digits, '-', '_' and '.'"
    try:
        # The empty password keeps OpenSSL from asking for one on the terminal.
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(folder / name, folder / key, password="")
    except ssl.SSLError as error:
        return f"it needs a PEM certificate and its unencrypted key ({error.reason or 'not found'})"
    except OSError as error:
        return f"it cannot be read ({error.strerror})"
    return None


def _walk(folder: Path, prefix: str, depth: int) -> Iterator[tuple[str, int, int, int]]:
    try:
        names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except OSError:
        return
    for name in names:
        path = folder / name
        try:
            if path.is_file():
                status = path.stat()
                yield prefix + name, status.st_ino, status.st_size, status.st_ctime_ns
            elif depth > 1:
                yield from _walk(path, f"{prefix}{name}/", depth - 1)
        except OSError:
            continue
