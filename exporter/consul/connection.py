"""Finds Consul by the provider's own settings and variables, so that our reads and its writes go to one place."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from exporter.errors import ExporterError
from exporter.model.annotations import BOOLEANS
from exporter.proxies import proxy_for


@dataclass(frozen=True)
class ConsulConnection:
    url: str
    datacenter: str = ""
    namespace: str = ""
    partition: str = ""
    token: str = field(default="", repr=False)
    basic_auth: str = field(default="", repr=False)
    ca_file: str = ""
    ca_path: str = ""
    ca_pem: str = ""
    cert_file: str = ""
    key_file: str = ""
    server_name: str = ""
    verify: bool = True
    proxy: str = field(default="", repr=False)  # it may hold a password
    # What a key's resource must name. The provider ignores consul:namespace, but does obey the variable, and a
    # namespace that is newly named replaces the resource, which deletes the key if it stays where it was.
    keys_namespace: str = ""


def resolve_consul(config: Mapping[str, str], environ: Mapping[str, str], base: Path = Path()) -> ConsulConnection:
    """`config` holds the `consul:` keys without that prefix. Relative paths start at `base`, as the provider's do."""

    def lookup(key: str, *variables: str) -> str:
        return next(filter(None, [config.get(key), *(environ.get(name) for name in variables)]), "")

    def path(key: str, *variables: str) -> str:
        value = lookup(key, *variables)
        return str(base / value) if value else ""

    address = lookup("address", "CONSUL_ADDRESS", "CONSUL_HTTP_ADDR") or "localhost:8500"
    scheme = lookup("scheme", "CONSUL_SCHEME", "CONSUL_HTTP_SCHEME")
    scheme = scheme or ("https" if BOOLEANS.get(lookup("", "CONSUL_HTTP_SSL")) else "http")
    given, separator, rest = address.partition("://")
    if separator:
        # Consul's Go client lets https:// override the scheme, but not http://.
        address, scheme = rest, scheme if given == "http" else given
    if scheme not in ("http", "https"):
        raise ExporterError(f"consul:address: the scheme {scheme!r} is not supported; use http or https")
    if "@" in address:
        raise ExporterError("consul:address holds credentials; put them in CONSUL_HTTP_AUTH instead")
    url = f"{scheme}://{address.rstrip('/')}"
    namespace = lookup("namespace", "CONSUL_NAMESPACE")
    is_implied = namespace in ("", environ.get("CONSUL_NAMESPACE") or "default")
    return ConsulConnection(
        url=url,
        datacenter=lookup("datacenter"),
        namespace=namespace,
        partition=lookup("", "CONSUL_PARTITION"),
        token=_token(path("", "CONSUL_HTTP_TOKEN_FILE"), lookup("", "CONSUL_TOKEN", "CONSUL_HTTP_TOKEN")),
        basic_auth=lookup("", "CONSUL_HTTP_AUTH"),
        ca_file=path("caFile", "CONSUL_CA_FILE", "CONSUL_CACERT"),
        ca_path=path("caPath", "CONSUL_CAPATH"),
        ca_pem=lookup("caPem"),
        cert_file=path("certFile", "CONSUL_CERT_FILE", "CONSUL_CLIENT_CERT"),
        key_file=path("keyFile", "CONSUL_KEY_FILE", "CONSUL_CLIENT_KEY"),
        server_name=lookup("", "CONSUL_TLS_SERVER_NAME"),
        verify=not BOOLEANS.get(lookup("insecureHttps")) and BOOLEANS.get(lookup("", "CONSUL_HTTP_SSL_VERIFY"), True),
        proxy=proxy_for(url, environ),
        keys_namespace="" if is_implied else namespace,
    )


def _token(file: str, variable: str) -> str:
    """The variable beats the file, as it does in the provider."""
    try:
        token = variable or (Path(file).read_text().strip() if file else "")
    except (OSError, UnicodeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        raise ExporterError(f"CONSUL_HTTP_TOKEN_FILE: cannot read {file}: {reason}") from None
    if not (token.isascii() and token.isprintable()):
        raise ExporterError("the Consul token holds a line break or another stray character; set it to the token alone")
    return token
