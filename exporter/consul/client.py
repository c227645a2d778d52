"""Finds Consul as its provider does, and speaks its HTTP API with time-outs, bounded retries and clear errors."""

import base64
import json
import ssl
from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

import urllib3

from exporter.errors import ExporterError
from exporter.frozen import frozen
from exporter.http_clients import connection_pool, proxy_for, without_login
from exporter.model.annotations import BOOLEANS
from exporter.model.published import ConsulConnection as ConsulConnection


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
    skips_verifying = BOOLEANS.get(lookup("insecureHttps"))
    if skips_verifying and scheme != "https":
        raise ExporterError(
            "consul:insecureHttps needs consul:scheme set to https, whatever the address starts with, or Pulumi's "
            "provider refuses it; set that, or remove consul:insecureHttps"
        )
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
        verify=not skips_verifying and BOOLEANS.get(lookup("", "CONSUL_HTTP_SSL_VERIFY"), True),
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


CONNECT_SECONDS = 5
READ_SECONDS = 30
RETRIES = 3
CONNECTIONS = 4


class ConsulDenied(ExporterError):
    """The token lacks a permission."""


@frozen
class KeyValue:
    key: str
    value: bytes
    flags: int
    modify_index: int
    session: str | None


@frozen
class KeyListing:
    entries: list[KeyValue]
    index: int


class ConsulClient:
    def __init__(self, connection: ConsulConnection, retries: int = RETRIES) -> None:
        self.connection = connection
        self._retry = urllib3.Retry(
            total=retries,
            redirect=False,
            backoff_factor=0.3,
            allowed_methods=["GET"],
            status_forcelist=[429, 500, 502, 503, 504],
            respect_retry_after_header=False,
            raise_on_status=False,
        )
        headers = urllib3.make_headers(basic_auth=connection.basic_auth or None)
        if connection.token:
            headers["X-Consul-Token"] = connection.token
        tls = _tls_options(connection) if connection.url.startswith("https") else {}
        self._pool = connection_pool(connection.proxy, headers=headers, maxsize=CONNECTIONS, **tls)

    def send(
        self,
        method: str,
        path: str,
        query: Mapping[str, str] | None = None,
        body: Any = None,
        wait: float = 0,
        retry: bool = True,
    ) -> urllib3.BaseHTTPResponse:
        """Any answer but 403. Bytes are sent as they are, and any other body as JSON.

        `wait` is how long a blocking query may take.
        """
        to = self.connection
        scope = {"dc": to.datacenter, "ns": to.namespace, "partition": to.partition}
        parameters = {name: value for name, value in scope.items() if value} | dict(query or {})
        if method == "GET":
            # Otherwise a new leader answers before it has applied its log, and live keys look deleted.
            parameters["consistent"] = "true"
        try:
            response = self._pool.request(
                method,
                f"{to.url}/v1/{quote(path)}?{urlencode(parameters)}",
                body=body if body is None or isinstance(body, bytes) else json.dumps(body),
                retries=self._retry if retry else False,
                redirect=False,
                timeout=urllib3.Timeout(connect=CONNECT_SECONDS, read=READ_SECONDS + wait * 1.1),
            )
        except urllib3.exceptions.HTTPError as error:
            reason = getattr(error, "reason", None) or error
            way = f" through the proxy {without_login(to.proxy)}" if to.proxy else ""
            raise ExporterError(
                f"Consul at {to.url} did not answer {method} /v1/{path}{way}: {reason.__cause__ or reason}. "
                "Check consul:address (or CONSUL_HTTP_ADDR), the TLS settings, and that Consul is up."
            ) from None
        if response.status == 403:
            access = "read" if method == "GET" else "write"
            is_listing = method == "GET" and parameters.keys() & {"recurse", "keys"}
            raise ConsulDenied(
                f"Consul at {to.url} refused {method} /v1/{path} (403 {self._reason(response)}). "
                f"Set CONSUL_HTTP_TOKEN to a token whose policy has {access} access to it."
                + (' If Consul has enable_key_list_policy, that takes policy = "list".' if is_listing else "")
            )
        return response

    def call(self, method: str, path: str, query: Mapping[str, str] | None = None, body: Any = None) -> Any:
        """The decoded answer, or None for 404."""
        return self.decode(method, path, self.send(method, path, query, body))

    def get(self, key: str) -> KeyValue | None:
        listed = self.call("GET", f"kv/{key}")
        return _entry(listed[0]) if listed else None

    def names(self, prefix: str, index: int = 0, wait: float = 0) -> tuple[Sequence[str], int]:
        """The keys' names alone, and their index. It blocks as `list` does."""
        return self._under(prefix, {"keys": "true"} | blocking(index, wait), wait)

    def index_of(self, prefix: str) -> int:
        """That of the last write or deletion under the prefix."""
        return self._under(prefix, {"keys": "true", "separator": "/"})[1]

    def list(self, prefix: str, index: int = 0, wait: float = 0, checked: bool = True) -> KeyListing:
        """Every key under `prefix`. With `index`, blocks until something changes or `wait` seconds pass.

        `checked` makes sure that the token may read the prefix, which takes one more request.
        """
        listed, new_index = self._under(prefix, {"recurse": "true"} | blocking(index, wait), wait)
        if checked and not (index and listed):
            # A list that the token may not read looks empty. A plain read is refused instead.
            self.get(prefix)
        return KeyListing([_entry(raw) for raw in listed], new_index)

    def _under(self, prefix: str, query: Mapping[str, str], wait: float = 0) -> tuple[Any, int]:
        response = self.send("GET", f"kv/{prefix}", query, wait=wait)
        listed = self.decode("GET", f"kv/{prefix}", response) or []
        if is_filtered(response):
            raise ConsulDenied(f"Consul hid some keys under {prefix} from this token. Give it read access to them all.")
        return listed, int(response.headers["X-Consul-Index"])

    def decode(
        self, method: str, path: str, response: urllib3.BaseHTTPResponse, statuses: Container[int] = (200, 404)
    ) -> Any:
        """The answer's JSON, or None for 404. A status that is not among `statuses` raises."""
        where = f"Consul at {self.connection.url} answered {method} /v1/{path}"
        if response.status not in statuses:
            raise ExporterError(
                f"{where} with {response.status} {self._reason(response)}. "
                "Check consul:datacenter and consul:scheme, and that Consul has a leader."
            )
        # A proxy's or another server's 404 must not pass for an empty prefix.
        is_consul = method != "GET" or not path.startswith("kv/") or "X-Consul-Index" in response.headers
        try:
            if is_consul:
                return None if response.status == 404 else json.loads(response.data)
        except ValueError:
            pass
        raise ExporterError(f"{where} with something that is not Consul's API. Check consul:address.")

    def _reason(self, response: urllib3.BaseHTTPResponse) -> str:
        text = " ".join(response.data.decode(errors="replace").split())
        return (text.replace(self.connection.token, "[token]") if self.connection.token else text)[:200]


def blocking(index: int, wait: float) -> dict[str, str]:
    """The parameters that hold a query until Consul is past the index. An index of 0 holds nothing."""
    return {"index": str(index), "wait": f"{int(wait * 1000)}ms"} if index else {}


def is_filtered(response: urllib3.BaseHTTPResponse) -> bool:
    """Consul says so from 1.11 on, and only to a request that has a token."""
    return response.headers.get("X-Consul-Results-Filtered-By-ACLs") == "true"


def _entry(raw: dict[str, Any]) -> KeyValue:
    value = base64.b64decode(raw["Value"] or "")
    return KeyValue(raw["Key"], value, raw["Flags"], raw["ModifyIndex"], raw.get("Session") or None)


def _tls_options(to: ConsulConnection) -> dict[str, Any]:
    try:
        context = ssl.create_default_context(
            cafile=to.ca_file or None, capath=to.ca_path or None, cadata=to.ca_pem or None
        )
        # Go reads every file of the folder; OpenSSL only those named by their hash.
        for file in sorted(Path(to.ca_path).rglob("*")) if to.ca_path else []:
            if file.is_file():
                context.load_verify_locations(file)
        if to.cert_file:
            context.load_cert_chain(to.cert_file, to.key_file or None)
    except OSError as error:
        files = ", ".join(filter(None, [to.ca_file, to.ca_path, to.cert_file, to.key_file])) or "consul:caPem"
        raise ExporterError(f"cannot load Consul's TLS files ({files}): {error}. Each must be PEM.") from None
    # Go trusts any certificate that it is given, a root or not, and does not ask for Python 3.13's extensions.
    context.verify_flags = context.verify_flags & ~ssl.VERIFY_X509_STRICT | ssl.VERIFY_X509_PARTIAL_CHAIN
    if not to.verify:
        context.check_hostname = False
        return {"ssl_context": context, "cert_reqs": "CERT_NONE"}
    return {"ssl_context": context, "server_hostname": to.server_name or None}
