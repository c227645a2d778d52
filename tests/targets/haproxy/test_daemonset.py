"""The agent as a DaemonSet."""

import json

from exporter.consul.connection import ConsulConnection
from exporter.model.settings import parse_settings
from exporter.targets.haproxy.daemonset import agent_manifests
from tests.builders import ingress, node, service
from tests.rig.balancer import NODE, ROOT
from tests.sandbox import ConsulServer, free_port

IMAGE = "example.test/service-exporter:1"


def manifests(consul, **kubernetes):
    edge = {"address": "127.0.0.1", "kubernetes": {"image": IMAGE} | kubernetes}
    return agent_manifests("edge", parse_settings({"clusterId": "prod", "balancers": {"edge": edge}}), consul)


def stored_pod(kube, wanted):
    [daemon_set] = wanted
    kube.kubectl("apply", "--server-side", "--validate=strict", "-f", "-", input=json.dumps(daemon_set))
    place = ("DaemonSet", daemon_set["metadata"]["name"], "kube-system")
    stored = kube.get(*place)
    kube.delete(*place)
    return stored["spec"]["template"]["spec"]


def test_the_stored_command_and_environment_serve_traffic(rig, kube):
    web, port = rig.app("web"), free_port()
    with ConsulServer(rig.folder / "consul", acl=True) as rig.consul:
        objects = [ingress("shop/web", ("web.test", "/", "web")), service("shop/web", web.port), node("one", NODE)]
        rig.publish(rig.plan(objects).values)
        connection = ConsulConnection(rig.consul.url, datacenter="dc1", token=rig.consul.token)
        pod = stored_pod(kube, manifests(connection, tokenSecret="consul", certificatesSecret="tls", statusPort=port))
        assert rig.consul.token not in json.dumps(pod)

        [container] = pod["containers"]
        secrets = {("consul", "token"): rig.consul.create_token(f'key_prefix "{ROOT}" {{ policy = "read" }}')}
        env = {"TMPDIR": str(rig.folder)}
        for each in container["env"]:
            reference = each.get("valueFrom", {}).get("secretKeyRef")
            env[each["name"]] = secrets[reference["name"], reference["key"]] if reference else each["value"]
        rig.run(container["command"], container["readinessProbe"]["httpGet"]["port"], env).ready()
        assert rig.get().name == "web"

    assert (pod["hostNetwork"], pod["automountServiceAccountToken"]) == (True, False)
    security = container["securityContext"]
    assert security["capabilities"] == {"drop": ["ALL"], "add": ["NET_BIND_SERVICE"]}
    assert (security["readOnlyRootFilesystem"], security["allowPrivilegeEscalation"]) == (True, False)


def test_the_api_server_accepts_every_option(kube):
    options = {"consulTlsSecret": "ca", "consulClientCertificate": True, "templatesConfigMap": "tuning"}
    options |= {"interface": "eth1", "peers": ["192.0.2.11"], "consulAddress": "consul.test:8501"}
    options |= {"nodeSelector": {"edge": "true"}, "tolerations": [{"key": "edge", "operator": "Exists"}]}
    [container] = stored_pod(kube, manifests(ConsulConnection("https://127.0.0.1:1"), **options))["containers"]
    assert container["securityContext"]["capabilities"]["add"] == ["NET_BIND_SERVICE", "NET_ADMIN", "NET_RAW"]
    assert container["command"][-6:] == ["--interface", "eth1", "--router-id", "51", "--peer", "192.0.2.11"]
    env = {each["name"]: each["value"] for each in container["env"]}
    assert env["CONSUL_HTTP_ADDR"] == "https://consul.test:8501"
    assert env["CONSUL_CLIENT_KEY"].removesuffix("/tls.key") in [
        each["mountPath"] for each in container["volumeMounts"]
    ]


def test_a_toleration_may_leave_fields_empty_as_kubernetes_allows(kube):
    tolerations = [{"key": "", "operator": "Exists", "effect": ""}, {"key": "edge", "operator": "", "value": ""}]
    pod = stored_pod(kube, manifests(ConsulConnection("http://127.0.0.1:1"), tolerations=tolerations))
    assert pod["tolerations"] == [{"operator": "Exists"}, {"key": "edge"}]


def test_only_the_named_clusters_run_it():
    assert manifests(ConsulConnection("http://127.0.0.1:1"), clusters=["other"]) == []
