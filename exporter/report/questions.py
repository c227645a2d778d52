"""The URL, host or address that `explain` is asked about, and the requests that it can mean."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import get_args
from urllib.parse import urlsplit

from exporter.errors import ExporterError
from exporter.model.fields import canonical_address, is_address
from exporter.model.routes import Protocol
from exporter.report.served import Served
from exporter.targets.haproxy.lookup import ClientRequest
from exporter.targets.haproxy.merged import Frontend, wildcard_of

_USUAL_PORTS = {"http": 80, "https": 443}


@dataclass(frozen=True)
class Question:
    scheme: Protocol | None  # None: whichever it is served with
    host: str
    port: int | None
    path: str
    address: str | None  # None: wherever the host is served
    client: str | None


def names_traffic(text: str) -> bool:
    """An object's name starts with a namespace or a kind, and neither holds a dot or a colon."""
    return not {".", ":"}.isdisjoint(text.partition("/")[0])


def parse_question(text: str, address: str | None = None, client: str | None = None) -> Question:
    text = text.strip()
    try:
        url = urlsplit(text if "://" in text else f"//[{text}]" if is_address(text) and ":" in text else f"//{text}")
        host, port = (url.hostname or "").removesuffix(".").encode("idna").decode(), url.port
    except ValueError as error:
        raise ExporterError(
            f"cannot read {text!r:.200}: {error}; write a URL such as https://shop.example.net/"
        ) from None
    scheme: Protocol | None = next((each for each in get_args(Protocol) if each == url.scheme), None)
    if not host or (url.scheme and not scheme):
        raise ExporterError(f"cannot explain {text!r:.200}; give a host, after http://, https://, tcp:// or udp://")
    address = address or (host if is_address(host) else None)
    return Question(scheme, host, port, url.path or "/", _address("--address", address), _address("--client", client))


def _address(option: str, text: str | None) -> str | None:
    if text and not is_address(text):
        raise ExporterError(f"{option}: {text!r:.100} is not an IP address")
    return canonical_address(text) if text else None


def requests_for(question: Question, fleet: Sequence[Served]) -> list[tuple[Served, ClientRequest]]:
    """DNS is not asked. A host is looked for wherever a rule names it, and else on each balancer's own address."""
    places = [(served, each) for served in fleet for each in served.merged.frontends if _fits(question, served, each)]
    if not question.address:
        names = {question.host, wildcard_of(question.host)}
        named = [(served, each) for served, each in places if any(key.host in names for key in each.keys)]
        places = named or [(served, each) for served, each in places if each.socket[0] in _own_addresses(served)]
    found = [(served, _request(question, each.socket, each.protocol)) for served, each in places]
    return found or list(_closed_doors(question, fleet))


def _fits(question: Question, served: Served, frontend: Frontend) -> bool:
    (address, port), protocol = frontend.socket, frontend.protocol
    # A TCP port knows nothing of hosts, so only its address finds it.
    carries = question.scheme in (None, protocol) or (question.scheme != "udp" and protocol == "tcp")
    if not carries or question.address not in (None, address) or (protocol in ("tcp", "udp") and not question.address):
        return False
    if question.port or question.scheme not in _USUAL_PORTS:
        return question.port in (None, port)
    # Something in front may map the usual port to the balancer's own.
    return port == _USUAL_PORTS[question.scheme] or (address, port) in _own_sockets(served, question.scheme)


def _closed_doors(question: Question, fleet: Sequence[Served]) -> Iterator[tuple[Served, ClientRequest]]:
    """Where nothing fits, the balancers that would have been asked, so that each can say why it does not answer."""
    scheme = question.scheme or "http"
    for served in fleet:
        addresses = _own_addresses(served) | {each.socket[0] for each in served.merged.frontends}
        for address, port in _own_sockets(served, scheme)[:1] if question.address in (None, *addresses) else ():
            yield served, _request(question, (question.address or address, question.port or port), scheme)


def _own_addresses(served: Served) -> set[str]:
    return {config.address for config in served.configs.values()}


def _own_sockets(served: Served, scheme: str) -> list[tuple[str, int]]:
    return [
        (each.address, each.https_port if scheme == "https" else each.http_port) for each in served.configs.values()
    ]


def _request(question: Question, socket: tuple[str, int], protocol: Protocol) -> ClientRequest:
    return ClientRequest(*socket, question.scheme or protocol, question.host, question.path, question.client)
