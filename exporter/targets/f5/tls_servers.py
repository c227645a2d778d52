"""The certificates of an HTTPS port. Each is bound to its hosts by SNI, whatever other names it has."""

from typing import Any

from exporter.model.resources import Resource, SecretInput
from exporter.model.routes import Certificate
from exporter.targets.cloud.assembly import Assembly
from exporter.targets.cloud.cloud_sites import Entrance
from exporter.targets.cloud.host_tables import wildcard_of
from exporter.targets.cloud.members import some_of
from exporter.targets.f5.as3_pools import Application
from exporter.targets.f5.f5_options import DeviceCertificate, F5Options

KEY_AND_CERTIFICATE = "f5bigip:index/sslKeyCert:SslKeyCert"


def add_tls_server(entrance: Entrance, application: Application, provider: Resource) -> dict[str, str]:
    assembly = application.assembly
    options: F5Options = assembly.plan.options
    served = {(each.route.object, each.rule.host) for each in entrance.branches}
    by_host, namespaces = dict(options.certificates), {}
    for route in entrance.routes:
        for certificate in route.certificates:
            for host in (
                each for each in certificate.hosts if (route.object, each) in served and each not in namespaces
            ):
                by_host[host], namespaces[host] = _upload(certificate, assembly, provider), route.namespace
    bare: dict[str, list[str]] = {}
    for branch in entrance.branches:
        if (name := branch.rule.host) and name not in by_host:
            wildcard = wildcard_of(name)
            if namespaces.get(wildcard, branch.route.namespace) != branch.route.namespace:
                # Or the device would show it another namespace's wildcard certificate.
                by_host[name] = options.certificates.get(wildcard, options.default_certificate)
            if by_host.get(name, by_host.get(wildcard, options.default_certificate)) is options.default_certificate:
                bare.setdefault(branch.route.object, []).append(name)
    for owner, hosts in bare.items() if "default_certificate" not in options.model_fields_set else ():
        advice = "name a Secret in spec.tls, or add the host to the balancer's f5.certificates"
        assembly.findings.warn(owner, f"{some_of(sorted(set(hosts)))} gets the device's own certificate; {advice}")

    def named(certificate: DeviceCertificate) -> str:
        return application.add("Certificate", certificate.model_dump_json(), _pointers(certificate))["use"]

    listed: list[dict[str, Any]] = [{"certificate": named(options.default_certificate), "sniDefault": True}]
    listed += [{"certificate": named(each), "matchToSNI": host} for host, each in sorted(by_host.items())]
    old_versions = {"tls1_0Enabled": False, "tls1_1Enabled": False}
    return application.add("TLS_Server", entrance.name, {"certificates": listed} | old_versions)


def _pointers(certificate: DeviceCertificate) -> dict[str, Any]:
    paths = {"certificate": certificate.certificate, "privateKey": certificate.key, "chainCA": certificate.chain}
    return {name: {"bigip": path} for name, path in paths.items() if path}


def _upload(certificate: Certificate, assembly: Assembly, provider: Resource) -> DeviceCertificate:
    """Kept out of the declaration, so that previews can show that. A renewal is made before the old one goes."""
    logical = f"certificate/{certificate.fingerprint[:32]}"
    name = assembly.cloud_name(logical, 80)
    # The key of a last good certificate is not at hand. The device has it, and the contents count only at creation.
    pair = assembly.plan.key_pairs.get(certificate.fingerprint)
    inputs = {"partition": "Common", "certName": f"{name}.crt", "keyName": f"{name}.key"}
    contents = {
        "certContent": SecretInput(pair.chain if pair else ""),
        "keyContent": SecretInput(pair.key if pair else ""),
    }
    # One at a time: the provider keeps a single open transaction for all of its requests.
    last = [each for each in assembly.resources.values() if each.type == KEY_AND_CERTIFICATE][-1:]
    options: dict[str, Any] = {"provider": provider.id, "ignore_changes": tuple(contents)}
    assembly.add(KEY_AND_CERTIFICATE, logical, inputs | contents, last, **options)
    path = f"/Common/{name}"
    return DeviceCertificate(certificate=f"{path}.crt", key=f"{path}.key", chain=f"{path}.crt")
