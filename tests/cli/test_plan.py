"""`plan` and `explain`, with no servers."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from markdown_it import MarkdownIt

from exporter.report.changes import traffic_effects
from exporter.report.formats import print_lines
from tests.builders import config_map, ingress, key_of, load_balancer, node, service
from tests.planner.routing import NODES, exported, plan_edge
from tests.sandbox import ROOT

WEB = service("shop/web", 30080)
BROKEN = service("shop/bad", 30081, {"custom-attrs": "{"})
EDGE = ("--set", "balancers.edge.address=192.0.2.1", "--set", "pools.edge=198.51.100.0/30")
HOSTILE = "`` <img src=x> [a](b) @team \x1b[2J | *b* ```\n# h\u202e"


@pytest.mark.parametrize(
    "file", sorted((Path(__file__).parents[1] / "cases" / "manifests").iterdir()), ids=lambda f: f.name
)
def test_each_awkward_manifest_gives_its_one_key(run, file):
    result = run("plan", "--offline", "--manifests", file, "--set", "clusterId=prod", "--format", "json", "--strict")
    keys = json.loads(result.stdout)["keys"]
    assert {key: json.loads(value)["port"] for key, value in keys.items() if "/services/" in key} == {
        key_of("shop-web"): 30080
    }
    assert result.returncode == 0


@pytest.mark.parametrize(
    ("objects", "flags", "code"),
    [
        ([WEB, BROKEN], [], 0),
        ([WEB, BROKEN], ["--strict"], 1),
        ([WEB], ["--strict", "--detailed-exitcode"], 2),
        ([WEB], ["--no-such-flag"], 1),
        ([WEB], ["--format", "xml"], 1),
    ],
)
def test_exit_codes(offline, objects, flags, code):
    assert offline(objects, "plan", *flags).returncode == code


def test_a_file_that_is_not_a_manifest_is_one_line(run, tmp_path):
    (tmp_path / "chart.yaml").write_text("{{- if .Values.enabled }}\nkind: Service\n{{- end }}\n")
    result = run("plan", "--offline", "--manifests", "chart.yaml", "--set", "clusterId=prod")
    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (1, "", 1)
    assert "chart.yaml" in result.stderr


@pytest.mark.parametrize(
    "arguments, unwanted",
    [
        ("--help", "pydantic yaml urllib3 rich jinja2 exporter.planner"),
        ("render --help", "pulumi kubernetes rich"),
        ("sync --help", "pulumi kubernetes jinja2 rich exporter.agent"),
        (
            "plan --stack east --offline --manifests examples",
            "pulumi kubernetes jinja2 cryptography rich exporter.agent exporter.controller",
        ),
        ("agent --balancer edge --listen nowhere", "pulumi kubernetes rich exporter.planner exporter.sources"),
    ],
)
def test_a_command_imports_only_what_it_needs(arguments, unwanted):
    program = "import atexit, sys; atexit.register(lambda: print(*sys.modules)); "
    program += "from exporter.cli.main import main; main()"
    command = [sys.executable, "-c", program, *arguments.split()]
    result = subprocess.run(command, cwd=ROOT, env={}, capture_output=True, text=True)
    # The agent stops at its first check, when all of it is loaded.
    assert result.returncode == 0 or "--listen: cannot use" in result.stderr, result.stderr
    assert not set(unwanted.split()) & set(result.stdout.splitlines()[-1].split())


@pytest.mark.parametrize(
    "is_terminal, variables, is_styled",
    [
        (True, {}, True),
        (False, {}, False),
        (False, {"FORCE_COLOR": "1"}, True),
        (True, {"NO_COLOR": "1"}, False),
        (True, {"TERM": "dumb"}, False),
    ],
)
def test_only_a_terminal_gets_colours(is_terminal, variables, is_styled, capsys, monkeypatch):
    for name in ("FORCE_COLOR", "NO_COLOR", "TERM"):
        monkeypatch.setenv(name, variables.get(name, ""))
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    print_lines([("stop", "bold red"), ("why", "")])
    assert capsys.readouterr().out == ("\x1b[1;31mstop\x1b[0m\nwhy\n" if is_styled else "stop\nwhy\n")


def test_plan_imports_no_pulumi_and_works_on_the_examples_without_a_path():
    program = (
        "import sys; from exporter.cli.main import app; app(standalone_mode=False); assert 'pulumi' not in sys.modules"
    )
    arguments = ["plan", "--stack", "east", "--offline", "--manifests", "examples", "--strict"]
    result = subprocess.run(
        [sys.executable, "-c", program, *arguments], cwd=ROOT, env={}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert "New host shop.example.net on edge goes to Service/shop/web" in result.stdout
    assert "\x1b" not in result.stdout


def test_version_and_help(run):
    assert run("--version").stdout.startswith("service-exporter 0.")
    listing = run("--help").stdout
    assert "--install-completion" in listing
    for line in listing.partition("Commands:\n")[2].splitlines():
        assert "Example" in run(line.split()[0], "--help").stdout


def test_a_report_tells_traffic_effects_in_words():
    after = [
        exported("shop/web", 30080, "new.test", loadBalancerSourceRanges=["10.0.0.0/8"], type="LoadBalancer"),
        NODES[0],
    ]
    before = [exported("shop/web", 30080, "old.test"), load_balancer("shop/db", 30081), *NODES]
    effects = traffic_effects(plan_edge(after, plan_edge(before, nodes=[]), nodes=[], weight=0))
    assert effects == [
        "Address 198.51.100.0 is released by Service/shop/db",
        "Port 80 of 198.51.100.0 on edge no longer goes to Service/shop/db",
        "Host old.test on edge no longer goes to Service/shop/web",
        "Node n2 is removed from group all of edge",
        "Service/shop/web accepts clients from 10.0.0.0/8",
        "The weight of prod goes from 100 to 0, which drains it",
        "Node n2 is removed from the node list",
        "New host new.test on edge goes to Service/shop/web",
    ]


def test_a_report_tells_what_happens_to_the_balancer_itself():
    def effects(before, after):
        return traffic_effects(plan_edge([], plan_edge([], edge=before), edge=after))

    agent = {"image": "agent:1", "nodeSelector": {"a": "1", "b": "2"}}
    running, name = {"kubernetes": agent}, "The DaemonSet that runs balancer edge in kube-system"
    assert effects({}, running) == [f"{name} is created"]
    for gone in ({}, {"kubernetes": agent | {"clusters": ["other"]}}):
        assert effects(running, gone) == [f"{name} is deleted, and its nodes stop serving"]
    assert effects(running, {"kubernetes": agent | {"routerId": 7}}) == ["The pods of balancer edge are replaced"]
    assert effects(running, {"kubernetes": agent | {"nodeSelector": {"b": "2", "a": "1"}}}) == []
    assert effects({}, {"httpPort": 8080}) == ["HTTP on balancer edge moves from port 80 to 8080"]


def test_tenants_text_stays_text_in_markdown_and_on_a_terminal(offline):
    notes = {"load-balancer-dns-name": HOSTILE, "custom-attrs": json.dumps({HOSTILE: HOSTILE}), "id-prefix": "`<b>*x*"}
    objects = [service("shop/web", 30080, notes), service("shop/bad", 30081, {"exported": HOSTILE})]
    report = offline(objects, "plan", "--format", "markdown").stdout
    tokens = [child for token in MarkdownIt().parse(report) for child in token.children or ()]
    assert {token.type for token in tokens} <= {"text", "code_inline", "strong_open", "strong_close"}
    assert not any(mark in token.content for token in tokens if token.type == "text" for mark in "@<`[")
    for text in (report, offline(objects, "plan").stdout, offline(objects, "explain", "shop/web").stdout):
        assert text.replace("\n", "").isprintable()


def test_a_long_report_fits_a_comment_and_says_what_it_left_out(offline):
    services = [service(f"shop/s{n}", 30000 + n, {"load-balancer-dns-name": f"é{n}.test"}) for n in range(1200)]
    report = offline([*services, BROKEN], "plan", "--format", "markdown").stdout
    assert 50_000 < len(report.encode()) < 65_536
    assert report.startswith("### `prod`: 1202 to create; 1 error\n")
    assert "`Service/shop/bad` in `cluster.yaml:" in report
    left_out = int(report.splitlines()[-1].split(" changed objects")[0].split()[-1])
    assert left_out + report.count("**`") == 1201


def test_an_offline_overlay_needs_no_credentials_and_fails_only_on_its_own_errors(run, tmp_path):
    (tmp_path / "base.yaml").write_text(yaml.safe_dump_all([BROKEN]))
    (tmp_path / "head.yaml").write_text(yaml.safe_dump_all([WEB, BROKEN]))
    lint = ("plan", "--offline", "--set", "clusterId=prod", "--strict", "--overlay", "head.yaml")
    assert run(*lint).returncode == 1
    assert run(*lint, "--manifests", "base.yaml").returncode == 0
    assert run(*lint, "--overlay-base", "base.yaml").returncode == 0


CLUSTER = [
    exported("shop/web", 30080, "shop.test"),
    BROKEN,
    service("shop/inner", type="ClusterIP"),
    service("shop/quiet", 30082, exported=False),
    service("a-b/c", 30083, created=2020),
    service("a/b-c", 30084),
    ingress("shop/front", ("a.test", "/x", "web")),
    config_map("shop/lb", {"target-service-name": "web"}),
    *NODES,
    node("n3", "192.0.2.103", unschedulable=True, labels={"node-role.kubernetes.io/control-plane": ""}),
]


@pytest.mark.parametrize(
    ("name", "flags", "words"),
    [
        ("shop/web", [], ["published", key_of("shop-web"), "n1: listed, Ready", "n3: left out, cordoned"]),
        ("svc/shop/web", EDGE, ["served by edge", "192.0.2.1:80 shop.test", "n3: left out, labelled node-role"]),
        ("shop/web", ["--set", "namespaces=a"], ["not in `namespaces`"]),
        ("shop/bad", [], ["not published", "custom-attrs"]),
        ("shop/inner", [], ["its type is ClusterIP"]),
        ("shop/quiet", [], ["lacks the annotation"]),
        ("a/b-c", [], ["Service/a-b/c keeps it"]),
        ("a-b/c", [], ["conflict: Service/a/b-c"]),
        ("shop/front", EDGE, ["Ingress/shop/front", "a.test /x (prefix) -> web.80"]),
        ("ConfigMap/shop/lb", EDGE, ["no balancer is the default"]),
        ("Node/n3", EDGE, ["balancer edge: left out"]),
        ("Node/n33", ["--set", "namespaces=a"], ["was not found", "did you mean Node/n3?"]),
        ("Cluster/prod", [], ["cannot explain"]),
        ("shop/wbe", [], ["was not found", "did you mean Service/shop/web?"]),
    ],
)
def test_explain(offline, name, flags, words):
    output = offline(CLUSTER, "explain", name, *flags).output
    assert [each for each in words if each not in output] == [], output
