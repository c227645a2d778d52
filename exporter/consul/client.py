"""Consul's HTTP API, with time-outs, bounded retries and errors that say what to do."""

import base64
import json
import ssl
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

import urllib3

from exporter.consul.connection import ConsulConnection
from exporter.errors import ExporterError
from exporter.proxies import connection_pool, without_login

CONNECT_SECONDS = 5
READ_SECONDS = 30
RETRIES = 3
CONNECTIONS = 4


class ConsulDenied(ExporterError):
    """The token lacks a permission."""


@dataclass(frozen=True)
class KeyValue:
    key: str
    value: bytes
    flags: int
    modify_index: int
    session: str | None


@dataclass(frozen=True)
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
        found = self.call("GET", f"kv/{key}")
        return _entry(found[0]) if found else None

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
        found, new_index = self._under(prefix, {"recurse": "true"} | blocking(index, wait), wait)
        if checked and not (index and found):
            # A list that the token may not read looks empty. A plain read is refused instead.
            self.get(prefix)
        return KeyListing([_entry(each) for each in found], new_index)

    def _under(self, prefix: str, query: Mapping[str, str], wait: float = 0) -> tuple[Any, int]:
        response = self.send("GET", f"kv/{prefix}", query, wait=wait)
        found = self.decode("GET", f"kv/{prefix}", response) or []
        if is_filtered(response):
            raise ConsulDenied(f"Consul hid some keys under {prefix} from this token. Give it read access to them all.")
        return found, int(response.headers["X-Consul-Index"])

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
