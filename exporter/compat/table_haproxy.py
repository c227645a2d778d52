"""Released names that had to do with rendering a balancer's files."""

MODULES = {"balancer.merge": "targets.haproxy.merged"}

NAMES = {
    "balancer.backends": {"backend_section": "compat.haproxy:backend_section"},
    "balancer.frontends": {
        "HOSTS_HEADER": "compat.haproxy:HOSTS_HEADER",
        "PATHS_HEADER": "compat.haproxy:PATHS_HEADER",
        "Shares": "compat.haproxy:Shares",
        "frontend_section": "compat.haproxy:frontend_section",
        "map_entries": "compat.haproxy:map_entries",
        "map_text": "targets.haproxy.maps:map_text",
        "shares_of": "compat.haproxy:shares_of",
    },
    "balancer.merge": {"Target": "targets.haproxy.merged:MergedRule", "merge": "compat.haproxy:merge"},
    "balancer.servers": {"servers_of": "compat.haproxy:servers_of"},
}
