"""Limits on each client's requests and on their bodies, through a real HAProxy."""

import http.client
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler

import pytest

from exporter.haproxy.rendering import render_balancer
from tests.builders import PREFIX, ingress, node, service
from tests.rig.balancer import NODE
from tests.rig.logins import nginx
from tests.rig.servers import _Server, eventually
from tests.sandbox import free_port

OFFICE, ELSEWHERE = "127.0.7.1", "127.0.8.1"


class _Upload(BaseHTTPRequestHandler):
    """Reads a chunked body, and notes its size and whether it came to its end."""

    def do_POST(self):
        size, line = 0, b""
        while (line := self.rfile.readline().strip()) not in (b"", b"0"):
            size += len(self.rfile.read(int(line, 16)))
            self.rfile.readline()
        self.server.bodies.append((size, line == b"0"))
        self.rfile.readline()
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


def serve(rig, port, *more, templates=None, certificates=None, **by_name):
    ingresses = [
        ingress(f"shop/{name}", (f"{name}.test", "/", "web"), annotations=nginx(**notes))
        for name, notes in by_name.items()
    ]
    objects = [node("n1", NODE), service("shop/web", port, exported=False), *ingresses, *more]
    rig.haproxy(rig.plan(objects).values, templates=templates, certificates=certificates)


@pytest.mark.parametrize("counters", ["", "http-request track-sc0 src table clients"])
def test_a_client_gets_its_burst_and_then_its_rate(rig, counters):
    slow = {"limit_rpm": "1", "limit_whitelist": f"{OFFICE}/24, 2001:db8::/32"}
    canary = ingress("shop/next", ("c.test", "/", "web"), annotations=nginx(canary="true", canary_weight="50"))
    sibling = ingress("shop/sibling", ("a.test", "/open", "web"))
    serve(
        *(rig, rig.app("web").port, canary, sibling),
        templates=rig.templates(own=f"{{% block frontend %}}{counters}{{% endblock %}}"),
        a=slow,
        b=slow,
        c={"limit_rpm": "1", "limit_burst_multiplier": "2", "limit_rps": "1000"},
        fast={"limit_rps": "1", "limit_burst_multiplier": "0"},
    )
    assert rig.count(20, "a.test") == rig.count(20, "b.test") == {"web": 6, 503: 14}
    assert {rig.get("A.test.:80", path).status for path in ("/x", "/%78", "//open", "/open/../x")} == {503, 403}
    assert rig.count(20, "a.test", source=ELSEWHERE) == {"web": 6, 503: 14}
    assert rig.count(20, "a.test", source=OFFICE) == rig.count(20, "a.test", path="/open") == {"web": 20}
    assert rig.count(20, "c.test") == {"web": 3, 503: 17}
    eventually(lambda: rig.get("fast.test").status == 503)
    eventually(lambda: rig.get("fast.test").name == "web")


def test_a_client_has_only_so_many_requests_at_once(rig):
    web = rig.app("web")
    serve(rig, web.port, a={"limit_connections": "2"})
    with socket.create_connection(rig.http) as one, socket.create_connection(rig.http) as other:
        for number, held in enumerate((one, other)):
            held.sendall(b"POST /%d HTTP/1.1\r\nHost: a.test\r\nContent-Length: 9\r\n\r\n" % number)
        eventually(lambda: web.paths >= {"/0", "/1"})
        assert (rig.get("a.test").status, rig.get("a.test", source=ELSEWHERE).name) == (503, "web")
    eventually(lambda: rig.get("a.test").name == "web")


def test_a_body_that_names_its_length(rig):
    compression = rig.templates(own="{% block defaults %}compression algo gzip{% endblock %}")
    sizes = {name: {"proxy_body_size": size} for name, size in (("a", "8k"), ("b", "1M"), ("c", "0"))}
    serve(rig, rig.app("web").port, templates=compression, **sizes)

    def status(host, size):
        return rig.get(host, method="POST", body="x" * size).status

    assert [status("a.test", size) for size in (0, 8192, 8193)] == [200, 200, 413]
    assert status("b.test", 2**20) == status("c.test", 2**21) == 200
    assert rig.get("b.test", method="POST", headers={"Content-Length": str(2**20 + 1)}).status == 413


def test_a_chunked_body_is_cut_off_at_the_limit(rig):
    server = _Server(NODE, free_port(), _Upload)
    server.bodies = []
    serve(rig, rig.serve(server).port, a={"proxy_body_size": "200k"})

    def status(size, **headers):
        with socket.create_connection(rig.http, 20) as connection:
            head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
            connection.sendall(f"POST / HTTP/1.1\r\nHost: a.test\r\n{head}Transfer-Encoding: chunked\r\n\r\n".encode())
            for start in range(0, size, 5000):
                connection.sendall(b"%x\r\n%b\r\n" % (min(5000, size - start), b"x" * min(5000, size - start)))
            if size <= 204800:
                connection.sendall(b"0\r\n\r\n")
            response = http.client.HTTPResponse(connection)
            response.begin()
            return response.status

    key = {"Sec-WebSocket-Key": "A" * 22 + "=="}
    assert status(204801, Connection="upgrade", Upgrade="websocket", **key) == 413
    with ThreadPoolExecutor(8) as clients:
        assert list(clients.map(status, [204800, 204801] * 40)) == [200, 413] * 40
    assert max(size for size, _ in server.bodies) == 204800
    assert [size for size, is_whole in server.bodies if is_whole] == [204800] * 40


def test_an_http2_body_that_names_no_length(rig):
    server = _Server(NODE, free_port(), _Upload)
    server.bodies = []
    notes = {"proxy_body_size": "1k", "force_ssl_redirect": "true"}
    serve(rig, rig.serve(server).port, certificates=rig.certificates(), a=notes)
    curl = ["curl", "--silent", "--insecure", "--noproxy", "*", "--http2", "--header", "Host: a.test", "-X", "POST"]
    curl += ["--upload-file", "-", "--output", "/dev/null", "--write-out", "%{http_version} %{http_code}"]
    url = "https://{}:{}/a".format(*rig.https)
    uploads = [subprocess.run([*curl, url], input=b"x" * size, capture_output=True) for size in (1024, *[1025] * 10)]
    fitting, *too_large = [(upload.returncode, upload.stdout) for upload in uploads]
    assert fitting == (0, b"2 200")
    # HAProxy resets a stream whose end has not arrived yet, and curl then reports the reset, which is its error 92.
    assert set(too_large) - {(92, b"0 000")} == {(0, b"2 413")}
    assert [size for size, is_whole in server.bodies if is_whole] == [1024]


def test_what_follows_an_upgrade_is_no_body(rig):
    class Tunnel(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.1 101 OK\r\nConnection: upgrade\r\nUpgrade: echo\r\n\r\n")
            self.wfile.write(self.rfile.read(100))

    serve(rig, rig.serve(_Server(NODE, free_port(), Tunnel)).port, a={"proxy_body_size": "10"})
    with socket.create_connection(rig.http, 20) as connection:
        connection.sendall(b"GET / HTTP/1.1\r\nHost: a.test\r\nConnection: upgrade\r\nUpgrade: echo\r\n\r\n")
        assert connection.recv(1000).startswith(b"HTTP/1.1 101")
        connection.sendall(b"x" * 100)
        assert connection.recv(100, socket.MSG_WAITALL) == b"x" * 100


def test_a_route_that_uses_none_of_this_has_the_same_lines_beside_one_that_does(rig):
    objects = [node("n1", NODE), service("shop/web", 30080, exported=False), ingress("shop/a", ("a.test", "/", "web"))]
    notes = nginx(auth_url="http://$host/login", limit_rps="1", proxy_body_size="1m")
    neighbour = ingress("shop/b", ("b.test", "/", "web"), annotations=notes)
    alone, beside = (render_balancer(PREFIX, "edge", rig.plan([*objects, *more]).values) for more in ([], [neighbour]))
    assert not any(word in alone.files["haproxy.cfg"] for word in ("lua", "login", "table limits"))
    assert [frontend.text for frontend in alone.frontends] == [frontend.text for frontend in beside.frontends]
    assert all(beside.sections[name].text == section.text for name, section in alone.sections.items())
