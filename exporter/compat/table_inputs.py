"""Released names that had to do with reading clusters, manifests and Consul."""

NAMES = {
    "cluster.credentials": {"load_credentials": "compat.reading:load_credentials"},
    "watch.pacing": {"Backoff": "backoff:Backoff"},
    "agent.follower": {"Follower": "compat.reading:ValuesFollower", "values_of": "compat.reading:values_of"},
    "watch.follower": {
        "Follower": "compat.reading:PollFollower",
        "poll_keys": "compat.reading:poll_keys",
        "poll_catalog": "compat.reading:poll_catalog",
    },
}
