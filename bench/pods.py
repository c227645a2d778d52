"""Every pod and node port of the benchmark is one HAProxy, which answers with the address that was dialled."""

import socket

from bench.objects import POD_PORT
from bench.running import Daemon
from tests.rig.servers import fetch

NODE_PORT = 30000
_CONFIG = f"""
global
    nbthread 1
    maxconn 4000
    stats socket unix@pods.sock level admin
frontend pods
    mode http
    timeout client 60s
    bind :{POD_PORT}
    bind :{NODE_PORT}
    acl stopped dst -f stopped.acl
    tcp-request connection reject if stopped
    http-request reject if stopped
    http-request return status 200 content-type text/plain lf-string %[dst]
"""


class Pods(Daemon):
    def __init__(self, folder, env):
        self._socket = folder / "pods.sock"
        (folder / "stopped.acl").touch()
        (folder / "pods.cfg").write_text(_CONFIG)
        super().__init__(["haproxy", "-db", "-f", "pods.cfg"], folder / "pods.log", env)
        self.until(lambda: answers(("127.0.0.1", POD_PORT), "any"))

    def stop(self, addresses):
        """These pods fail every request from now on, also on connections that are open."""
        with socket.socket(socket.AF_UNIX) as admin:
            admin.connect(str(self._socket))
            admin.sendall((";".join(f"add acl stopped.acl {each}" for each in addresses) + "\n").encode())
            assert not admin.makefile().read().strip()
        assert not answers((addresses[0], POD_PORT), "any")


def answers(where, host):
    """The address of the pod that served one request, on a new connection, or None if none did."""
    answer = fetch(where, host)
    return answer.text if answer.status == 200 else None
