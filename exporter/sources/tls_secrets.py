"""Reads and checks a TLS Secret. No message quotes any of its content."""

import hashlib
import re
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, load_pem_private_key

from exporter.model.fields import HOST_PATTERN
from exporter.model.objects import KeyPair
from exporter.sources.draft import wildcard_of

MAX_SECRET_BYTES = 64 * 1024
RSA_BITS = range(2048, 8192 + 1)  # OpenSSL refuses a shorter key, and a longer one slows every handshake
_CURVES = (ec.SECP256R1, ec.SECP384R1, ec.SECP521R1)
_UNREADABLE = (
    ValueError,
    UnsupportedAlgorithm,
    x509.InvalidVersion,
    x509.DuplicateExtension,
    x509.UnsupportedGeneralNameType,
)
CACHED_SECRETS = 16384


@dataclass(frozen=True)
class TlsSecret:
    pair: KeyPair
    fingerprint: str
    names: frozenset[str]
    starts: datetime
    expires: datetime

    def name_for(self, host: str) -> str | None:
        return next((name for name in (host, wildcard_of(host)) if name in self.names), None)


@lru_cache(maxsize=CACHED_SECRETS)
def read_tls_secret(chain_pem: bytes, key_pem: bytes) -> TlsSecret | str:
    """Its content, or what is wrong with it. `is_sound` completes the check."""
    if not (chain_pem and key_pem):
        return f"has no {'tls.key' if chain_pem else 'tls.crt'}"
    if len(chain_pem) + len(key_pem) > MAX_SECRET_BYTES:
        return f"is larger than {MAX_SECRET_BYTES // 1024} KiB"
    try:
        chain = x509.load_pem_x509_certificates(chain_pem)
        leaf, names, public = chain[0], _names(chain[0]), chain[0].public_key()
    except _UNREADABLE:
        return "has a tls.crt that is not a chain of certificates in PEM"
    try:
        key = load_pem_private_key(key_pem, password=None, unsafe_skip_rsa_key_validation=True)
    except TypeError:
        return "has a tls.key that needs a password"
    except _UNREADABLE:
        return "has a tls.key that is not a private key in PEM"
    if not _is_servable(key):
        return "has a key that is none of RSA with 2,048 to 8,192 bits, P-256, P-384, P-521 and Ed25519"
    if key.public_key() != public:
        return "has a tls.key that does not belong to the first certificate of its tls.crt"
    pair = KeyPair(
        b"".join(each.public_bytes(Encoding.PEM) for each in chain).decode(),
        key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode(),
    )
    fingerprint = hashlib.sha256(b"".join(each.public_bytes(Encoding.DER) for each in chain)).hexdigest()
    return TlsSecret(pair, fingerprint, names, leaf.not_valid_before_utc, leaf.not_valid_after_utc)


@lru_cache(maxsize=CACHED_SECRETS)
def is_sound(pair: KeyPair) -> bool:
    """Tests an RSA key's primes, which is too slow to repeat in every run for the keys that are already published."""
    try:
        load_pem_private_key(pair.key.encode(), password=None)
    except ValueError:
        return False
    return True


def _is_servable(key: object) -> bool:
    if isinstance(key, rsa.RSAPrivateKey):
        return key.key_size in RSA_BITS
    if isinstance(key, ec.EllipticCurvePrivateKey):
        return isinstance(key.curve, _CURVES)
    return isinstance(key, ed25519.Ed25519PrivateKey)


def _names(leaf: x509.Certificate) -> frozenset[str]:
    """The common name counts only in a certificate that lists no other."""
    try:
        listed = leaf.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        names = listed.get_values_for_type(x509.DNSName)
    except x509.ExtensionNotFound:
        names = [str(each.value) for each in leaf.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)]
    return frozenset(name.lower() for name in names if re.fullmatch(HOST_PATTERN, name.lower()))
