"""Throw-away keys and certificates for loopback."""

import datetime
import ipaddress

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID


def write_key(path):
    key = ec.generate_private_key(ec.SECP256R1())
    path.touch(mode=0o600)
    pem, form = serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL
    path.write_bytes(key.private_bytes(pem, form, serialization.NoEncryption()))
    return key


def write_certificates(dir):
    """Writes ca.crt, and server.crt and client.crt signed by it, each with its .key."""
    ca_key = write_key(dir / "ca.key")
    signs_certificates = x509.KeyUsage(True, False, False, False, False, True, True, False, False)
    _write_certificate(dir, "ca", ca_key, ca_key, [x509.BasicConstraints(True, None), signs_certificates])
    hosts = x509.SubjectAlternativeName([x509.DNSName("localhost"), x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    uses = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH])
    for name in ("server", "client"):
        _write_certificate(dir, name, write_key(dir / f"{name}.key"), ca_key, [hosts, uses])


def _name(name):
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"sandbox {name}")])


def _write_certificate(dir, name, key, ca_key, extensions):
    now = datetime.datetime.now(datetime.UTC)
    builder = x509.CertificateBuilder(
        issuer_name=_name("ca"),
        subject_name=_name(name),
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - datetime.timedelta(days=1),
        not_valid_after=now + datetime.timedelta(days=365),
    )
    identifiers = [
        x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key()),
    ]
    for extension in extensions + identifiers:
        builder = builder.add_extension(extension, critical=isinstance(extension, x509.BasicConstraints))
    (dir / f"{name}.crt").write_bytes(builder.sign(ca_key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM))
