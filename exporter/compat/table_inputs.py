"""Released names that had to do with reading clusters, manifests and Consul."""

MODULES = {
    "manifests.defaults": "model.schema.routed_kinds",
    "manifests.schema": "model.schema.common",
    "manifests.shapes": "model.schema.shapes",
    "plan.decode": "model.schema.routed_kinds",
}

NAMES = {
    "manifests.defaults": {"fill_defaults": "compat.reading:fill_defaults"},
    "manifests.model": {"API_VERSIONS": "compat.reading:API_VERSIONS"},
    "manifests.shapes": {"Report": "model.schema.shapes:Problems"},
    "cluster.credentials": {"load_credentials": "compat.reading:load_credentials"},
    "watch.pacing": {"Backoff": "backoff:Backoff"},
    "agent.follower": {"Follower": "compat.reading:ValuesFollower", "values_of": "compat.reading:values_of"},
    "watch.follower": {
        "Follower": "compat.reading:PollFollower",
        "poll_keys": "compat.reading:poll_keys",
        "poll_catalog": "compat.reading:poll_catalog",
    },
}
