"""The certificates with which HAProxy ends TLS. It reads a folder's where they are, so no key is ever copied."""

import os
import re
import ssl
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from textwrap import wrap
from typing import NamedTuple

from cryptography import x509
from cryptography.x509.oid import NameOID

from exporter.frozen import frozen
from exporter.haproxy.backends import ClusterPart, digest
from exporter.haproxy.gateways import GatewayFrontend, gateways_among, is_loadable
from exporter.haproxy.memo import once_for_each, united
from exporter.haproxy.reader import ClusterRoute
from exporter.haproxy.table import Frontend
from exporter.model.match import gateway_sites_for
from exporter.model.route import Certificate, ServerCheck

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


# The words and files with which HAProxy ends TLS on a Gateway's port, and checks the certificates of servers.

KeyFiles = frozenset[tuple[str, str]]  # each sealed certificate that the agent has opened, with its file

_LINE_BYTES = 4000  # of names in a list. HAProxy refuses a line of 2,048 words or 64 kB.


class TlsWords(NamedTuple):
    words: str
    files: dict[str, str]


def sealed_in(frontends: Iterable[Frontend]) -> dict[str, str]:
    """The certificates that the agent must open for Gateways, each with a name for it that outlasts a renewal."""
    frontends = list(frontends)
    listeners = (listener for frontend in gateways_among(frontends) for listener in frontend.listeners.values())
    sealed = {own.sealed: _label(own, listener.source) for listener in listeners for own in listener.certificates}
    return sealed | united(_sealed_for_servers(slice_) for frontend in frontends for slice_ in frontend.slices)


@once_for_each
def _sealed_for_servers(frontend: Frontend) -> dict[str, str]:
    return {own.sealed: _label(own, part.source) for part in frontend.parts if (own := _client_certificate(part))}


def _label(certificate: Certificate, source: ClusterRoute) -> str:
    return f"Secret {certificate.secret} of {source}"


def _client_certificate(part: ClusterPart) -> Certificate | None:
    wanted = part.wanted.client_certificate
    return next((own for own in part.source.route.certificates if own.fingerprint == wanted), None) if wanted else None


def _certificate_list(frontend: GatewayFrontend, mode: str, keys: KeyFiles) -> dict[str, str]:
    """One file for the listeners of that mode, or none if they have no certificate.

    HAProxy's wildcards stand for one label, so a certificate's own names are listed too. The first line also gets
    every name that no line has, so the broadest listener comes first.
    """
    files, lines = dict(keys), list[str]()
    for hostname in sorted(frontend.listeners, key=lambda name: (len(name or ""), name)):
        listener = frontend.listeners[hostname]
        usable = [own for own in listener.certificates if own.sealed in files] if listener.mode == mode else []
        named = {name for own in usable for name in own.names}
        for own in usable:
            names = [name for name in own.names if gateway_sites_for(frontend.listeners, name)[-1:] == [hostname]]
            names = [hostname, *names] if hostname and hostname not in named else names
            parts = wrap(" ".join(names) or "!*", _LINE_BYTES, break_on_hyphens=False)
            lines += (f"{files[own.sealed]} {part}\n" for part in parts)
    return {f"certificates-{digest(*lines)}.list": "".join(lines)} if lines else {}


def bind_words(frontend: GatewayFrontend, mode: str, keys: KeyFiles) -> TlsWords | None:
    """For the end of the `bind` line of the listeners of that mode. None without a certificate."""
    if not (files := _certificate_list(frontend, mode, keys)):
        return None
    words = f" ssl crt-list {next(iter(files))}{' alpn h2,http/1.1' if mode == 'http' else ''}"
    if check := frontend.client_check:
        verify = "optional ca-ignore-err all crt-ignore-err all" if check.optional else "required"
        words += f" ca-file {_ca_file(check.ca)} verify {verify}"
        files[_ca_file(check.ca)] = check.ca
    return TlsWords(words, files)


def server_words(part: ClusterPart, keys: KeyFiles) -> TlsWords | None:
    """For a `default-server` line. None if the backend asks for TLS that cannot be had, so that it must not be used."""
    backend = part.wanted
    if not backend.tls:
        return TlsWords("", {})
    words, files = " ssl verify none", {}
    if check := backend.verify:
        if check.ca and not is_loadable(check.ca):
            return None
        files = {_ca_file(check.ca): check.ca} if check.ca else {}
        words = f" ssl verify required verifyhost {backend.sni} ca-file {next(iter(files), '@system-ca')}"
    if backend.client_certificate:
        own, key_files = _client_certificate(part), dict(keys)
        if not own or own.sealed not in key_files:
            return None
        words += f" crt {key_files[own.sealed]}"
    return TlsWords(words, files)


def _ca_file(ca: str) -> str:
    return f"ca-{digest(ca)}.pem"


_DNS_NAME, _URI = 0x82, 0x86  # their tags in DER


def name_patterns(check: ServerCheck | None, sni: str | None) -> list[str]:
    """In hexadecimal, what a server's certificate must hold one of. Empty if the handshake already makes sure of it."""
    if not check or sni in check.names:
        return []
    patterns = []
    for name in check.names:
        length = bytes([len(name)] if len(name) < 0x80 else [0x81, len(name)])
        patterns.append((bytes([_URI if ":" in name else _DNS_NAME]) + length + name.encode()).hex())
    return patterns


def without_certificates(frontend: GatewayFrontend, keys: Mapping[str, str]) -> list[str]:
    """A warning for each listener that should end TLS, and cannot."""
    return [
        certificate_warning(frontend, hostname)
        for hostname, listener in frontend.listeners.items()
        if frontend.protocol == "https" and listener.mode in ("http", "terminate")
        if not any(own.sealed in keys for own in listener.certificates)
    ]


def certificate_warning(frontend: GatewayFrontend, hostname: str | None) -> str:
    source = frontend.listeners[hostname].source
    return f"{source} has no usable certificate for {hostname or 'any host'} on port {frontend.socket[1]}"
