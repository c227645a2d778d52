"""Released names that had to do with planning."""

_WORDED = ("address_claim", "listener_claims", "route_claims", "rule_claim", "rule_claims")

NAMES = {
    "plan.balancers.context": {"default_backend_owner": "plan.routing.stored:default_backend_owner"},
    "plan.balancers.leases": {"Allocator": "plan.routing.allocating:Allocator"},
    "plan.contest": {"Bid": "plan.contest:Contender"},
    "plan.nodes": {"EMPTY_LIST": "model.node_list:EMPTY_LIST"},
    "routes.claims": {name: f"compat.planning:{name}" for name in _WORDED},
}
