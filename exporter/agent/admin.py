"""HAProxy's admin socket: which process serves, and its servers' health."""

import csv
import os
import re
import socket
from collections.abc import Iterable
from pathlib import Path

from exporter.targets.haproxy.backend_sections import BackendSection
from exporter.targets.haproxy.rendering import ADMIN_SOCKET

_TIMEOUT_SECONDS = 10


def ask(folder: Path, command: str) -> str | None:
    """None if no HAProxy answers."""
    try:
        # A socket's path is limited to about 100 bytes, and the folder's may be longer.
        handle = os.open(folder, os.O_PATH)
        try:
            with socket.socket(socket.AF_UNIX) as connection:
                connection.settimeout(_TIMEOUT_SECONDS)
                connection.connect(f"/proc/self/fd/{handle}/{ADMIN_SOCKET}")
                connection.sendall(f"{command}\n".encode())
                return b"".join(iter(lambda: connection.recv(1 << 20), b"")).decode(errors="replace")
        finally:
            os.close(handle)
    except OSError:
        return None


def serving_pid(folder: Path) -> int | None:
    found = re.search(r"^Pid: (\d+)$", ask(folder, "show info") or "", re.MULTILINE)
    return int(found[1]) if found else None


def server_health(folder: Path) -> dict[tuple[str, str], tuple[str, str]]:
    """The state and last check of each server, by backend and name."""
    rows = csv.DictReader((ask(folder, "show stat -1 4 -1") or "").removeprefix("# ").splitlines())
    return {(row["pxname"], row["svname"]): (row["status"], row["check_status"]) for row in rows}


def starting_state(folder: Path, backends: Iterable[BackendSection]) -> str:
    """A server-state file that names the servers which start down. HAProxy takes every other to be up.

    They are those that are down now, and new ones in a backend where only some nodes can answer.
    """
    down_at: dict[tuple[str, str], str | None] = {}
    for line in (ask(folder, "show servers state") or "").splitlines()[2:]:
        if len(fields := line.split(" ", 13)) > 13:
            down_at[fields[1], fields[3]] = fields[12] if fields[5] == "0" else None
    lines = ["1\n"]
    for section in backends:
        # A count of 1 is one passed check away from up.
        if_new = "1" if section.backend.all_nodes else None
        for name, address, port, weight in section.servers:
            if passed := down_at.get((section.name, name), if_new):
                lines.append(
                    f"1 {section.name} 1 {name} {address} 0 0 {weight} {weight} 0 1 0 {passed} 6 0 0 0 - {port} -\n"
                )
    return "".join(lines)
