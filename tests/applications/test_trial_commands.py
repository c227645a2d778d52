"""The command that starts each page on moving here, run as it is printed against a real API server."""

import re
import shlex
import subprocess

from exporter.model.annotations import NGINX
from tests.builders import ingress, load_balancer, node, service
from tests.sandbox import ROOT
from tests.sandbox.environment import sandbox_env


def first_command(page, kube, folder):
    text = re.search(r"```sh\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)[1]
    command = shlex.split(text.replace("\\\n", ""))
    done = subprocess.run(
        command, cwd=folder, env=sandbox_env(folder, kube), capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def line_with(output, *parts):
    return next((line for line in output.splitlines() if all(part in line for part in parts)), None)


def test_from_ingress_nginx(kube, tmp_path):
    def theirs(name, notes):
        notes = {NGINX + key: value for key, value in notes.items()}
        found = ingress(f"shop/{name}", (f"{name}.test", "/", "web"), annotations=notes, ingressClassName="nginx")
        return found | {"status": {"loadBalancer": {"ingress": [{"ip": "203.0.113.1"}]}}}

    kube.apply(node("n1", "127.0.1.1"), service("shop/web", 30080, exported=False), theirs("plain", {}))
    kube.apply(theirs("upload", {"proxy-body-size": "8m"}), theirs("admin", {"auth-url": "https://login.test"}))
    output = first_command("from-ingress-nginx.md", kube, tmp_path)
    assert line_with(output, "plain.test", "goes to Ingress/shop/plain")
    assert line_with(output, "warning: Ingress/shop/upload", "proxy-body-size")
    assert line_with(output, "admin.test", "is refused")
    assert line_with(output, "error: Ingress/shop/admin", "auth-url")


def test_from_metallb(kube, tmp_path):
    def theirs(name, port, address, notes=None):
        return load_balancer(f"shop/{name}", port, notes, loadBalancerClass=None, status=address)

    kube.apply(node("n1", "127.0.1.1"), theirs("kept", 30080, "192.0.2.70"), theirs("moved", 30081, "203.0.113.5"))
    kube.apply(theirs("private", 30082, "10.0.0.5", {"metallb.io/address-pool": "internal"}))
    output = first_command("from-metallb.md", kube, tmp_path)
    assert line_with(output, "192.0.2.70", "Service/shop/kept")
    assert not line_with(output, "warning: Service/shop/kept")
    assert line_with(output, "warning: Service/shop/moved", "203.0.113.5")
    assert line_with(output, "error: Service/shop/private", "internal")
