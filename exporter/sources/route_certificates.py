"""Gives one balancer's routes the certificates of their Secrets, once it is settled which hosts each has won."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import lru_cache

from exporter.model.findings import Findings, quoted
from exporter.model.go_json import without_decomposed
from exporter.model.keys import size_problem
from exporter.model.objects import KeyPair, Namespaced, Snapshot
from exporter.model.routes import Certificate, Route, encode
from exporter.model.settings import Balancer
from exporter.sealing import seal
from exporter.sources.draft import is_secret_name, wildcard_of
from exporter.sources.host_keepers import host_keepers, tls_hosts
from exporter.sources.registry import SOURCES
from exporter.sources.tls_secrets import CACHED_SECRETS, TlsSecret, is_sound, read_tls_secret

EXPIRY_NOTICE = timedelta(days=14)  # or a quarter of the certificate's life, if that is shorter
_CLOCK_SKEW = timedelta(hours=1)
_HOSTS_NAMED = 3


@dataclass(frozen=True)
class _Problem:
    text: str  # follows the Secret's name
    advice: str = "correct it"
    is_error: bool = True


@dataclass(frozen=True)
class Certifier:
    balancer_name: str
    balancer: Balancer
    snapshot: Snapshot
    now: datetime
    findings: Findings

    def certify(
        self, served: Sequence[tuple[Namespaced | None, Route]], published: Iterable[Route], elsewhere: Sequence[Route]
    ) -> list[Route]:
        """The routes of `served`, each of which comes with its object if that still exists.

        `published` is what this cluster has on the balancer, and `elsewhere` what the other clusters have.
        """
        asked = {found.owner: self._asked(found, route) for found, route in served if found}
        oldest_first = sorted((found for found, _ in served if found and asked[found.owner]), key=lambda f: f.seniority)
        last = {route.object: route for route in published if route.certificates}
        keepers: dict[str, str | None] = {}
        if asking := [(host, found.namespace) for found in oldest_first for host in asked[found.owner]]:
            keepers = host_keepers([*(route for _, route in served), *elsewhere], [*last.values(), *elsewhere], asking)
        return [
            self._certified(route, asked[found.owner], keepers, last.get(route.object)) if found else route
            for found, route in served
        ]

    def _asked(self, found: Namespaced, route: Route) -> dict[str, list[str]]:
        """The Secrets that may serve each host, the most exact first."""
        entries = list(SOURCES[found.kind].tls_entries(found))
        if not entries:
            return {}
        if not takes_certificates(self.balancer):
            self.findings.warn(
                found.owner, f"its Secret {quoted(entries[0].secret)} is not read, since {self._why_not()}"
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
                found.owner,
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
        if not (asked or route.certificates):
            return route
        had = {host: each for each in (last.certificates if last else ()) for host in each.hosts}
        published = {each.fingerprint: each for each in had.values()}
        chosen: dict[str, Certificate] = {}
        problems: dict[tuple[str, _Problem, bool], list[str]] = {}
        for host, secrets in asked.items():
            found: Certificate | _Problem
            for secret in secrets:
                if keepers[host] != route.namespace:
                    found = _shared_host(keepers[host])
                else:
                    found = self._certificate(route, secret, host, published)
                if isinstance(found, Certificate):
                    chosen[host] = found
                    break
            else:
                assert isinstance(found, _Problem)
                if host in had and keepers[host] == route.namespace:
                    chosen[host] = had[host]
                problems.setdefault((secret, found, host in chosen), []).append(host)
        for (secret, problem, kept), hosts in problems.items():
            outcome = "the last good certificate stays" if kept else "it gives no certificate"
            report = self.findings.error if problem.is_error else self.findings.warn
            report(
                route.object,
                f"Secret {quoted(secret)} {problem.text}, so {outcome} for {_some(hosts)}; {problem.advice}",
            )
        return self._fitted(route, _grouped(chosen))

    def _certificate(
        self, route: Route, name: str, host: str, published: Mapping[str, Certificate]
    ) -> Certificate | _Problem:
        found = self._read(route.namespace, name)
        if isinstance(found, _Problem):
            return found
        if not (covering := found.name_for(host)):
            return _Problem("holds a certificate for other names", "have it issued for every host of its entry")
        same = published.get(found.fingerprint)
        if not (same or is_sound(found.pair)):
            return _Problem("has a damaged tls.key")
        if found.expires - self.now < min(EXPIRY_NOTICE, (found.expires - found.starts) / 4):
            message = f"the certificate of Secret {quoted(name)} expires on {_time(found.expires)}; renew it"
            self.findings.warn(route.object, message)
        recipients = () if self.balancer.support.takes_certificates else tuple(sorted(set(self.balancer.public_key)))
        # Sealing is random, so sealing again would rewrite the route in every run.
        sealed = same.sealed if same and same.recipients == recipients else _sealed(found.pair, recipients)
        return Certificate(
            secret=name,
            hosts=(host,),
            names=(covering,),
            fingerprint=found.fingerprint,
            expires=found.expires,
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
        found = read_tls_secret(secret.chain, secret.key)
        if isinstance(found, str):
            return _Problem(found)
        if found.expires < self.now:
            return _Problem(f"holds a certificate that expired on {_time(found.expires)}", "renew it")
        if found.starts > self.now + _CLOCK_SKEW:
            return _Problem(f"holds a certificate that is not valid until {_time(found.starts)}", "check the clocks")
        return found

    def _fitted(self, route: Route, certificates: list[Certificate]) -> Route:
        """The rules must be published whatever becomes of the certificates, since they may restrict access."""
        kept = len(certificates)
        while True:
            fitted = route.model_copy(update={"certificates": tuple(certificates[:kept])})
            if not (kept and size_problem(without_decomposed(encode(fitted)))):
                break
            kept -= max(1, kept // 16)
        if left_out := [host for each in certificates[kept:] for host in each.hosts]:
            self.findings.error(
                route.object, f"its route has no room in Consul for the certificates of {_some(left_out)}; split it"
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
            found = read_tls_secret(secret.chain, secret.key) if secret and not certificate.sealed else ""
            if isinstance(found, TlsSecret) and found.fingerprint == certificate.fingerprint:
                pairs[found.fingerprint] = found.pair
    return pairs


@lru_cache(maxsize=CACHED_SECRETS)
def _sealed(pair: KeyPair, recipients: tuple[str, ...]) -> str:
    """Cached, so that one process plans the same value each time."""
    return seal(pair.chain + pair.key, recipients) if recipients else ""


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


def _some(hosts: Sequence[str]) -> str:
    more = len(hosts) - _HOSTS_NAMED
    return ", ".join(hosts[:_HOSTS_NAMED]) + (f" and {more} more" if more > 0 else "")


def _time(moment: datetime) -> str:
    return f"{moment:%Y-%m-%d at %H:%M} UTC"
