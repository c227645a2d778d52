"""Opens the certificates that stacks have sealed to this balancer's keys."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, load_pem_private_key

from exporter.errors import ExporterError
from exporter.sealing import PrivateKey, load_private_keys, public_key, unseal


@dataclass(frozen=True)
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
        self._opened = {each: self._opened.get(each) or self._open(each) for each in sealed}
        return self._opened

    def _open(self, sealed: str) -> Unsealed | str:
        if not self._keys:
            return "this agent has no --private-key"
        try:
            return parse_pair(unseal(sealed, self._keys))
        except ExporterError as error:
            return str(error)

    def _load(self) -> list[PrivateKey]:
        keys = []
        for path in self._paths:
            files = sorted(path.glob("[!.]*")) if path.is_dir() else [path]
            if not files:
                raise ExporterError(f"--private-key: the folder {path} is empty; put the balancer's key in it")
            keys += [key for file in files for key in load_private_keys(file)]
        return keys


def parse_pair(pem: str) -> Unsealed:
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
    public = b"".join(each.public_bytes(Encoding.PEM) for each in chain)
    private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    is_rsa = isinstance(key, rsa.RSAPrivateKey)
    return Unsealed(
        (public + private).decode(), hashlib.sha256(public).hexdigest(), chain[0].not_valid_after_utc, is_rsa
    )
