"""Reads the certificates in tenants' Secrets, and gives them to routes once it is settled which hosts each has won."""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from exporter.frozen import frozen
from exporter.model.codec import encode
from exporter.model.findings import Findings, listed, quoted
from exporter.model.go_formats import without_decomposed
from exporter.model.keys import size_problem
from exporter.model.match import is_challenge, wildcard_of
from exporter.model.objects import KeyPair, Namespaced, Snapshot
from exporter.model.route import Certificate, Listener, Route, Rule
from exporter.model.settings import Balancer
from exporter.model.values import HOST_PATTERN
from exporter.sealing import seal
from exporter.sources.base import TlsEntry, is_secret_name

# The certificates, keys and revocation lists that tenants give. Each is written anew, with nothing else.
# `cryptography` is imported where it is used, since it is slow to load and many clusters give it nothing to read.
# ruff: noqa: PLC0415

if TYPE_CHECKING:
    from cryptography import x509

MAX_SECRET_BYTES = 64 * 1024
RSA_BITS = range(2048, 8192 + 1)  # OpenSSL refuses a shorter key, and a longer one slows every handshake
_CACHED_SECRETS = 16384
_CACHED_AUTHORITIES = 4096


@frozen
class TlsSecret:
    pair: KeyPair
    fingerprint: str
    names: frozenset[str]
    starts: datetime
    expires: datetime
    is_ed25519: bool

    def name_for(self, host: str) -> str | None:
        return next((name for name in (host, wildcard_of(host)) if name in self.names), None)


@frozen
class Authority:
    certificates: str
    revoked: str  # its revocation lists


@lru_cache(maxsize=_CACHED_SECRETS)
def read_tls_secret(chain_pem: bytes, key_pem: bytes) -> TlsSecret | str:
    """Its content, or what is wrong with it. `_is_sound` completes the check."""
    from cryptography import x509
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives.asymmetric import ed25519
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, load_pem_private_key

    malformed = (x509.InvalidVersion, x509.DuplicateExtension, x509.UnsupportedGeneralNameType)
    unreadable = (ValueError, UnsupportedAlgorithm, *malformed)
    if not (chain_pem and key_pem):
        return f"has no {'tls.key' if chain_pem else 'tls.crt'}"
    if len(chain_pem) + len(key_pem) > MAX_SECRET_BYTES:
        return f"is larger than {MAX_SECRET_BYTES // 1024} KiB"
    try:
        chain = x509.load_pem_x509_certificates(chain_pem)
        leaf, names, public = chain[0], _names(chain[0]), chain[0].public_key()
    except unreadable:
        return "has a tls.crt that is not a chain of certificates in PEM"
    try:
        key = load_pem_private_key(key_pem, password=None, unsafe_skip_rsa_key_validation=True)
    except TypeError:
        return "has a tls.key that needs a password"
    except unreadable:
        return "has a tls.key that is not a private key in PEM"
    if not _is_servable(key):
        return "has a key that is none of RSA with 2,048 to 8,192 bits, P-256, P-384, P-521 and Ed25519"
    if key.public_key() != public:
        return "has a tls.key that does not belong to the first certificate of its tls.crt"
    pair = KeyPair(
        b"".join(certificate.public_bytes(Encoding.PEM) for certificate in chain).decode(),
        key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode(),
    )
    fingerprint = hashlib.sha256(b"".join(certificate.public_bytes(Encoding.DER) for certificate in chain)).hexdigest()
    is_ed25519 = isinstance(key, ed25519.Ed25519PrivateKey)
    return TlsSecret(pair, fingerprint, names, leaf.not_valid_before_utc, leaf.not_valid_after_utc, is_ed25519)


@lru_cache(maxsize=_CACHED_SECRETS)
def _is_sound(pair: KeyPair) -> bool:
    """Tests an RSA key's primes, which is too slow to repeat in every run for the keys that are already published."""
    from cryptography.hazmat.primitives.serialization import load_pem_private_key

    try:
        load_pem_private_key(pair.key.encode(), password=None)
    except ValueError:
        return False
    return True


def _is_servable(key: object) -> bool:
    from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

    if isinstance(key, rsa.RSAPrivateKey):
        return key.key_size in RSA_BITS
    if isinstance(key, ec.EllipticCurvePrivateKey):
        return isinstance(key.curve, ec.SECP256R1 | ec.SECP384R1 | ec.SECP521R1)
    return isinstance(key, ed25519.Ed25519PrivateKey)


def _names(leaf: "x509.Certificate") -> frozenset[str]:
    """The common name counts only in a certificate that lists no other."""
    from cryptography import x509

    try:
        listed = leaf.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        names = listed.get_values_for_type(x509.DNSName)
    except x509.ExtensionNotFound:
        names = [str(attribute.value) for attribute in leaf.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)]
    return frozenset(name.lower() for name in names if re.fullmatch(HOST_PATTERN, name.lower()))


@lru_cache(maxsize=_CACHED_AUTHORITIES)
def read_authority(bundle: bytes, revoked: bytes = b"") -> Authority | None:
    """None if either is unreadable. `revoked` is lists in PEM, or one in DER."""
    from cryptography import x509
    from cryptography.hazmat.primitives.serialization import Encoding

    blocks = re.findall(rb"-----BEGIN X509 CRL-----[^-]*-----END X509 CRL-----", revoked)
    try:
        lists = [x509.load_pem_x509_crl(block) for block in blocks]
        lists = lists or ([x509.load_der_x509_crl(revoked)] if revoked.strip() else [])
        certificates = x509.load_pem_x509_certificates(bundle)
    except (ValueError, x509.InvalidVersion):
        return None
    return Authority(
        b"".join(certificate.public_bytes(Encoding.PEM) for certificate in certificates).decode(),
        b"".join(crl.public_bytes(Encoding.PEM) for crl in lists).decode(),
    )


# Gives routes the certificates of their Secrets, once it is settled which hosts each has won.


@dataclass
class _Tenants:
    """The namespaces on one host."""

    present: set[str] = field(default_factory=set)
    at_root: set[str] = field(default_factory=set)
    with_tls: set[str] = field(default_factory=set)
    certified: set[str] = field(default_factory=set)  # their certificate is published
    asking: list[str] = field(default_factory=list)  # they name a Secret, the oldest object first

    @property
    def keeper(self) -> str | None:
        if incumbents := self.certified & self.present:
            return min(incumbents)
        if len(self.present) <= 1:
            return next(iter(self.present or self.asking), None)
        # A newcomer's Secret must not replace a certificate of the balancer's folder, nor speak for another's site.
        if self.at_root:
            return min(self.at_root) if self.with_tls <= {*self.asking, min(self.at_root)} else None
        return self.asking[0] if self.present <= set(self.asking) else None


def _host_keepers(
    served: Iterable[Route], published: Iterable[Route], asking: Sequence[tuple[str, str]]
) -> dict[str, str | None]:
    """By host. `served` and `published` are of every cluster; `asking` has hosts and namespaces, the oldest first."""
    hosts = {host: _Tenants() for host, _ in asking}
    for host, namespace in asking:
        hosts[host].asking.append(namespace)
    for route in served:
        for listener, rule in _own_rules(route):
            if tenants := hosts.get(rule.host or ""):
                tenants.present.add(route.namespace)
                if rule.path == "/" and rule.match != "exact":
                    tenants.at_root.add(route.namespace)
                if listener.protocol == "https":
                    tenants.with_tls.add(route.namespace)
    for route in published:
        for host in (host for certificate in route.certificates for host in certificate.hosts if host in hosts):
            hosts[host].certified.add(route.namespace)
    return {host: tenants.keeper for host, tenants in hosts.items()}


def tls_hosts(route: Route) -> list[str]:
    """The hosts on which the balancer ends TLS for this route."""
    rules = (rule for listener in route.listeners if listener.protocol == "https" for rule in listener.rules)
    return list(
        dict.fromkeys(rule.host for rule in rules if rule.host and rule.canary is None and not rule.passthrough)
    )


def _own_rules(route: Route) -> Iterator[tuple[Listener, Rule]]:
    """On the standard ports. Neither a canary nor a solver makes a host its own."""
    for listener in route.listeners:
        for rule in listener.rules if listener.port is None else ():
            if rule.canary is None and not is_challenge(rule.path):
                yield listener, rule


EXPIRY_NOTICE = timedelta(days=14)  # or a quarter of the certificate's life, if that is shorter
_CLOCK_SKEW = timedelta(hours=1)
_HOSTS_NAMED = 3


@frozen
class _Problem:
    text: str  # follows the Secret's name
    advice: str = "correct it"
    is_error: bool = True
    unusable: str = ""  # the fingerprint of a certificate that must not stay as the last good one either


@frozen
class Certifier:
    balancer_name: str
    balancer: Balancer
    snapshot: Snapshot
    now: datetime
    findings: Findings
    entries_of: Callable[[Namespaced], Iterable[TlsEntry]]

    def certify(
        self, served: Sequence[tuple[Namespaced | None, Route]], published: Iterable[Route], elsewhere: Sequence[Route]
    ) -> list[Route]:
        """The routes of `served`, each of which comes with its object if that still exists.

        `published` is what this cluster has on the balancer, and `elsewhere` what the other clusters have.
        """
        asked = {subject.owner: self._asked(subject, route) for subject, route in served if subject}
        oldest_first = sorted(
            (subject for subject, _ in served if subject and asked[subject.owner]), key=lambda f: f.seniority
        )
        last = {route.object: route for route in published if route.certificates}
        keepers: dict[str, str | None] = {}
        if asking := [(host, subject.namespace) for subject in oldest_first for host in asked[subject.owner]]:
            keepers = _host_keepers([*(route for _, route in served), *elsewhere], [*last.values(), *elsewhere], asking)
        return [
            self._certified(route, asked[subject.owner], keepers, last.get(route.object)) if subject else route
            for subject, route in served
        ]

    def _asked(self, subject: Namespaced, route: Route) -> dict[str, list[str]]:
        """The Secrets that may serve each host, the most exact first."""
        entries = list(self.entries_of(subject))
        if not entries:
            return {}
        if not takes_certificates(self.balancer):
            self.findings.warn(
                subject.owner, f"its Secret {quoted(entries[0].secret)} is not read, since {self._why_not()}"
            )
            return {}
        listed: dict[str, list[str]] = {}
        for entry in entries:
            for host in entry.hosts or [""]:
                listed.setdefault(host.lower().removesuffix("."), []).append(entry.secret)
        asked = {
            host: list(dict.fromkeys(secrets))
            for host in tls_hosts(route)
            if (secrets := [*listed.get(host, ()), *listed.get(wildcard_of(host), ()), *listed.get("", ())])
        }
        used = {secret for secrets in asked.values() for secret in secrets}
        for secret in {entry.secret for entry in entries} - used:
            self.findings.warn(
                subject.owner,
                f"its Secret {quoted(secret)} is not used, since it has no served rule for that entry's hosts; add one",
            )
        return asked

    def _why_not(self) -> str:
        name = self.balancer_name
        if self.balancer.support.one_cluster:
            return f"the target of balancer {name} takes no certificates from Secrets; give the cloud the certificate"
        return (
            f"balancer {name} has no publicKey, and serves only its certificate folder; make a key with "
            "`service-exporter keygen`, or remove the secretName"
        )

    def _certified(
        self, route: Route, asked: Mapping[str, list[str]], keepers: Mapping[str, str | None], last: Route | None
    ) -> Route:
        for_servers = [certificate for certificate in route.certificates if not certificate.hosts]
        if not (asked or len(route.certificates) > len(for_servers)) or any(
            listener.gateway for listener in route.listeners
        ):
            return route  # A Gateway's certificates belong to its listeners, and not to hosts that it has won.
        had = {host: certificate for certificate in (last.certificates if last else ()) for host in certificate.hosts}
        published = {certificate.fingerprint: certificate for certificate in had.values()}
        chosen: dict[str, Certificate] = {}
        problems: dict[tuple[str, _Problem, bool], list[str]] = {}
        for host, secrets in asked.items():
            attempt: Certificate | _Problem
            for secret in secrets:
                if keepers[host] != route.namespace:
                    attempt = _shared_host(keepers[host])
                else:
                    attempt = self._certificate(route, secret, host, published)
                if isinstance(attempt, Certificate):
                    chosen[host] = attempt
                    break
            else:
                assert isinstance(attempt, _Problem)
                if host in had and keepers[host] == route.namespace and had[host].fingerprint != attempt.unusable:
                    chosen[host] = had[host]
                problems.setdefault((secret, attempt, host in chosen), []).append(host)
        for (secret, problem, kept), hosts in problems.items():
            outcome = "the last good certificate stays" if kept else "it gives no certificate"
            report = self.findings.error if problem.is_error else self.findings.warn
            report(
                route.object,
                f"Secret {quoted(secret)} {problem.text}, so {outcome} for {listed(hosts, _HOSTS_NAMED)}; "
                f"{problem.advice}",
            )
        return self._fitted(route, [*for_servers, *_grouped(chosen)])

    def _certificate(
        self, route: Route, name: str, host: str, published: Mapping[str, Certificate]
    ) -> Certificate | _Problem:
        tls_secret = self._read(route.namespace, name)
        if isinstance(tls_secret, _Problem):
            return tls_secret
        if not (covering := tls_secret.name_for(host)):
            return _Problem("holds a certificate for other names", "have it issued for every host of its entry")
        if tls_secret.is_ed25519 and not self.balancer.support.takes_ed25519:
            problem = f"has an Ed25519 key, which the target {self.balancer.target} does not take"
            return _Problem(problem, "have it issued with RSA or ECDSA", unusable=tls_secret.fingerprint)
        same = published.get(tls_secret.fingerprint)
        if not (same or _is_sound(tls_secret.pair)):
            return _Problem("has a damaged tls.key")
        if tls_secret.expires - self.now < min(EXPIRY_NOTICE, (tls_secret.expires - tls_secret.starts) / 4):
            message = f"the certificate of Secret {quoted(name)} expires on {_time(tls_secret.expires)}; renew it"
            self.findings.warn(route.object, message)
        recipients = () if self.balancer.support.takes_certificates else tuple(sorted(set(self.balancer.public_key)))
        # Sealing is random, so sealing again would rewrite the route in every run.
        sealed = same.sealed if same and same.recipients == recipients else sealed_pair(tls_secret.pair, recipients)
        return Certificate(
            secret=name,
            hosts=(host,),
            names=(covering,),
            fingerprint=tls_secret.fingerprint,
            expires=tls_secret.expires,
            recipients=recipients,
            sealed=sealed,
        )

    def _read(self, namespace: str, name: str) -> TlsSecret | _Problem:
        if not is_secret_name(name):
            return _Problem("is not the name of a Secret", "name one of the Ingress's own namespace")
        secret = self.snapshot.secrets.get(f"{namespace}/{name}")
        if secret is None:
            if f"Secret/{namespace}/{name}" in self.snapshot.forbidden:
                return _Problem("may not be read by this run", "a run that publishes needs get on it", is_error=False)
            if not self.snapshot.live:
                return _Problem("is not in the manifests", "a run that reads the cluster publishes it", is_error=False)
            return _Problem("does not exist", "create it, or wait for its issuer", is_error=False)
        tls_secret = read_tls_secret(secret.chain, secret.key)
        if isinstance(tls_secret, str):
            return _Problem(tls_secret)
        if tls_secret.expires < self.now:
            return _Problem(f"holds a certificate that expired on {_time(tls_secret.expires)}", "renew it")
        if tls_secret.starts > self.now + _CLOCK_SKEW:
            return _Problem(
                f"holds a certificate that is not valid until {_time(tls_secret.starts)}", "check the clocks"
            )
        return tls_secret

    def _fitted(self, route: Route, certificates: list[Certificate]) -> Route:
        """The rules must be published whatever becomes of the certificates, since they may restrict access."""
        kept = len(certificates)
        while True:
            fitted = route.model_copy(update={"certificates": tuple(certificates[:kept])})
            if not (kept and size_problem(without_decomposed(encode(fitted)))):
                break
            kept -= max(1, kept // 16)
        if left_out := [host for certificate in certificates[kept:] for host in certificate.hosts]:
            self.findings.error(
                route.object,
                f"its route has no room in Consul for the certificates of {listed(left_out, _HOSTS_NAMED)}; split it",
            )
        return fitted


def takes_certificates(balancer: Balancer) -> bool:
    support = balancer.support
    return support.takes_certificates or (bool(balancer.public_key) and not support.one_cluster)


def key_pairs(routes: Iterable[Route], snapshot: Snapshot) -> dict[str, KeyPair]:
    """By fingerprint, for a target that takes the keys itself. A last good certificate has none."""
    pairs = {}
    for route in routes:
        for certificate in route.certificates:
            secret = snapshot.secrets.get(f"{route.namespace}/{certificate.secret}")
            tls_secret = read_tls_secret(secret.chain, secret.key) if secret and not certificate.sealed else ""
            if isinstance(tls_secret, TlsSecret) and tls_secret.fingerprint == certificate.fingerprint:
                pairs[tls_secret.fingerprint] = tls_secret.pair
    return pairs


@lru_cache(maxsize=_CACHED_SECRETS)
def sealed_pair(pair: KeyPair, recipients: tuple[str, ...]) -> str:
    """Cached, so that one process plans the same value each time."""
    return seal(pair.chain + pair.key, recipients) if recipients else ""


class SealedSecret(NamedTuple):
    certificate: Certificate | None = None  # with a problem, it is the last good one
    problem: str = ""
    is_pending: bool = False  # the Secret may yet come, or this run cannot see it


def sealed_secret(
    name: str, balancer_name: str, balancer: Balancer, snapshot: Snapshot, published: Route | None
) -> SealedSecret:
    """A certificate that belongs to a listener or a backend, and not to hosts. `name` is its namespace/name."""
    if not takes_certificates(balancer):
        problem = f"balancer {balancer_name} has no publicKey; make one with `service-exporter keygen`"
        return SealedSecret(problem=f"the Secret {quoted(name)} is not read, since {problem}")
    label, had = name.replace("/", "_"), published.certificates if published else ()
    last = next((certificate for certificate in had if certificate.secret == label), None)
    secret = snapshot.secrets.get(name)
    if not secret and (f"Secret/{name}" in snapshot.forbidden or not snapshot.live):
        return SealedSecret(last, is_pending=True)
    tls = read_tls_secret(secret.chain, secret.key) if secret else "does not exist"
    same = last if last and not isinstance(tls, str) and last.fingerprint == tls.fingerprint else None
    if isinstance(tls, str) or not (same or _is_sound(tls.pair)):
        problem = tls if isinstance(tls, str) else "has a damaged tls.key"
        outcome = ", so the last good certificate stays" if last else ""
        return SealedSecret(last, f"the Secret {quoted(name)} {problem}{outcome}", is_pending=not secret)
    recipients = tuple(sorted(set(balancer.public_key)))
    if same and same.recipients == recipients:  # Sealing is random, so sealing again would rewrite the route.
        return SealedSecret(same)
    return SealedSecret(
        Certificate(
            secret=label,
            hosts=(),
            names=tuple(sorted(tls.names)),
            fingerprint=tls.fingerprint,
            expires=tls.expires,
            recipients=recipients,
            sealed=sealed_pair(tls.pair, recipients),
        )
    )


def _shared_host(keeper: str | None) -> _Problem:
    if keeper:
        return _Problem(f"is for a host of namespace {keeper}", "remove the secretName", is_error=False)
    return _Problem(
        "is for a host that another namespace serves too", "have each namespace on that host name a Secret", False
    )


def _grouped(by_host: Mapping[str, Certificate]) -> list[Certificate]:
    """One entry for each certificate, however many hosts it serves."""
    groups: dict[tuple[str, str], list[str]] = {}
    for host, certificate in sorted(by_host.items()):
        groups.setdefault((certificate.secret, certificate.fingerprint), []).append(host)
    grouped = []
    for hosts in groups.values():
        names = {name for host in hosts for name in (host, wildcard_of(host)) if name in by_host[host].names}
        grouped.append(by_host[hosts[0]].model_copy(update={"hosts": tuple(hosts), "names": tuple(sorted(names))}))
    return grouped


def _time(moment: datetime) -> str:
    return f"{moment:%Y-%m-%d at %H:%M} UTC"
