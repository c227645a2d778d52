"""Released names that had to do with declaring resources, `sync` and `watch`."""

MODULES = {
    "declare.in_cluster": "compat.declaring",
    "declare.names": "targets.resource_names",
    "declare.ordering": "compat.declaring",
    "declare.resources": "compat.declaring",
    "watch.leader": "sync.leader",
    "watch.record": "sync.handover",
}

NAMES = {
    "declare.names": {
        "manifest_name": "compat.declaring:manifest_name",
        "manifest_type": "compat.declaring:manifest_type",
        "provider_inputs": "targets.cluster_resources:provider_inputs",
        "status_inputs": "targets.cluster_resources:status_inputs",
    },
    "declare.resources": {
        "ExportedService": "compat.declaring:ExportedServiceKey",
        "NodeGroup": "compat.declaring:NodeGroupKey",
        "NodeList": "compat.declaring:NodeListKey",
        "Route": "compat.declaring:RouteKey",
    },
    "declare.status": {"LoadBalancerStatus": "compat.declaring:LoadBalancerStatus"},
    "sync.state": {
        "Address": "model.resources:ResourceId",
        "PROVIDERS": "model.resources:PROVIDERS",
        "Resource": "declare.recorded:Recorded",
        "ROOT_TYPE": "declare.recorded:ROOT_TYPE",
    },
    "watch.approval": {"with_approval_commands": "compat.engine_parts:with_approval_commands"},
    "watch.source": {"with_pods_grouped": "compat.engine_parts:with_pods_grouped"},
    "watch.record": {"Record": "sync.handover:Handover"},
}
