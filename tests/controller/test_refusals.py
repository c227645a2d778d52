"""What is still deleted in a cloud while a refusal or a guard makes the other deletes wait."""

import pytest

from exporter.controller.work import departed_servers, free_to_go
from exporter.declare.state import Recorded, State
from tests.builders import endpoint_slice, ingress, load_balancer, service
from tests.clouds.engine import Cloud, kind_of
from tests.clouds.planned import NGINX, apps, link_to

APPS = apps(["web", "api"])


def state_of(cloud):
    def recorded(resource):
        outputs, needs = cloud.recorded[resource.id], tuple(map(link_to, resource.needs()))
        deleted_with = link_to(resource.deleted_with) if resource.deleted_with else ""
        return Recorded(link_to(resource.id), outputs, outputs, needs, outputs["id"], "ours", deleted_with=deleted_with)

    return State({id: recorded(resource) for id, resource in cloud.live.items()})


def deleted_after(cloud, objects, refuses):
    result = cloud.plan(objects)
    list(cloud.update(result, refuses))
    waiting = [resource for resource in result.built.resources if cloud.live.get(resource.id) != resource]
    going = cloud.live.keys() - {resource.id for resource in result.built.resources}
    assert waiting and going
    return free_to_go(going, waiting, state_of(cloud))


@pytest.mark.parametrize("target", ["octavia", "alibaba"])
def test_another_tenants_balancer_goes_and_what_the_refused_one_uses_stays(target):
    cloud = Cloud(target)
    cloud.settle([load_balancer("shop/db", 30500), load_balancer("blog/db", 30501)])
    blogs = sorted(id for id in cloud.live if "/blog/" in id.name)
    moved = load_balancer("shop/db", 30502, sessionAffinity="ClientIP")
    assert deleted_after(cloud, [moved], lambda resource: "Server" in resource.type or "Pool" in resource.type) == blogs


def test_a_balancer_stays_until_the_one_at_its_new_address_listens():
    cloud = Cloud("octavia", options={"floatingNetwork": None})
    cloud.settle([load_balancer("shop/db", 30500, loadBalancerIP="10.1.0.7")])
    moved = load_balancer("shop/db", 30500, loadBalancerIP="10.1.0.8")
    assert deleted_after(cloud, [moved], lambda resource: kind_of(resource) == "Listener") == []


def test_a_policy_that_forbids_stays_until_its_successor_is_complete():
    def with_admin(kind):
        admin = ingress("shop/admin", ("a.test", "/admin", "web", kind), annotations={f"{NGINX}auth-type": "basic"})
        return [admin, ingress("shop/any", (None, "/", "web")), ingress("shop/web", ("a.test", "/", "web")), *APPS]

    cloud = Cloud("octavia")
    cloud.settle(with_admin("Exact"))
    assert deleted_after(cloud, with_admin("Prefix"), lambda resource: kind_of(resource) == "L7PolicyV2") == []


@pytest.mark.parametrize("target", ["gce", "alibaba"])
def test_a_hold_keeps_no_pod_that_has_left_a_group_which_stays(target):
    def on_pod(address):
        notes = {"service-exporter/backends": "pods"}
        if target == "alibaba":
            return [load_balancer("shop/web", 30500, notes), endpoint_slice("shop/web", 8080, (address, "one"))]
        web = service("shop/web", 30500, notes, exported=False)
        return [ingress("shop/web", ("a.test", "/", "web")), web, endpoint_slice("shop/web", 8080, (address, "one"))]

    def departed(objects):
        result = cloud.plan(objects)
        planned = {resource.id for resource in result.built.resources}
        return [id.name.split("/")[-2] for id in departed_servers(result.plan.settings, planned, state_of(cloud))]

    cloud = Cloud(target)
    cloud.settle(on_pod("10.8.0.1"))
    assert (departed(on_pod("10.8.0.2")), departed([])) == (["10.8.0.1"], [])
