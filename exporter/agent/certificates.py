"""The certificates on a balancer host: sealed ones, those of a folder, and the list that gives them to HAProxy.

A certificate's file is named by its digest and never changes, so the last good one is never overwritten. Each line of
HAProxy's list names a link to it, because the runtime API tells lines apart by their file.

HAProxy prefers an ECDSA wildcard to an exact RSA name, and of two equal names it takes the one loaded first. The
filters leave it no such choice where a Secret is concerned.
"""

import hashlib
import os
import re
import time
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import field
from datetime import datetime
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, load_pem_private_key

from exporter.errors import ExporterError
from exporter.frozen import frozen
from exporter.haproxy.certificates import Certificates, Stamp, find_certificates, hosts_of, key_name, stamp
from exporter.model.match import wildcard_of
from exporter.sealing import PrivateKey, load_private_keys, public_key, unseal

_ROTATION_SECONDS = 4

_SECRETS_FOLDER = "certificates"

CERTIFICATE_LIST = "certificates.list"
_FILTER = re.compile(r"!?[-*.a-z0-9_]+")  # a common name may be any text
# A line holds 2,048 words and 64 kB, and a command of the runtime API less.
_HOSTS_ON_A_LINE = 50
_MAX_FILTERS, _MAX_FILTER_BYTES = 2000, 60_000


@frozen
class Unsealed:
    pem: str = field(repr=False)  # the chain, then the key
    digest: str  # of the chain alone
    expires: datetime
    is_rsa: bool


class Keyring:
    """The keys of --private-key. Each path is a file, or a folder of them, as a mounted Secret is."""

    def __init__(self, paths: Sequence[Path] = ()) -> None:
        self._paths = paths
        self._keys = self._load()
        self._opened: dict[str, Unsealed | str] = {}
        self.problem: str | None = None

    def reload(self) -> bool:
        """Whether the keys have changed. While a file cannot be read, the last good keys stay."""
        try:
            keys, self.problem = self._load(), None
        except ExporterError as error:
            self.problem = f"the last good private keys stay in use: {error}"
            return False
        if list(map(public_key, keys)) == list(map(public_key, self._keys)):
            return False
        self._keys, self._opened = keys, {}
        return True

    def open_all(self, sealed: Sequence[str]) -> dict[str, Unsealed | str]:
        """For each text, its certificate or what is wrong with it. Only new texts are decrypted."""
        self._opened = {text: self._opened.get(text) or self.open(text) for text in sealed}
        return self._opened

    def open(self, sealed: str) -> Unsealed | str:
        try:
            return _parse_pair(self.unseal(sealed))
        except ExporterError as error:
            return str(error)

    def unseal(self, sealed: str) -> str:
        if not self._keys:
            raise ExporterError("this agent has no --private-key")
        return unseal(sealed, self._keys)

    def _load(self) -> list[PrivateKey]:
        keys = []
        for path in self._paths:
            files = sorted(path.glob("[!.]*")) if path.is_dir() else [path]
            if not files:
                raise ExporterError(f"--private-key: the folder {path} is empty; put the balancer's key in it")
            keys += [key for file in files for key in load_private_keys(file)]
        return keys


def _parse_pair(pem: str) -> Unsealed:
    """Writes the PEM anew, so that no other text of a tenant's reaches HAProxy. No error quotes any of it."""
    try:
        chain = x509.load_pem_x509_certificates(pem.encode())
        # Checking an RSA key's primes takes up to a second, and a bad one harms only its own host.
        key = load_pem_private_key(pem.encode(), None, unsafe_skip_rsa_key_validation=True)
        matches = chain[0].public_key() == key.public_key()
    except (ValueError, TypeError, UnsupportedAlgorithm, x509.InvalidVersion):
        raise ExporterError("it does not hold a PEM certificate and its unencrypted key") from None
    if not matches:
        raise ExporterError("its key does not match its certificate")
    public = b"".join(certificate.public_bytes(Encoding.PEM) for certificate in chain)
    private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    is_rsa = isinstance(key, rsa.RSAPrivateKey)
    return Unsealed(
        (public + private).decode(), hashlib.sha256(public).hexdigest(), chain[0].not_valid_after_utc, is_rsa
    )


def check_secrets_folder(folder: Path) -> None:
    if not re.fullmatch(r"[-\w./@+=]+", str(folder), re.ASCII):
        raise ExporterError(
            f"--private-key: HAProxy's list of certificates cannot name files under {str(folder)!r}; "
            "give a --dir of letters, digits, '-', '_' and '.'"
        )


def digest_of_link(path: str) -> str:
    return os.path.basename(path).partition("-")[0]


class SecretFiles:
    def __init__(self, folder: Path) -> None:
        self._folder = folder / _SECRETS_FOLDER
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
            return _parse_pair((self._folder / f"{digest}.pem").read_text())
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
        names |= {f"{digest_of_link(name)}.pem" for name in names}
        for name in set(os.listdir(self._folder)) - names if self._folder.exists() else ():
            (self._folder / name).unlink()
        self._present &= names


@frozen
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
        self.certificates = Certificates()

    @property
    def usable(self) -> list[FolderCertificate]:
        return [self._described[name] for name in self.certificates.names]

    def look(self) -> bool:
        """Whether it has changed."""
        now = stamp(self._path)
        if now == self._stamp:
            return False
        certificates = find_certificates(self._path)
        # A certificate and its key are seldom replaced in the same instant.
        if set(self.certificates.names) - set(certificates.names):
            self._lost_at = self._lost_at or time.monotonic()
            if time.monotonic() < self._lost_at + _ROTATION_SECONDS:
                return False
        stamps = {file_stamp[0]: file_stamp for file_stamp in now}
        for name in certificates.names:
            assert certificates.folder
            parts = [part for part in dict.fromkeys([name, key_name(name)]) if part in stamps]
            files = tuple(certificates.folder / part for part in parts or [name])
            self._described[name] = _describe(name, files, tuple(stamps[part] for part in parts))
        self._stamp, self.certificates, self._lost_at = now, certificates, None
        return True


def _describe(name: str, files: tuple[Path, ...], version: Stamp) -> FolderCertificate:
    try:
        leaf = x509.load_pem_x509_certificate(files[0].read_bytes())
        hosts = hosts_of(leaf)
        is_rsa = isinstance(leaf.public_key(), rsa.RSAPublicKey)
    except (OSError, ValueError, UnsupportedAlgorithm, x509.InvalidVersion, x509.DuplicateExtension):
        return FolderCertificate(name, files, version)  # OpenSSL has accepted it, so it is served all the same.
    return FolderCertificate(name, files, version, hosts, leaf.not_valid_after_utc, is_rsa)


@frozen
class ListedCertificate:
    path: str  # as HAProxy knows it
    line: str
    files: tuple[Path, ...] = ()  # none: it is all at `path`
    version: Hashable = None
    order_matters: bool = False  # another certificate of the folder has one of its names
    asks_clients: bool = False  # for their certificates

    def read(self) -> str:
        return "\n".join(file.read_text(errors="replace") for file in self.files or [Path(self.path)])


def fits_a_line(filters: Collection[str]) -> bool:
    return len(filters) < _MAX_FILTERS and sum(len(word) + 2 for word in filters) < _MAX_FILTER_BYTES


def secret_lines(
    chosen: Mapping[str, Unsealed], excluded: Mapping[str, Collection[str]], link: Callable[[str, Sequence[str]], str]
) -> list[ListedCertificate]:
    """`excluded` has the hosts under each wildcard that its certificate must not serve."""
    lines: list[tuple[str, list[str]]] = []
    exact: dict[str, list[str]] = {}
    for host in sorted(chosen):
        if host in excluded:
            lines.append((chosen[host].digest, [host, *(f"!{other}" for other in sorted(excluded[host]))]))
        else:
            exact.setdefault(chosen[host].digest, []).append(host)
    for digest, hosts in exact.items():
        lines += [(digest, hosts[at : at + _HOSTS_ON_A_LINE]) for at in range(0, len(hosts), _HOSTS_ON_A_LINE)]
    linked = ((link(digest, filters), filters) for digest, filters in lines)
    return [ListedCertificate(path, " ".join([path, *filters])) for path, filters in linked]


def asking_line(
    host: str,
    certificate: Unsealed | FolderCertificate,
    ca_file: str,
    excluded: Collection[str],
    link: Callable[[str, Sequence[str]], str],
) -> ListedCertificate:
    """For a host whose clients are asked for a certificate. Its rules judge what they show."""
    words = [f"[verify optional ca-file {ca_file}]", host, *(f"!{other}" for other in sorted(excluded))]
    if isinstance(certificate, Unsealed):
        path = link(certificate.digest, words)
        return ListedCertificate(path, " ".join([path, *words]), asks_clients=True)
    files, line = certificate.files, " ".join([certificate.name, *words])
    return ListedCertificate(str(files[0]), line, files, certificate.version, asks_clients=True)


def folder_lines(
    folder: Sequence[FolderCertificate],
    has_default: bool,
    chosen: Mapping[str, Unsealed | FolderCertificate],
    excluded: Mapping[str, Collection[str]],
) -> list[ListedCertificate]:
    """A certificate of the folder serves its own names, apart from those that a Secret serves."""
    named = Counter(host for owned in folder for host in owned.hosts)
    rsa_hosts: dict[str, list[str]] = {}
    for host in sorted(chosen) if any(not owned.is_rsa for owned in folder) else ():
        if chosen[host].is_rsa:
            rsa_hosts.setdefault(wildcard_of(host), []).append(f"!{host}")
    lines = []
    for place, certificate in enumerate(folder):
        own = [host for host in certificate.hosts if host not in chosen]
        # Where a Secret has taken the wildcard, the other namespaces' hosts under it still need this certificate.
        left = [host for name in certificate.hosts for host in sorted(excluded.get(name, ()))]
        left = [host for host in left if host not in chosen and host not in named]
        outranked = [] if certificate.is_rsa else [word for name in own for word in rsa_hosts.get(name, ())]
        filters = [word for word in (*own, *left, *outranked) if _FILTER.fullmatch(word)]
        if (len(own) == len(certificate.hosts) and not outranked) or not fits_a_line(filters):
            filters = []
        elif not filters and place == 0 and has_default:
            filters = ["!*"]
        elif not filters:
            continue
        shares_a_name = any(named[host] > 1 for host in certificate.hosts)
        line = " ".join([certificate.name, *filters])
        lines.append(
            ListedCertificate(str(certificate.files[0]), line, certificate.files, certificate.version, shares_a_name)
        )
    return lines
