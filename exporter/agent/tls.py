"""Chooses each TLS host's certificate: its Secret's, else that host's last good one, else one from the folder.

A Gateway names its certificates itself, so those are only opened.
"""

import ssl
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from exporter.agent.certificates import (
    CertificateFolder,
    FolderCertificate,
    Keyring,
    ListedCertificate,
    SecretFiles,
    Unsealed,
    asking_line,
    digest_of_link,
    fits_a_line,
    folder_lines,
    secret_lines,
)
from exporter.agent.health import LiveCertificate
from exporter.frozen import frozen
from exporter.haproxy.certificates import Certificates, KeyFiles
from exporter.haproxy.logins import authority_file
from exporter.haproxy.reader import ClusterRoute
from exporter.haproxy.rendering import Rendered
from exporter.model.match import wildcard_of


class SecretInUse(NamedTuple):
    namespace: str
    name: str
    digest: str


class _Basis(NamedTuple):
    """What a choice was made from."""

    epoch: int
    tls_hosts: Mapping[str, list[ClusterRoute]]
    excluded: Mapping[str, set[str]]
    authorities: Mapping[str, str]


@frozen
class TlsChoice:
    listed: list[ListedCertificate] = field(default_factory=list)
    hosts: list[LiveCertificate] = field(default_factory=list)
    secrets: dict[str, SecretInUse] = field(default_factory=dict)  # by host
    notes: list[str] = field(default_factory=list)
    basis: _Basis | None = field(default=None, compare=False)
    gateway_files: KeyFiles = frozenset()
    gateway_notes: list[str] = field(default_factory=list)
    gateway_secrets: dict[str, str] = field(default_factory=dict)  # the digest of each, by label

    def hosts_at(self, now: datetime) -> list[LiveCertificate]:
        """A certificate expires without any change to the routes."""
        return [
            replace(host, problem=f"has a certificate that expired on {host.expires:%Y-%m-%d} ({host.certificate})")
            if host.expires and host.expires <= now
            else host
            for host in self.hosts
        ]


class TlsChooser:
    def __init__(
        self,
        certificates: Path | None,
        keyring: Keyring,
        folder: Path,
        in_use: Mapping[str, SecretInUse],
        of_gateways: Mapping[str, str],
    ) -> None:
        self._folder, self._keyring, self._files = CertificateFolder(certificates), keyring, SecretFiles(folder)
        self._gateway_keys = GatewayKeys(keyring, self._files, of_gateways)
        self._pairs = {
            secret.digest: pair for secret in set(in_use.values()) if (pair := self._files.read(secret.digest))
        }
        self._refused: dict[str, str] = {}  # why HAProxy will not load a certificate, by its digest
        self.served = TlsChoice(secrets=dict(in_use))
        self._epoch = 0  # rises whenever the same routes may lead to another choice

    def warnings(self) -> list[str]:
        hosts = self.served.hosts_at(datetime.now(UTC))
        return [
            *self.served.notes,
            *self.served.gateway_notes,
            *filter(None, [self._keyring.problem, *(host.warning for host in hosts)]),
        ]

    def look(self) -> bool:
        """Whether the certificate folder or the private keys have changed."""
        changed = any([self._folder.look(), self._keyring.reload()])
        self._epoch += changed
        return changed

    def for_rendering(self, choice: TlsChoice) -> Certificates:
        """The renderer needs to know only whether there is a certificate, and a default one."""
        certificates = replace(self._folder.certificates, sealed_files=choice.gateway_files)
        return certificates if certificates.names or not choice.secrets else replace(certificates, names=("secrets",))

    def for_checking(self, choice: TlsChoice) -> Certificates:
        return replace(self._folder.certificates, names=tuple(listed.line.split()[0] for listed in choice.listed))

    def set_aside(self, name: str, why: str) -> None:
        self._epoch += 1
        if name in self._folder.certificates.names:
            self._folder.certificates = self._folder.certificates.without(name, why)
        else:
            self._refused[Path(name).name.partition("-")[0]] = why

    def commit(self, choice: TlsChoice) -> None:
        self.served = choice
        self._pairs = {secret.digest: self._pairs[secret.digest] for secret in choice.secrets.values()}

    def tidy(self) -> None:
        """For when the files on disk name only what is served."""
        links = [listed.path for listed in self.served.listed if not listed.files]
        self._files.keep_only([*links, *(file for _, file in self.served.gateway_files)])

    def choose(self, rendered: Rendered) -> TlsChoice:
        files, notes = self._gateway_keys.open(rendered.sealed)
        choice = self._choose_for_hosts(rendered)
        return replace(choice, gateway_files=files, gateway_notes=notes, gateway_secrets=self._gateway_keys.in_use)

    def _choose_for_hosts(self, rendered: Rendered) -> TlsChoice:
        """Most changes are to pods, and leave every certificate where it is."""
        served, basis = self.served, self.served.basis
        if (
            basis
            and basis.epoch == self._epoch
            and basis.authorities == rendered.logins.authorities
            and _ask_the_same(basis.tls_hosts, rendered.tls_hosts)
            and basis.excluded == _excluded(rendered, served.secrets, self._folder.usable)
        ):
            return replace(served, basis=basis._replace(tls_hosts=rendered.tls_hosts))
        return self.choose_afresh(rendered)

    def choose_afresh(self, rendered: Rendered) -> TlsChoice:
        epoch = self._epoch
        opened = self._keyring.open_all(
            [certificate.sealed for source in _tls_sources(rendered) for certificate in source.route.certificates]
        )
        notes: list[str] = []
        secrets = {
            host: secret
            for host, sources in rendered.tls_hosts.items()
            if (secret := self._secret_for(host, sources, opened, notes))
        }
        folder = self._folder.usable
        excluded = _excluded(rendered, secrets, folder)
        basis = _Basis(epoch, rendered.tls_hosts, dict(excluded), rendered.logins.authorities)
        for host in [host for host, names in excluded.items() if not fits_a_line(names)]:
            notes.append(f"the Secret for {host} is not used: too many other hosts lie under it; list its own hosts")
            del secrets[host], excluded[host]
        pairs = {host: self._pairs[in_use.digest] for host, in_use in secrets.items()}
        authorities = rendered.logins.authorities
        asking = {host: serving for host in sorted(authorities) if (serving := self._serving(host, pairs, excluded))}
        listed = folder_lines(folder, self._folder.certificates.has_default, {**pairs, **asking}, excluded)
        listed += secret_lines({host: pairs[host] for host in pairs if host not in asking}, excluded, self._files.link)
        listed += [
            asking_line(host, serving, authority_file(authorities[host]), excluded.get(host, ()), self._files.link)
            for host, serving in asking.items()
        ]
        hosts = list(self._describe(rendered, secrets, excluded))
        return TlsChoice(listed, hosts, secrets, list(dict.fromkeys(notes)), basis)

    def _serving(
        self, host: str, pairs: Mapping[str, Unsealed], excluded: Mapping[str, set[str]]
    ) -> Unsealed | FolderCertificate | None:
        wildcard, usable = wildcard_of(host), self._folder.usable
        if pair := pairs.get(host) or (None if host in excluded.get(wildcard, ()) else pairs.get(wildcard)):
            return pair
        named = (certificate for name in (host, wildcard) for certificate in usable if name in certificate.hosts)
        return next(named, usable[0] if self._folder.certificates.has_default else None)

    def _secret_for(
        self, host: str, sources: Sequence[ClusterRoute], opened: Mapping[str, Unsealed | str], notes: list[str]
    ) -> SecretInUse | None:
        offers = [
            (source.route.namespace, source.certificates[host]) for source in sources if host in source.certificates
        ]
        if not offers:
            return None
        last = self.served.secrets.get(host)
        # One namespace's certificates serve a host, and the incumbent keeps it.
        namespace = last.namespace if last and last.namespace in dict(offers) else offers[0][0]
        own = [offer for offered_by, offer in offers if offered_by == namespace]
        problems = []
        for certificate in sorted(own, key=lambda offer: offer.expires, reverse=True):
            if isinstance(pair := self._usable(opened[certificate.sealed]), Unsealed):
                last = SecretInUse(namespace, certificate.secret, pair.digest)
                break
            problems.append(f"Secret {namespace}/{certificate.secret} cannot be served: {pair}")
        if last and (last.namespace != namespace or last.digest not in self._pairs or last.digest in self._refused):
            last = None
        notes += [f"{problem}{'; the last good certificate stays' if last else ''}" for problem in problems]
        return last

    def _usable(self, pair: Unsealed | str) -> Unsealed | str:
        if isinstance(pair, str):
            return pair
        if pair.digest in self._refused:
            return self._refused[pair.digest]
        try:
            self._files.store(pair)
        except OSError as error:
            self._epoch += 1
            return f"its file cannot be written ({error.strerror})"
        self._pairs[pair.digest] = pair
        return pair

    def _describe(
        self, rendered: Rendered, secrets: Mapping[str, SecretInUse], excluded: Mapping[str, set[str]]
    ) -> Iterator[LiveCertificate]:
        usable = self._folder.usable
        by_name = {host: certificate for certificate in reversed(usable) for host in certificate.hosts}
        default = usable[0] if self._folder.certificates.has_default else None
        # A plain host also gets HTTPS requests when another Ingress's wildcard covers it, but has not asked for them.
        listeners = (
            secure
            for source in _tls_sources(rendered)
            for secure in source.route.listeners
            if secure.protocol == "https"
        )
        asked = {rule.host for listener in listeners for rule in listener.rules}
        for host in sorted(host for host in rendered.tls_hosts if host in asked):
            sources = rendered.tls_hosts[host]
            objects, wildcard = list(dict.fromkeys(source.route.object for source in sources)), wildcard_of(host)
            if secret := secrets.get(host) or (None if host in excluded.get(wildcard, ()) else secrets.get(wildcard)):
                label, expires = f"Secret {secret.namespace}/{secret.name}", self._pairs[secret.digest].expires
                yield LiveCertificate(host, objects, label, expires, None)
            elif file := by_name.get(host) or by_name.get(wildcard):
                yield LiveCertificate(host, objects, file.name, file.expires, None)
            elif default:
                problem = f"has no certificate of its own, and gets {default.name}"
                yield LiveCertificate(host, objects, default.name, default.expires, problem)
            else:
                yield LiveCertificate(host, objects, None, None, "has no certificate, so handshakes fail")


def _ask_the_same(old: Mapping[str, list[ClusterRoute]], new: Mapping[str, list[ClusterRoute]]) -> bool:
    def wishes(sources: list[ClusterRoute]) -> list[object]:
        return [(source.route.object, source.route.listeners, source.route.certificates) for source in sources]

    return old.keys() == new.keys() and all(
        sources == old[host] or wishes(sources) == wishes(old[host]) for host, sources in new.items()
    )


def _tls_sources(rendered: Rendered) -> set[ClusterRoute]:
    return {source for sources in rendered.tls_hosts.values() for source in sources}


def _excluded(
    rendered: Rendered, secrets: Mapping[str, SecretInUse], folder: Sequence[FolderCertificate]
) -> dict[str, set[str]]:
    """Under each wildcard that a Secret serves: other namespaces' hosts, and those with a certificate of their own."""
    excluded: dict[str, set[str]] = {host: set() for host in secrets if host.startswith("*")}
    if not excluded:
        return {}
    routes = (source.route for source in {section.source for section in rendered.backends})
    hosts: list[tuple[str | None, str | None]] = [
        (rule.host, route.namespace)
        for route in routes
        for listener in route.listeners
        if not listener.gateway
        for rule in listener.rules
    ]
    hosts += [(host, None) for host in (*secrets, *(host for certificate in folder for host in certificate.hosts))]
    for host, namespace in hosts:
        wildcard = wildcard_of(host or "")
        if host and host != wildcard and wildcard in excluded and namespace != secrets[wildcard].namespace:
            excluded[wildcard].add(host)
    return excluded


class GatewayKeys:
    """The sealed certificates of Gateways: those of their listeners, and those that they show to servers."""

    def __init__(self, keyring: Keyring, files: SecretFiles, in_use: Mapping[str, str]) -> None:
        """`in_use` is what an earlier agent served: the digest of each label's certificate."""
        self._keyring, self._files = keyring, files
        self._opened: dict[str, str] = {}  # the file of each sealed text
        self._last_good: dict[str, str] = {}  # by label
        for label, digest in in_use.items():
            with suppress(OSError):
                if files.read(digest):
                    self._last_good[label] = files.link(digest, ())

    @property
    def in_use(self) -> dict[str, str]:
        return {label: digest_of_link(file) for label, file in self._last_good.items()}

    def open(self, sealed: Mapping[str, str]) -> tuple[KeyFiles, list[str]]:
        """Takes each text with its label. One that cannot be used gets a note, and its label's last good file."""
        self._opened = {text: self._opened[text] for text in sealed if text in self._opened}
        files, notes = {}, []
        for text, label in sealed.items():
            if text not in self._opened and (problem := self._store(text)):
                stays = "; the last good certificate stays" if label in self._last_good else ""
                notes.append(f"{label} cannot be served: {problem}{stays}")
            if file := self._opened.get(text) or self._last_good.get(label):
                files[text] = file
        self._last_good = {sealed[text]: file for text, file in files.items()}
        return frozenset(files.items()), notes

    def _store(self, text: str) -> str | None:
        """What is wrong, if anything."""
        pair = self._keyring.open(text)
        if isinstance(pair, str):
            return pair
        try:
            self._files.store(pair)
            file = self._files.link(pair.digest, ())
            # HAProxy would refuse its whole configuration for a key that OpenSSL finds too weak.
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(file)
        except ssl.SSLError as error:
            return f"OpenSSL refuses it ({error.reason})"
        except OSError as error:
            return f"its file cannot be written ({error.strerror})"
        self._opened[text] = file
        return None
