"""The end of `plan --ingress-nginx`: the settings that match each controller, and which Ingresses move unchanged."""

import json
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from fnmatch import fnmatchcase
from typing import Any
from urllib.parse import urlsplit

from exporter.errors import ExporterError
from exporter.frozen import frozen
from exporter.kube.ingress_nginx import Controller
from exporter.model.annotations import BOOLEANS, NGINX, PROXY_PROTOCOL
from exporter.model.findings import Finding, Findings, listed, quoted
from exporter.model.objects import Ingress
from exporter.model.settings import Settings, parse_settings
from exporter.pipeline import Run
from exporter.report.formats import Line
from exporter.sources.base import for_ingress

# What a controller's flags and ConfigMaps mean for the balancer that takes its place.

# Keys that protect every Ingress, and the annotations with which one Ingress has its own say.
_PER_INGRESS = {
    "whitelist-source-range": ("whitelist-source-range", "allowlist-source-range"),
    "allowlist-source-range": ("allowlist-source-range", "whitelist-source-range"),
    "denylist-source-range": ("denylist-source-range",),
    "global-auth-url": ("auth-url",),
    "force-ssl-redirect": ("force-ssl-redirect",),
    "proxy-body-size": ("proxy-body-size",),
    "custom-http-errors": ("custom-http-errors",),
}
# Keys that protect, and that no annotation replaces. The first pattern that fits applies.
_LOST_PROTECTIONS = {
    "block-cidrs": f"add its ranges to {NGINX}denylist-source-range on each Ingress",
    "bind-address": "give the balancer an address that only the same clients can reach",
    "*-snippet": "do its work in the agent's templates",
    "ssl-ciphers ssl-protocols ssl-ecdh-curve": "set it in the agent's templates",
    "block-* *modsecurity* *owasp* limit-rate global-rate-limit* plugins": "do that in the application or a gateway",
}
_TIMEOUTS = ("proxy-connect-timeout", "proxy-read-timeout", "proxy-send-timeout")
# These tune nginx itself, or only adjust what another key turns on.
_TUNING = (
    "*buffer* *hash-bucket-size *hash-max-size worker-* max-worker-* *keepalive* keep-alive* ssl-session-* reuse-port "
    "enable-multi-accept enable-aio-write enable-serial-reloads lua-shared-dicts allow-snippet-annotations "
    "annotations-risk-level annotation-value-word-blocklist strict-validate-path-type server-tokens error-log-* "
    "allow-cross-namespace-resources"
)
_TRANSLATED = (
    "hsts hsts-* ssl-redirect use-forwarded-headers enable-real-ip use-proxy-protocol proxy-real-ip-cidr add-headers "
    "proxy-set-headers hide-headers"
)
_STREAM = re.compile(r"([-a-z0-9]+)/([-a-z0-9]+):([-a-z0-9]+)(?::(proxy)?(?::(proxy)?)?)?", re.IGNORECASE)


@dataclass
class _Translation:
    balancer: str
    settings: dict[str, Any] = field(default_factory=dict)  # of the balancer
    manifests: list[dict[str, Any]] = field(default_factory=list)  # in place of the TCP and UDP services
    findings: Findings = field(default_factory=Findings)
    exposed: set[str] = field(default_factory=set)  # the Ingresses that would lose a protection

    @property
    def overrides(self) -> list[str]:
        """As `--set` takes them."""
        return [f"balancers.{self.balancer}.{name}={json.dumps(value)}" for name, value in self.settings.items()]


def _translate(controller: Controller, balancer: str, settings: Settings, ingresses: Sequence[Ingress]) -> _Translation:
    """`ingresses` are those that the balancer serves."""
    return _Translator(controller, _Translation(balancer), settings, ingresses).translate()


def _fits(key: str, patterns: str) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns.split())


def _words(text: str) -> list[str]:
    return text.replace(",", " ").split()


class _Translator:
    def __init__(
        self, controller: Controller, result: _Translation, settings: Settings, ingresses: Sequence[Ingress]
    ) -> None:
        self.controller, self.result, self.settings, self.ingresses = controller, result, settings, ingresses
        self.data = controller.data_of("configmap")
        self.owner = f"ConfigMap/{controller.flags['configmap']}" if self.data else controller.owner

    def translate(self) -> _Translation:
        self._flags()
        self._https()
        self._proxies()
        self._headers()
        self._tenants()
        for key in sorted(self.data):
            self._other_key(key)
        self._streams("tcp-services-configmap")
        self._streams("udp-services-configmap")
        return self.result

    def _is_on(self, key: str, default: bool = False) -> bool:
        return BOOLEANS.get(self.data.get(key, ""), default)

    def _set(self, name: str, value: Any) -> None:
        """What the operator has set already stays."""
        balancer = self.settings.balancers[self.result.balancer]
        given = balancer.model_dump(by_alias=True, exclude_unset=True, mode="json")
        if name in given:
            return
        trial = {key: given[key] for key in ("target", "address", balancer.target) if key in given} | {name: value}
        try:
            parse_settings({"clusterId": "trial", "balancers": {self.result.balancer: trial}})
        except ExporterError as error:
            self._lose(f"it needs the balancer's {name}, which cannot be set to match ({error.problems[0]})")
        else:
            self.result.settings[name] = value

    def _lose(self, message: str, exposed: Sequence[Ingress] | None = None) -> None:
        self.result.findings.error(self.owner, message)
        self.result.exposed.update(ingress.owner for ingress in (self.ingresses if exposed is None else exposed))

    def _warn(self, message: str) -> None:
        self.result.findings.warn(self.owner, message)

    def _flags(self) -> None:
        flags, owner, findings = self.controller.flags, self.controller.owner, self.result.findings
        for ref in (ref for ref, data in self.controller.config_maps.items() if data is None):
            if ref in (flags.get("tcp-services-configmap"), flags.get("udp-services-configmap")):
                findings.warn(owner, f"its ConfigMap {quoted(ref)} is missing or forbidden, so no port is listed")
            else:
                self._lose(f"the ConfigMap {quoted(ref)} is missing or forbidden, and may protect every Ingress")
        if (prefix := flags.get("annotations-prefix", NGINX).rstrip("/")) != NGINX.rstrip("/"):
            self._lose(f"--annotations-prefix is {quoted(prefix)}, which is not read; rename them to {NGINX}")
        if BOOLEANS.get(flags.get("watch-ingress-without-class", "")) and not self.settings.default_balancer:
            self._set("default", True)
        if namespace := flags.get("watch-namespace"):
            self._set("namespaces", [namespace])
        if flags.get("watch-namespace-selector"):
            self._lose("--watch-namespace-selector hides other namespaces; list its own in the balancer's namespaces")
        if secret := flags.get("default-ssl-certificate"):
            findings.warn(owner, f"give the agents its default certificate, {quoted(secret)}, as default/tls.crt")
        if service := flags.get("default-backend-service"):
            findings.warn(owner, f"name its default backend, {quoted(service)}, in the balancer's defaultBackend")

    def _https(self) -> None:
        if not self._is_on("ssl-redirect", True):
            self._set("sslRedirect", False)
        if self._is_on("hsts", True):
            parts = [f"max-age={self.data.get('hsts-max-age') or 31536000}"]
            parts += ["includeSubDomains"] if self._is_on("hsts-include-subdomains", True) else []
            self._set("hsts", "; ".join(parts + (["preload"] if self._is_on("hsts-preload") else [])))

    def _proxies(self) -> None:
        ranges = _words(self.data.get("proxy-real-ip-cidr", "0.0.0.0/0"))
        switches = {"use-proxy-protocol": "acceptProxyProtocol"}
        switches |= dict.fromkeys(("use-forwarded-headers", "enable-real-ip"), "trustedProxies")
        for key, name in switches.items():
            if self._is_on(key) and any(network.endswith("/0") for network in ranges):
                self._warn(f"{key} believes every client; list your own proxies' ranges in the balancer's {name}")
            elif self._is_on(key):
                self._set(name, ranges)

    def _headers(self) -> None:
        hidden = dict.fromkeys(_words(self.data.get("hide-headers", "")), "")
        for key, name, removed in (
            ("proxy-set-headers", "requestHeaders", {}),
            ("add-headers", "responseHeaders", hidden),
        ):
            headers = dict(self.controller.config_maps.get(self.data.get(key, "")) or {})
            for header in [header for header, value in headers.items() if "$" in value]:
                self._lose(f"{key} sets {quoted(header)} from a variable of nginx; set it in the agent's templates")
                del headers[header]
            if headers or removed:
                self._set(name, removed | headers)

    def _tenants(self) -> None:
        """What ingress-nginx lets any namespace do, as far as these Ingresses do it."""
        users: dict[str, set[str]] = {}
        for ingress in self.ingresses:
            for host in ingress.ruled_hosts:
                users.setdefault(host, set()).add(ingress.namespace)
        if any(len(namespaces) > 1 for namespaces in users.values()):
            self._set("hostSharing", "any")
        lenders = {lender for ingress in self.ingresses for lender in _login_namespaces(ingress, users)}
        if lenders:
            self._set("loginNamespaces", sorted(lenders))

    def _other_key(self, key: str) -> None:
        """No value is quoted, since a snippet or a URL may hold a password."""
        value = self.data[key]
        if value.lower() in ("", "0", "false", "off") and (key in _PER_INGRESS or _advice_for(key)):
            return
        if key in _PER_INGRESS:
            self._per_ingress(key)
        elif advice := _advice_for(key):
            self._lose(f"{key} protects every Ingress, and does not carry over; {advice}")
        elif key in _TIMEOUTS:
            self._warn(f"{key} does not carry over; set {NGINX}{key} on each Ingress that needs it")
        elif not _fits(key, f"{_TRANSLATED} {_TUNING}"):
            self._warn(f"the key {quoted(key)} does not carry over; check that nothing depends on it")

    def _per_ingress(self, key: str) -> None:
        endings = _PER_INGRESS[key]

        def is_covered(ingress: Ingress) -> bool:
            notes = {name.rpartition("/")[2]: value for name, value in ingress.annotations.items()}
            opts_out = key == "global-auth-url" and BOOLEANS.get(notes.get("enable-global-auth", "")) is False
            return opts_out or any(notes.get(ending) for ending in endings)

        if exposed := [ingress for ingress in self.ingresses if not is_covered(ingress)]:
            names = listed([ingress.ref for ingress in exposed])
            self._lose(f"{key} does not carry over; set {NGINX}{endings[0]} on {names}", exposed)
        else:
            self._warn(f"{key} does not carry over; every Ingress has its own, but a new one will need it too")

    def _streams(self, flag: str) -> None:
        owner, findings = f"ConfigMap/{self.controller.flags.get(flag)}", self.result.findings
        for port, target in sorted(self.controller.data_of(flag).items()):
            entry = _STREAM.fullmatch(target)
            if not (entry and re.fullmatch("[0-9]{1,5}", port)):
                findings.warn(owner, f"the entry {quoted(port)} is not PORT: namespace/service:port, so it is left out")
                continue
            namespace, service, service_port, takes_proxy, sends_proxy = entry.groups()
            data = {"class": self.result.balancer, "target-service-name": service, "target-port-name": service_port}
            metadata = {"name": f"{service}-{flag[:3]}-{port}", "namespace": namespace, "labels": self._labels()}
            self.result.manifests.append(
                {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data | {"bind-port": port}}
            )
            if takes_proxy:
                findings.warn(owner, f"port {port} takes the PROXY protocol; list its senders in acceptProxyProtocol")
            if sends_proxy:
                findings.warn(owner, f'port {port} sends the PROXY protocol; set {PROXY_PROTOCOL}: "*" on {service}')

    def _labels(self) -> dict[str, str]:
        return dict(re.findall(r"(?:^|,)\s*([-\w./]+)\s*==?\s*([-\w.]*)", self.settings.config_map_label))


def _advice_for(key: str) -> str | None:
    return next((advice for patterns, advice in _LOST_PROTECTIONS.items() if _fits(key, patterns)), None)


def _login_namespaces(ingress: Ingress, users: Mapping[str, set[str]]) -> Iterator[str]:
    """The other namespaces whose CAs, Services or hosts its logins use."""
    notes = ingress.annotations
    named = {notes.get(f"{NGINX}auth-tls-secret", "").strip().rpartition("/")[0]}
    try:
        host = urlsplit(notes.get(f"{NGINX}auth-url", "").strip()).hostname or ""
    except ValueError:
        host = ""
    if service := re.fullmatch(r"[-\w]+\.([-\w]+)\.svc(\..*)?", host):
        named.add(service[1])
    elif host:
        named |= users.get(host, set())
    yield from (name for name in named - {ingress.namespace} if re.fullmatch("[a-z0-9][-a-z0-9]{0,62}", name))


# Which Ingresses move unchanged.

# Warnings about the trial itself, which no change to a manifest would end.
_OF_THE_TRIAL = (
    "another controller wrote",
    "has no publicKey",
    "is not in the manifests",
    "may not be read by",
)


@frozen
class Migration:
    translations: Sequence[_Translation]
    findings: Sequence[Finding]  # about the controllers
    unread: frozenset[str]  # the balancers whose controller was not found

    @property
    def overrides(self) -> list[str]:
        return list(dict.fromkeys(override for part in self.translations for override in part.overrides))

    @property
    def manifests(self) -> list[dict[str, Any]]:
        return [manifest for part in self.translations for manifest in part.manifests]

    @property
    def has_errors(self) -> bool:
        return any(finding.severity == "error" for finding in self.findings)


def _ingresses(run: Run) -> dict[str, list[Ingress]]:
    """By balancer."""
    settings, by_balancer = run.config.settings, dict[str, list[Ingress]]()
    for subject in run.inputs.snapshot.objects:
        if not (isinstance(subject, Ingress) and settings.covers(subject.namespace)):
            continue
        if balancer := for_ingress(subject, settings).balancer:
            by_balancer.setdefault(balancer, []).append(subject)
    return by_balancer


def migration_of(controllers: Sequence[Controller], run: Run, settings: Settings) -> Migration:
    """`settings` are those that the operator gave."""
    ingresses, findings, translations = _ingresses(run), Findings(), []
    for controller in controllers:
        balancer = settings.classes.get(controller.ingress_class)
        # An IngressClass can have another name than the controller's flag gives.
        if not balancer and len(controllers) == len(settings.balancers) == 1:
            balancer = next(iter(settings.balancers))
        if balancer:
            translations.append(_translate(controller, balancer, settings, ingresses.get(balancer, [])))
            findings.update(translations[-1].findings)
        else:
            message = f"no balancer has its class, {quoted(controller.ingress_class)}, so its settings are not read"
            findings.warn(controller.owner, message)
    unread = frozenset(ingresses.keys() - {part.balancer for part in translations})
    for name in unread:
        findings.error(
            f"Balancer/{name}",
            "no controller of its class was found, so any allow list or login for all its Ingresses is unknown; "
            "allow list on deployments and daemonsets, or add the controller and its ConfigMaps to the manifests",
        )
    return Migration(translations, sorted(findings), unread)


def outcomes(migration: Migration, run: Run) -> dict[str, list[str]]:
    """The Ingresses that move `unchanged`, that move `withWarnings`, and that `needChanges` first."""
    failing = {error.object for error in run.plan.errors}.union(*(part.exposed for part in migration.translations))
    served = {route.owner for route in run.plan.routes}
    warned = {
        finding.object for finding in run.plan.findings if not any(text in finding.message for text in _OF_THE_TRIAL)
    }
    result: dict[str, list[str]] = {"unchanged": [], "withWarnings": [], "needChanges": []}
    for owner in sorted(ingress.owner for ingresses in _ingresses(run).values() for ingress in ingresses):
        is_stuck = owner in failing or owner not in served
        result["needChanges" if is_stuck else "withWarnings" if owner in warned else "unchanged"].append(owner)
    return result


def migration_lines(migration: Migration, run: Run) -> Iterator[Line]:
    yield "", ""
    if migration.overrides:
        yield "Settings that match ingress-nginx, which the plan above includes", "bold"
        yield from ((f"  --set {shlex.quote(override)}", "") for override in migration.overrides)
        yield "", ""
    if migration.manifests:
        yield "ConfigMaps for its TCP and UDP services, each of which takes an address from the pool", "bold"
        yield from ((f"  {json.dumps(manifest)}", "") for manifest in migration.manifests)
        yield "", ""
    for finding in migration.findings:
        yield f"{finding.severity}: {finding}", "red" if finding.severity == "error" else "yellow"
    unchanged, warned, stuck = map(len, outcomes(migration, run).values())
    proviso = ", unless the controller's settings restrict them" if migration.unread else ""
    counts = f"{unchanged} of {unchanged + warned + stuck} Ingresses move unchanged{proviso}"
    yield f"{counts}; {warned} with a warning, and {stuck} after a change.", "bold"


def migration_json(migration: Migration, run: Run) -> dict[str, Any]:
    findings = [
        {name: value for name, value in asdict(finding).items() if name in ("severity", "object", "message")}
        for finding in migration.findings
    ]
    listed = {"settings": migration.overrides, "manifests": migration.manifests, "findings": findings}
    return listed | outcomes(migration, run)
