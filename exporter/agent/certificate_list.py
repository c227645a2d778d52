"""The lines of HAProxy's list of certificates. Each line's SNI filters say which hosts it serves.

HAProxy prefers an ECDSA wildcard to an exact RSA name, and of two equal names it takes the one loaded first. The
filters leave it no such choice where a Secret is concerned.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from exporter.agent.certificate_folder import FolderCertificate
from exporter.agent.unsealing import Unsealed

CERTIFICATE_LIST = "certificates.list"
_FILTER = re.compile(r"!?[-*.a-z0-9_]+")  # a common name may be any text
# A line holds 2,048 words and 64 kB, and a command of the runtime API less.
_HOSTS_ON_A_LINE = 50
_MAX_FILTERS, _MAX_FILTER_BYTES = 2000, 60_000


@dataclass(frozen=True)
class ListedCertificate:
    path: str  # as HAProxy knows it
    line: str
    files: tuple[Path, ...] = ()  # none: it is all at `path`
    version: Hashable = None
    order_matters: bool = False  # another certificate of the folder has one of its names

    def read(self) -> str:
        return "\n".join(file.read_text(errors="replace") for file in self.files or [Path(self.path)])


def wildcard_of(host: str) -> str:
    return f"*.{host.partition('.')[2]}"


def fits_a_line(filters: Collection[str]) -> bool:
    return len(filters) < _MAX_FILTERS and sum(len(each) + 2 for each in filters) < _MAX_FILTER_BYTES


def secret_lines(
    chosen: Mapping[str, Unsealed], excluded: Mapping[str, Collection[str]], link: Callable[[str, Sequence[str]], str]
) -> list[ListedCertificate]:
    """`excluded` has the hosts under each wildcard that its certificate must not serve."""
    lines: list[tuple[str, list[str]]] = []
    exact: dict[str, list[str]] = {}
    for host in sorted(chosen):
        if host in excluded:
            lines.append((chosen[host].digest, [host, *(f"!{each}" for each in sorted(excluded[host]))]))
        else:
            exact.setdefault(chosen[host].digest, []).append(host)
    for digest, hosts in exact.items():
        lines += [(digest, hosts[at : at + _HOSTS_ON_A_LINE]) for at in range(0, len(hosts), _HOSTS_ON_A_LINE)]
    linked = ((link(digest, filters), filters) for digest, filters in lines)
    return [ListedCertificate(path, " ".join([path, *filters])) for path, filters in linked]


def folder_lines(
    folder: Sequence[FolderCertificate],
    has_default: bool,
    chosen: Mapping[str, Unsealed],
    excluded: Mapping[str, Collection[str]],
) -> list[ListedCertificate]:
    """A certificate of the folder serves its own names, apart from those that a Secret serves."""
    named = Counter(host for each in folder for host in each.hosts)
    rsa_hosts: dict[str, list[str]] = {}
    for host in sorted(chosen) if any(not each.is_rsa for each in folder) else ():
        if chosen[host].is_rsa:
            rsa_hosts.setdefault(wildcard_of(host), []).append(f"!{host}")
    lines = []
    for place, each in enumerate(folder):
        own = [host for host in each.hosts if host not in chosen]
        # Where a Secret has taken the wildcard, the other namespaces' hosts under it still need this certificate.
        left = [host for name in each.hosts for host in sorted(excluded.get(name, ()))]
        left = [host for host in left if host not in chosen and host not in named]
        outranked = [] if each.is_rsa else [word for name in own for word in rsa_hosts.get(name, ())]
        filters = [word for word in (*own, *left, *outranked) if _FILTER.fullmatch(word)]
        if (len(own) == len(each.hosts) and not outranked) or not fits_a_line(filters):
            filters = []
        elif not filters and place == 0 and has_default:
            filters = ["!*"]
        elif not filters:
            continue
        shares_a_name = any(named[host] > 1 for host in each.hosts)
        line = " ".join([each.name, *filters])
        lines.append(ListedCertificate(str(each.files[0]), line, each.files, each.version, shares_a_name))
    return lines
