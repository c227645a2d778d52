"""A target that builds its "load balancer" from Consul's catalog, so that the real engine and provider can run it.

Run as a script, it is `service-exporter` with the target registered.
"""

from pydantic import BaseModel

import exporter
from exporter import Allocated, Built, Resource, SecretInput, Support, Target

ADDRESS = "192.0.2.77"


class ToyOptions(BaseModel):
    password: str = "first-password"
    datacenter: str | None = None  # one that does not exist makes the "cloud" refuse


class ToyCloud(Target):
    name = "toy"
    support = Support(allocates_addresses=True, one_cluster=True)
    options = ToyOptions

    def build(self, balancer):
        options = balancer.options or ToyOptions()
        address = Resource("consul:index/node:Node", "toy address", {"name": "toy", "address": ADDRESS})
        listeners = {
            route.object: Resource(
                "consul:index/service:Service",
                f"toy listener {route.object}",
                {
                    "node": address.output("name"),
                    "name": route.object.replace("/", "-"),
                    "port": route.listeners[0].port,
                    "meta": {"password": SecretInput(options.password)},
                    "datacenter": options.datacenter,
                },
            )
            for route in balancer.routes
        }
        allocated = {owner: Allocated(address.output("address"), (each,)) for owner, each in listeners.items()}
        return Built((address, *listeners.values()), allocated)


exporter.register_target(ToyCloud())

if __name__ == "__main__":
    from exporter.cli.main import main

    main()
