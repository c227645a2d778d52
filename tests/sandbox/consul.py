"""A real Consul server."""

import base64
import json
import uuid
from dataclasses import dataclass
from urllib.parse import quote

import urllib3

from tests.sandbox.certificates import write_certificates
from tests.sandbox.environment import BIN
from tests.sandbox.network import HttpError, free_port, send
from tests.sandbox.processes import Server

_NODE = "sandbox"


@dataclass(frozen=True)
class Entry:
    value: str
    flags: int
    modify_index: int


class ConsulServer(Server):
    """With `acl`, everything needs a token. With `tls`, there is only HTTPS, and it needs a client certificate."""

    def __init__(self, dir, acl=False, tls=False, detached=False):
        super().__init__(dir, detached)
        self.port, self.dns_port = free_port(), free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.url = f"{'https' if tls else 'http'}://{self.address}"
        self.token = str(uuid.uuid4()) if acl else None
        self.ca_file = self.cert_file = self.key_file = None
        self._pool = urllib3.PoolManager(maxsize=8)
        config = {
            "server": True,
            "bootstrap": True,
            "node_name": _NODE,
            "data_dir": "data",
            "bind_addr": "127.0.0.1",
            "client_addr": "127.0.0.1",
            "ports": {"http": self.port, "dns": self.dns_port, "server": free_port(), "serf_lan": free_port()},
            "disable_update_check": True,
            "disable_coordinates": True,
            "performance": {"raft_multiplier": 1},
        }
        config["ports"]["serf_wan"] = -1
        if acl:
            tokens = {"master": self.token, "agent": self.token}
            config["acl"] = {"enabled": True, "default_policy": "deny", "tokens": tokens}
            config["primary_datacenter"] = "dc1"
        if tls:
            write_certificates(self.dir)
            self.ca_file, self.cert_file = self.dir / "ca.crt", self.dir / "client.crt"
            self.key_file = self.dir / "client.key"
            config |= {
                "verify_incoming": True,
                "ca_file": "ca.crt",
                "cert_file": "server.crt",
                "key_file": "server.key",
            }
            config["ports"] |= {"http": -1, "https": self.port}
            self._pool = urllib3.PoolManager(
                maxsize=8, ca_certs=str(self.ca_file), cert_file=str(self.cert_file), key_file=str(self.key_file)
            )
        (self.dir / "config.json").write_text(json.dumps(config))

    def _start(self):
        self._pool.clear()
        self._launch(BIN / "consul", "agent", "-config-file=config.json")
        self._wait_until(lambda: self.request("GET", "/v1/catalog/nodes?consistent"))
        if self.token:
            self._wait_until(lambda: self.request("GET", "/v1/acl/policies"))

    def request(self, method, path, body=None):
        """With the management token. `path` starts with /v1/. Raises HttpError for a refusal, 404 included."""
        return send(self._pool, method, self.url + path, body, {"X-Consul-Token": self.token} if self.token else {})

    def create_token(self, policy_hcl):
        policy = self.request("PUT", "/v1/acl/policy", {"Name": f"policy-{uuid.uuid4()}", "Rules": policy_hcl})
        return self.request("PUT", "/v1/acl/token", {"Policies": [{"ID": policy["ID"]}]})["SecretID"]

    def entries(self, prefix=""):
        try:
            rows = self.request("GET", f"/v1/kv/{quote(prefix)}?recurse&consistent")
        except HttpError as error:
            if error.status != 404:
                raise
            return {}
        return {row["Key"]: Entry(_text(row["Value"]), row["Flags"], row["ModifyIndex"]) for row in rows}

    def values(self, prefix=""):
        return {key: entry.value for key, entry in self.entries(prefix).items()}

    def put(self, key, value, flags=0):
        self.request("PUT", f"/v1/kv/{quote(key)}?flags={flags}", value)

    def delete(self, key, recurse=False):
        self.request("DELETE", f"/v1/kv/{quote(key)}{'?recurse' if recurse else ''}")

    def reset(self):
        # The keys go first: one that loses its session cannot be locked again for 15 s.
        self.delete("", recurse=True)
        for session in self.request("GET", "/v1/session/list"):
            self.request("PUT", f"/v1/session/destroy/{session['ID']}")
        for service in self.request("GET", "/v1/agent/services"):
            self.request("PUT", f"/v1/agent/service/deregister/{quote(service)}")
        for node in self.request("GET", "/v1/catalog/nodes"):
            if node["Node"] != _NODE:
                self.request("PUT", "/v1/catalog/deregister", {"Node": node["Node"]})


def _text(encoded):
    return base64.b64decode(encoded or "").decode(errors="surrogateescape")
