"""What the end-to-end tests share."""

import json
import re
import threading

from tests.builders import node

NODES = [node("n1", "127.0.1.1"), node("n2", "127.0.1.2")]
EDGE = {"balancers": {"edge": {"address": "127.0.2.1"}}, "pools": {"edge": ["127.0.3.0/29"]}}
_ACTIONS = {"create": "create", "update": "update", "delete": "delete", "replace": "update"}


def plan(stack, *arguments, **options):
    return json.loads(stack.cli("plan", "--format", "json", *arguments, **options).stdout)


def planned_changes(planned):
    return {change["key"]: change["action"] for change in planned["changes"]}


def previewed_changes(stack, **options):
    """What `pulumi preview --json` would do to each key."""
    found = {}
    for step in json.loads(stack.preview("--json", **options).stdout)["steps"]:
        if "::consul:index/keys:Keys::" in step["urn"] and step["op"] in _ACTIONS:
            state = step["oldState" if step["op"] == "delete" else "newState"]
            found[state["inputs"]["keys"][0]["path"]] = _ACTIONS[step["op"]]
    return found


def digest_in(result):
    return re.search(r"EXPORTER_APPROVE=(\S+)", result.output)[1]


def one_line_error(result):
    assert result.returncode == 1, result.output
    (line,) = result.stderr.splitlines()
    return line


class Reader:
    """Polls Consul as a load balancer would, and notes every time that a live key is missing or unparsable."""

    def __init__(self, consul, keys):
        self._consul, self._keys = consul, list(keys)
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._poll, daemon=True)
        self.faults, self.reads = [], 0

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        self._thread.join()
        assert self.reads > 10, f"Consul answered only {self.reads} reads"
        assert not self.faults, f"missing or unparsable: {sorted(set(self.faults))}"

    def _poll(self):
        for _ in range(30_000):
            if self._done.wait(0.02):
                return
            try:
                values = self._consul.values()
            except Exception:
                continue  # Consul is down, so a balancer keeps what it has.
            self.reads += 1
            for key in self._keys:
                try:
                    json.loads(values[key])
                except (KeyError, ValueError):
                    self.faults.append(key)
