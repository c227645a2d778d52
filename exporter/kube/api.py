"""The Kubernetes API as raw JSON: paged, with time-outs and bounded retries. A read is whole, or it raises."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar
from urllib.parse import quote, urlencode

import tenacity
import urllib3
from pydantic_core import from_json

from exporter.errors import ExporterError
from exporter.frozen import frozen
from exporter.kube.credentials import KubeConnection, find_access
from exporter.model.kinds import KINDS
from exporter.model.published import KubeChoice

Json = dict[str, Any]
T = TypeVar("T")

PAGE_SIZE = 500
ATTEMPTS = 3
THROTTLED_ATTEMPTS = 6
LONGEST_RETRY_AFTER = 30
_CONNECT_SECONDS = 5


class ApiError(ExporterError):
    def __init__(self, message: str, status: int = 0, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.status = status  # 0: no usable answer
        self.retry_after = retry_after


class NamespaceGone(ApiError):
    """Nothing can be created in the namespace, since it is being deleted or has been."""


class Place(NamedTuple):
    """A collection, an object or its subresource."""

    kind: str
    namespace: str = ""
    name: str = ""
    subresource: str = ""

    @classmethod
    def of(cls, owner: str) -> "Place":
        kind, *namespace, name = owner.split("/")
        return cls(kind, "".join(namespace), name)

    @property
    def path(self) -> str:
        version, plural = KINDS[self.kind].api_version, KINDS[self.kind].plural
        scope = ["namespaces", self.namespace] if self.namespace else []
        parts = [quote(part, safe="") for part in (*scope, plural, self.name, self.subresource) if part]
        return "/".join(["/api" if version == "v1" else "/apis", version, *parts])

    def permission(self, verb: str) -> str:
        resource = "/".join(filter(None, [KINDS[self.kind].plural, self.subresource]))
        return f"{verb} on {resource} {f'in the namespace {self.namespace}' if self.namespace else 'cluster-wide'}"


@frozen
class Listing(Generic[T]):
    items: list[T]
    resource_version: str


class KubeApi:
    def __init__(self, choice: KubeChoice, base: Path = Path(), timeout: float = 20) -> None:
        access = find_access(choice, base)
        self.host, self._connection, self._timeout = access.host, KubeConnection(access), timeout

    def list(self, place: Place, convert: Callable[[Json], T], query: Mapping[str, str] | None = None) -> Listing[T]:
        """Converts page by page, so that the raw objects are never all in memory."""
        for _ in range(ATTEMPTS - 1):
            try:
                return self._list(place, convert, query or {})
            except ApiError as error:
                # The continue token has expired, and the pages so far are of an older cluster.
                if error.status != 410:
                    raise
        return self._list(place, convert, query or {})

    def get(self, place: Place) -> Json | None:
        try:
            return self.call("get", place)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    def call(self, verb: str, place: Place, query: Mapping[str, str] | None = None, body: Json | None = None) -> Json:
        """`verb` is RBAC's: list, get, create, or patch, which is a server-side apply."""
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_is_passing), stop=_out_of_attempts, wait=_pause, reraise=True
        )
        return retrying(self._call, verb, place, query, body)

    def open(
        self,
        verb: str,
        place: Place,
        query: Mapping[str, str] | None = None,
        body: Json | None = None,
        stream_seconds: float | None = None,
    ) -> urllib3.BaseHTTPResponse:
        """One attempt. With `stream_seconds` the body is left unread, and may be silent for that long."""
        method = {"patch": "PATCH", "create": "POST", "delete": "DELETE"}.get(verb, "GET")
        pool, headers = self._connection.prepare()
        headers.update({"Accept": "application/json", "User-Agent": "service-exporter"})
        headers["Content-Type"] = "application/apply-patch+yaml" if verb == "patch" else "application/json"
        if stream_seconds is None:
            headers["Accept-Encoding"] = "gzip"
        try:
            response = pool.request(
                method,
                f"{self.host}{place.path}?{urlencode(query or {})}",
                body=None if body is None else json.dumps(body),
                headers=headers,
                timeout=urllib3.Timeout(connect=_CONNECT_SECONDS, read=stream_seconds or self._timeout),
                retries=False,
                preload_content=stream_seconds is None,
            )
            if response.status == 401:
                self._connection.note_refusal()
            if response.status >= 300:
                raise self._refusal(response, method, verb, place)
        except urllib3.exceptions.HTTPError as error:
            remedy = "Check that it is up and that the kubeconfig points at it, then run again."
            if isinstance(error, urllib3.exceptions.SSLError):
                remedy = "Check the kubeconfig's certificate-authority, tls-server-name and client certificate."
            raise ApiError(
                f"the API server {self.host} did not answer {method} {place.path}: {error.__cause__ or error}. {remedy}"
            ) from None
        return response

    def _call(self, verb: str, place: Place, query: Mapping[str, str] | None, body: Json | None) -> Json:
        try:
            answer = from_json(self.open(verb, place, query, body).data)  # a quarter quicker than json.loads
        except ValueError:
            answer = None
        if not isinstance(answer, dict) or answer.get("kind") != place.kind + ("List" if verb == "list" else ""):
            raise ApiError(
                f"the API server {self.host} answered {verb} {place.path} with something else, or cut it short. "
                "Check the kubeconfig's server and any proxy before it, then run again."
            )
        return answer

    def _list(self, place: Place, convert: Callable[[Json], T], query: Mapping[str, str]) -> Listing[T]:
        types = {"apiVersion": KINDS[place.kind].api_version, "kind": place.kind}
        items: list[T] = []
        tokens = [""]
        while True:
            paging = {"limit": str(PAGE_SIZE)} | ({"continue": tokens[-1]} if tokens[-1] else {})
            page = self.call("list", place, {**query, **paging})
            items += [convert(item | types) for item in page.pop("items", None) or []]
            metadata = page.get("metadata") or {}
            if not metadata.get("continue"):
                return Listing(items, metadata.get("resourceVersion", ""))
            if metadata["continue"] in tokens:
                raise ApiError(f"the API server {self.host} repeats a page of {place.path}; check any proxy before it")
            tokens.append(metadata["continue"])

    def _refusal(self, response: urllib3.BaseHTTPResponse, method: str, verb: str, place: Place) -> ApiError:
        try:
            status = json.loads(response.data)
            detail = str(status["message"])
        except (ValueError, KeyError, TypeError):
            status, detail = {}, response.reason or ""
        if place.namespace and _is_namespace_gone(status):
            return NamespaceGone(f"the namespace {place.namespace} is being deleted, or has been", response.status)
        remedy = {
            401: "Renew the kubeconfig's credentials.",
            403: f"Grant {place.permission(verb)}.",
            404: "Check the kubeconfig's server.",
            429: "It is overloaded; run again later.",
        }.get(response.status, "Check the API server's health, then run again.")
        wait = response.headers.get("Retry-After", "")
        return ApiError(
            f"the API server {self.host} answered {method} {place.path} with {response.status} "
            f"({' '.join(detail.split())[:300]}). {remedy}",
            response.status,
            min(int(wait), LONGEST_RETRY_AFTER) if wait.isdecimal() else None,
        )


def _is_namespace_gone(status: Json) -> bool:
    match status:
        case {"reason": "Forbidden", "details": {"causes": [{"reason": "NamespaceTerminating"}, *_]}}:
            return True
        case {"reason": "NotFound", "details": {"kind": "namespaces"}}:
            return True
    return False


def _is_passing(error: BaseException) -> bool:
    return isinstance(error, ApiError) and (error.status in (0, 429) or error.status >= 500)


def _last_error(state: tenacity.RetryCallState) -> ApiError:
    error = state.outcome.exception() if state.outcome else None
    assert isinstance(error, ApiError)
    return error


def _out_of_attempts(state: tenacity.RetryCallState) -> bool:
    return state.attempt_number >= (THROTTLED_ATTEMPTS if _last_error(state).status == 429 else ATTEMPTS)


def _pause(state: tenacity.RetryCallState) -> float:
    asked = _last_error(state).retry_after
    return 0.25 * 2.0**state.attempt_number if asked is None else asked
