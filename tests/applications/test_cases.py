"""Manifests as real applications write them. The first line of each file in cases/ states its right result."""

import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

from exporter.model.annotations import NGINX
from tests.rig.servers import fetch, write_certificate
from tests.sandbox import free_port

CHALLENGE = "/.well-known/acme-challenge/token1"
INSIDE, OUTSIDE = "127.13.9.7", "127.13.2.2"


def annotate(found, notes):
    found["metadata"]["annotations"] = found["metadata"].get("annotations", {}) | notes


def test_a_solver_in_place_is_neither_redirected_nor_kept_out_by_a_list(site):
    site.apps(web=31301, solver=31303)
    objects = site.case("acme-in-place-redirect")
    site.serve(objects)
    assert [site.answer("new.example.net", path) for path in (CHALLENGE, "/")] == ["solver", 308]
    site.certificate("new.example.net")
    annotate(objects[-1], {f"{NGINX}allowlist-source-range": INSIDE, f"{NGINX}denylist-source-range": OUTSIDE})
    site.serve(objects)
    assert site.answer("new.example.net", CHALLENGE, source=OUTSIDE) == "solver"
    assert [site.answer("new.example.net", tls=True, source=each) for each in (INSIDE, OUTSIDE)] == ["web", 403]
    assert site.answer("new.example.net", f"{CHALLENGE}/../../..", tls=True, source=OUTSIDE) == 403


def test_a_separate_solver_neither_hides_a_wildcard_nor_opens_it(site):
    site.apps(web=31301, solver=31303)
    *_, wildcard, solver = objects = site.case("solver-hides-wildcard")
    assert "error" not in site.serve(objects)
    assert [site.answer("one.apps.example.net", path) for path in (CHALLENGE, "/")] == ["solver", "web"]
    site.certificate("one.apps.example.net")
    annotate(wildcard, {f"{NGINX}whitelist-source-range": INSIDE, f"{NGINX}force-ssl-redirect": "true"})
    annotate(solver, {f"{NGINX}whitelist-source-range": "0.0.0.0/0,::/0"})
    site.serve(objects)
    assert site.answer("one.apps.example.net", CHALLENGE, source=OUTSIDE) == "solver"
    assert site.answer("one.apps.example.net", source=INSIDE) == 308
    assert [site.answer("one.apps.example.net", tls=True, source=each) for each in (INSIDE, OUTSIDE)] == ["web", 403]


def test_finished_solvers_go_without_an_approval(site):
    objects = site.case("solvers-finish")
    site.render(objects)
    site.render(objects[:-4])
    assert "solver" not in (site.tree / "consul-import.json").read_text()


def test_a_control_plane_node_takes_traffic_once_the_setting_in_the_finding_is_on(site):
    site.apps(web=31301)
    assert "controlPlaneNodes" in site.render(site.case("control-plane-only"))
    site.serve(site.case("control-plane-only"), controlPlaneNodes=True)
    assert site.answer("web.example.net") == "web"


def test_nobody_gets_past_a_login_that_we_cannot_check_and_the_list_holds_without_it(site):
    (web,) = site.apps(web=31301)
    objects = site.case("foreign-access-annotations")
    findings = site.serve(objects)
    assert "error: Ingress/shop/admin" in findings
    assert "auth-type" in findings
    assert {site.answer("admin.example.net", "/secret", source=each) for each in (INSIDE, OUTSIDE)} == {403}
    assert "/secret" not in web.paths
    site.serve(objects, ignoredAnnotations=[f"{NGINX}auth-*"])
    assert [site.answer("admin.example.net", source=each) for each in (INSIDE, OUTSIDE)] == ["web", 403]


def test_a_service_is_served_at_the_address_that_it_pinned_for_metallb(site):
    site.apps(web=31301)
    objects = site.case("foreign-pinned-address")
    port = objects[-1]["spec"]["ports"][0]["port"] = free_port()
    assert not site.serve(objects, pool=["127.13.8.0/28"])
    assert fetch(("127.13.8.9", port)).name == "web"


def test_a_regular_expression_is_refused_and_one_that_spells_everything_is_served(site):
    site.apps(web=31301, api=31302)
    findings = site.serve(site.case("regex-path"))
    assert "error: Ingress/shop/a " in findings
    assert "Ingress/shop/b" not in findings
    assert [site.answer("a.example.net", path) for path in ("/orders/12/x", "/")] == [403, "web"]
    assert [site.get("b.example.net", path).path for path in ("/", "/x/y?z=1")] == ["/", "/x/y?z=1"]


def test_a_path_is_served_over_the_tls_of_a_sibling_ingress_with_its_own_restrictions(site):
    site.apps(web=31301, api=31302)
    site.certificate("shop.example.net")
    objects = site.case("tls-on-sibling-ingress")
    site.serve(objects)
    assert [site.answer("shop.example.net", "/api/x", tls=tls) for tls in (False, True)] == ["api", "api"]
    annotate(objects[-1], {f"{NGINX}auth-url": "https://login.example.net"})
    site.serve(objects)
    paths = ("/api/x", "//api/x", "/x/../api/x", "/%61pi/x")
    assert {site.answer("shop.example.net", path, tls=tls) for path in paths for tls in (False, True)} == {403}
    assert site.answer("shop.example.net", tls=True) == "web"


def test_a_path_matches_however_it_is_encoded(site):
    site.apps(web=31301, api=31302)
    site.serve(site.case("encoded-path"))
    assert [site.answer("web.example.net", path) for path in ("/%7Eann", "/caf%c3%a9", "/")] == ["api", "api", "web"]


def test_an_address_in_the_host_header_is_no_server_name(site):
    write_certificate("backend.test", site.rig.folder / "backend.pem")
    site.rig.app("web", site.node, 31305, certificate=site.rig.folder / "backend.pem")
    site.serve(site.case("ipv6-host-sni"))
    answer = site.get("[2001:db8::1]:80")
    # HAProxy 3 resumes an earlier TLS session with that server, and repeats its name.
    assert answer.name == "web" and answer.sni in (None, "probe.invalid")


def test_hand_written_endpoints_are_the_servers(site):
    site.apps(web=31301)
    assert not site.serve(site.case("handwritten-endpoints"))
    assert site.answer("web.example.net") == "web"


class Unhurried(BaseHTTPRequestHandler):
    """Stays quiet in the middle of its answer for as long as `X-Quiet` says, and sends each cookie back."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.send_response(200)
        self.send_header("Set-Cookie", self.headers.get("Cookie", "none=1"))
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        self.wfile.write(b"5\r\nfirst\r\n")
        time.sleep(float(self.headers.get("X-Quiet", 0)))
        self.wfile.write(b"4\r\nlast\r\n0\r\n\r\n")

    def log_message(self, *_):
        pass


def unhurried(site, port):
    server = ThreadingHTTPServer((site.node, port), Unhurried)
    server.handle_error = lambda *_: None
    Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    site.rig.callback(server.server_close)
    site.rig.callback(server.shutdown)


def test_a_cookie_of_20_kb_passes_both_ways(site):
    unhurried(site, 31301)
    site.serve(site.case("large-headers"))
    cookie = "session=" + "x" * 20_000
    assert site.get("web.example.net", headers={"Cookie": cookie}).reply["Set-Cookie"] == cookie


@pytest.mark.parametrize(("seconds", "expected"), [("1", None), ("600", 200)])
def test_an_annotation_says_how_long_a_stream_may_stay_quiet(site, seconds, expected):
    unhurried(site, 31302)
    objects = site.case("quiet-stream")
    annotate(objects[-1], {f"{NGINX}proxy-read-timeout": seconds})
    site.serve(objects)
    assert site.get("rpc.example.net", "/sse", headers={"X-Quiet": "3"}, timeout=20).status == expected
    # Waiting out the default of 60 s would show no more than this does.
    assert (site.tree / "balancers/edge/haproxy.cfg").read_text().count(f"timeout server {seconds}s") == 2
