"""Tenants' text stays text in every annotation that we implement, and in every field that a route stores."""

import json
import random
import subprocess

import pytest
from pyrage.x25519 import Identity

from exporter.model.annotations import NGINX
from exporter.model.routes import Route, UnreadableDocument, decode
from exporter.sealing import public_key
from exporter.targets.haproxy.rendering import render_balancer
from tests.builders import PREFIX, ingress, load_balancer, node, service
from tests.rig.balancer import NODE, write_files
from tests.sources.secrets import issued, secret, tls
from tests.targets.haproxy.test_templates import hostile

BALANCER = {"publicKey": public_key(Identity.generate())}
PAIR = issued("*.test")
USUAL = {
    "allowlist-source-range": "10.0.0.0/8",
    "denylist-source-range": "10.0.0.1",
    "ssl-redirect": "true",
    "backend-protocol": "HTTPS",
    "proxy-connect-timeout": "3",
    "proxy-read-timeout": "7200",
    "proxy-send-timeout": "5",
    "affinity": "cookie",
    "session-cookie-name": "route",
    "session-cookie-max-age": "60",
    "rewrite-target": "/$2",
}
VARIANTS = [{}, {"canary": "true", "canary-weight": "5"}, {"ssl-passthrough": "true"}, {"auth-url": "x"}]


def planned(rig, text):
    objects = [node("one", NODE), service("shop/web", 30000, exported=False), secret("shop/tls", *PAIR)]
    for number in range(80):
        variant = VARIANTS[number % 4]
        notes = {NGINX + name + text(): value + text() for name, value in (USUAL | variant).items()}
        host = f"h{number - ('canary' in variant)}.test"
        path = "/" if "ssl-passthrough" in variant else f"/x{text()}(/|$)(.*)"
        entry = tls(f"tls{text()}", host + text())
        objects.append(ingress(f"shop/i{number}", (host, path, "web"), annotations=notes, tls=[entry]))
    for number in range(20):
        notes = {"loadBalancerIPs": f"127.0.9.{number}", "allow-shared-ip": "key", "address-pool": "edge"}
        ports = [{"name": "dns", "port": 5353, "nodePort": 31000 + number, "protocol": "UDP"}]
        notes = {f"metallb.io/{name}": value + text() for name, value in notes.items()}
        ranges = [f"10.0.0.0/8{text()}"]
        objects.append(load_balancer(f"shop/s{number}", None, notes, ports=ports, loadBalancerSourceRanges=ranges))
    return rig.plan(objects, balancer=BALANCER, errors=True, pools={"edge": ["127.0.9.0/24"]}, uid="prod")


def directives(rendered):
    lines = (rendered.files["haproxy.cfg"] + rendered.files["nginx.conf"]).split("\n")
    return {line.split()[0] for line in lines if line.strip() and not line.strip().startswith('"')}


@pytest.mark.parametrize("seed", range(5))
def test_hostile_annotations_add_no_directive(rig, seed):
    pick = random.Random(seed)
    plan = planned(rig, lambda: hostile(pick) if pick.random() < 0.08 else "")
    rendered = render_balancer(PREFIX, "edge", plan.values)
    subprocess.run(["haproxy", "-c", "-f", write_files(rig.folder / "out", rendered.files)], check=True)
    assert directives(rendered) <= directives(render_balancer(PREFIX, "edge", planned(rig, lambda: "").values))
    assert len(plan.routes) > 50
    assert not any("extra" in text for text in rendered.files.values())
    assert [each.message for each in plan.findings if not each.message.isprintable()] == []


def spoilt(document, piece):
    """Each copy of a document in which one string has gained `piece`, with that string's path."""
    if isinstance(document, str):
        yield (), document + piece
    for key, value in (
        enumerate(document) if isinstance(document, list) else document.items() if isinstance(document, dict) else ()
    ):
        for path, changed in spoilt(value, piece):
            copy = document.copy()
            copy[key] = changed
            yield (key, *path), copy


@pytest.mark.parametrize("piece", ["\n", " x", '"', "\\", "#", "%[src] ", "{"])
def test_no_stored_field_takes_what_would_need_escaping(rig, piece):
    taken = set()
    for served in planned(rig, lambda: "").routes[::11]:
        for path, document in spoilt(served.route.model_dump(mode="json", by_alias=True), piece):
            try:
                decode(Route, json.dumps(document))
            except UnreadableDocument:
                continue
            taken.add(path[-1])
    # These two only name the Service in reports, and the renderer escapes them.
    assert taken == {"service", "servicePort"}
