"""A DNS Service, through the planner, the agent, HAProxy and nginx."""

import dns.exception
import dns.message
import dns.query

from tests.agent.test_udp import NameServer
from tests.builders import load_balancer, node
from tests.rig.servers import eventually
from tests.sandbox import free_port

NODES = ["127.0.1.1", "127.0.1.2"]
ADDRESS = "127.0.53.1"


def answers(send, port):
    found = set()
    for number in range(1, 13):
        try:
            reply = send(dns.message.make_query("shop.test", "A"), ADDRESS, 2, port, f"127.0.8.{number}")
        except (dns.exception.DNSException, OSError, EOFError):
            return None
        found.add(reply.answer[0][0].address)
    return found


def test_dns_is_answered_over_udp_and_tcp_on_one_address_and_still_after_a_node_dies(live):
    port, node_port = free_port(), free_port()
    servers = [live.serve(NameServer(address, node_port)) for address in NODES]
    ports = [{"name": each.lower(), "port": port, "nodePort": node_port, "protocol": each} for each in ("UDP", "TCP")]
    objects = [*(node(f"n{at}", address) for at, address in enumerate(NODES)), load_balancer("shop/dns", ports=ports)]
    live.publish(live.plan(objects, pools={"edge": [f"{ADDRESS}/32"]}).values)
    live.agent().ready()
    eventually(lambda: answers(dns.query.udp, port) == answers(dns.query.tcp, port) == set(NODES))
    servers[0].stop()
    eventually(lambda: answers(dns.query.udp, port) == answers(dns.query.tcp, port) == {NODES[1]}, 60)
