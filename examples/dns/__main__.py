"""Publishes the cluster, and makes a DNS record in Route 53 for each host that its balancers serve.

Use it in place of a project's `__main__.py`, after `pip install pulumi-aws`. It needs two more settings:

    pulumi config set dns:zoneId Z0123456789
    pulumi config set dns:domain example.com
"""

import ipaddress

import pulumi
from pulumi_aws import route53

import exporter

config = pulumi.Config("dns")
zone_id, domain = config.require("zoneId"), config.require("domain")


def record_type(address: pulumi.Input[str]) -> str:
    """An address that a cloud allocates is not known yet. Those of Octavia and GCE are IPv4."""
    return "AAAA" if isinstance(address, str) and ipaddress.ip_address(address).version == 6 else "A"


published = exporter.publish()
for host, addresses in published.hosts.items():
    # Tenants choose the hosts, so only names below your own domain get a record.
    if host.endswith(f".{domain}"):
        for kind in sorted(set(map(record_type, addresses))):
            records = [each for each in addresses if record_type(each) == kind]
            route53.Record(f"{host}/{kind}", zone_id=zone_id, name=host, type=kind, ttl=60, records=records)

pulumi.export("served", sorted(published.hosts))
