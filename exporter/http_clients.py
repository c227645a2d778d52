"""What our HTTP clients share: how long to wait before trying again, and which proxy to use."""

import random
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from ipaddress import ip_address, ip_network
from typing import Any
from urllib.parse import unquote, urlsplit

import urllib3

from exporter.errors import ExporterError


@dataclass
class Backoff:
    first: float
    longest: float
    failures: int = 0  # set it to 0 after a success

    def next_delay(self) -> float:
        """Doubles up to `longest`, with jitter so that replicas and clusters do not retry in step."""
        self.failures += 1
        return min(self.first * 2.0 ** min(self.failures - 1, 30), self.longest) * random.uniform(0.75, 1)


def proxy_for(url: str, environ: Mapping[str, str]) -> str:
    """The proxy that HTTP_PROXY, HTTPS_PROXY and NO_PROXY give for the URL, or "" for none."""

    def variable(name: str) -> str:
        return environ.get(name.upper()) or environ.get(name, "")

    parts = urlsplit(url)
    proxy = variable(f"{parts.scheme}_proxy")
    if not proxy:
        return ""
    host, port = parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)
    exceptions = ["127.0.0.0/8", "::1", *variable("no_proxy").lower().replace(" ", "").split(",")]
    if host == "localhost" or any(_covers(exception, host, port) for exception in exceptions if exception):
        return ""
    return proxy if "://" in proxy else f"http://{proxy}"


def _covers(exception: str, host: str, port: int) -> bool:
    """Whether one entry of NO_PROXY does: `*`, a range, or an address or a domain with an optional port."""
    if exception == "*":
        return True
    name = exception.removesuffix(f":{port}").strip("[]")
    if _is_address(host):
        with suppress(ValueError):
            return ip_address(host) in ip_network(name, strict=False)
        return False
    name = name.removeprefix("*") if name.startswith("*.") else name
    return host.endswith(name) if name.startswith(".") else host == name or host.endswith(f".{name}")


def _is_address(host: str) -> bool:
    return ":" in host or host.replace(".", "").isdecimal()


def connection_pool(proxy: str, **options: Any) -> urllib3.PoolManager:
    """`options` are urllib3's."""
    if not proxy:
        return urllib3.PoolManager(**options)
    parts = urlsplit(proxy)
    if parts.scheme in ("socks5", "socks5h"):
        if not find_spec("socks"):
            raise ExporterError(f"the proxy {without_login(proxy)} needs a package: run `pip install PySocks`")
        # Here, because it fails without PySocks, which is optional.
        from urllib3.contrib.socks import SOCKSProxyManager  # noqa: PLC0415

        # Go always leaves it to the proxy to resolve names.
        return SOCKSProxyManager(parts._replace(scheme="socks5h").geturl(), **options)
    if parts.scheme not in ("http", "https"):
        raise ExporterError(
            f"the proxy {without_login(proxy)} is not supported; in HTTPS_PROXY, HTTP_PROXY or the kubeconfig's "
            "proxy-url, name an http://, https:// or socks5:// one"
        )
    login = unquote(parts.netloc.rpartition("@")[0])
    headers = urllib3.make_headers(proxy_basic_auth=login or None)
    return urllib3.ProxyManager(without_login(proxy), proxy_headers=headers, **options)


def without_login(url: str) -> str:
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
