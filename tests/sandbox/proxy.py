"""A proxy that makes a real API server fail on demand."""

import contextlib
import http.client
import json
import socket
import ssl
import threading
from collections.abc import Callable
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_REASONS = {410: "Expired", 500: "InternalError", 504: "Timeout", 422: "Invalid"}
_NOT_FORWARDED = {"connection", "content-length", "transfer-encoding", "host"}


@dataclass
class _Fault:
    when: Callable[[str], bool]
    act: Callable[["_Handler"], None]
    times: int | None


class FaultProxy:
    """`when` is given each request's path and query. The oldest matching fault applies, `times` times or for ever."""

    def __init__(self, kube):
        self.kube = kube
        self.requests = []
        self._faults = []
        self._lock = threading.Lock()
        self._released = threading.Event()
        self._upstreams = set()
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._tls.load_cert_chain(kube.dir / "server.crt", kube.dir / "server.key")
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.proxy = self
        self.url = f"https://127.0.0.1:{self._server.server_port}"
        self.kubeconfig = kube.write_kubeconfig(kube.dir / f"proxy-{self._server.server_port}", server=self.url)

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.clear()
        self._server.shutdown()
        self._server.server_close()
        self.cut()

    def fail(self, when, status=500, times=None, headers=None, body=None):
        """Answers with a Kubernetes Status, or with `body`. With no `status`, drops the connection instead."""
        act = _Handler.drop if status is None else lambda handler: handler.refuse(status, headers or {}, body)
        self._faults.append(_Fault(when, act, times))

    def hang(self, when, times=None):
        """Never answers. `clear` drops the waiting connections."""
        self._faults.append(_Fault(when, lambda handler: handler.drop(after=self._released), times))

    def cut(self):
        """Breaks the answers that are under way, such as watches."""
        for upstream in list(self._upstreams):
            with contextlib.suppress(OSError):
                socket.socket.shutdown(upstream, socket.SHUT_RDWR)

    def clear(self):
        """Removes every fault. `requests` is kept."""
        with self._lock:
            self._faults.clear()
            self._released.set()
            self._released = threading.Event()

    def _action(self, path):
        with self._lock:
            self.requests.append(path)
            for fault in self._faults:
                if fault.times != 0 and fault.when(path):
                    if fault.times:
                        fault.times -= 1
                    return fault.act
        return _Handler.forward


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __init__(self, request, address, server):
        self.proxy = server.proxy
        # Either side may hang up at any moment, and then so do we.
        with (
            contextlib.suppress(OSError, http.client.HTTPException),
            self.proxy._tls.wrap_socket(request, server_side=True) as secured,
        ):
            super().__init__(secured, address, server)

    def _serve(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.proxy._action(self.path)(self)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = _serve

    def log_message(self, *_):
        pass

    def drop(self, after=None):
        if after:
            after.wait()
        self.close_connection = True

    def refuse(self, status, headers, body):
        if body is None:
            phrase = http.client.responses.get(status, "Unknown")
            body = {"apiVersion": "v1", "kind": "Status", "metadata": {}, "status": "Failure", "code": status}
            body |= {"reason": _REASONS.get(status, phrase.replace(" ", "")), "message": f"injected fault: {phrase}"}
        if not isinstance(body, bytes):
            body = (body if isinstance(body, str) else json.dumps(body)).encode()
        self._begin(status, {"Content-Type": "application/json", "Content-Length": len(body)} | headers)
        self.wfile.write(body)

    def forward(self):
        kube = self.proxy.kube
        context = ssl.create_default_context(cafile=kube.ca_file)
        with contextlib.closing(http.client.HTTPSConnection("127.0.0.1", kube.port, context=context)) as upstream:
            upstream.request(self.command, self.path, self.body or None, _end_to_end(self.headers))
            self.proxy._upstreams.add(connection := upstream.sock)
            try:
                response = upstream.getresponse()
                self._begin(response.status, _end_to_end(response.headers) | {"Transfer-Encoding": "chunked"})
                while chunk := response.read1(65536):
                    self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
                self.wfile.write(b"0\r\n\r\n")
            finally:
                self.proxy._upstreams.discard(connection)

    def _begin(self, status, headers):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()


def _end_to_end(headers):
    return {name: value for name, value in headers.items() if name.lower() not in _NOT_FORWARDED}
