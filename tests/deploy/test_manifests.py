"""What cannot run without a container engine is linted, and its commands are given to the real parser."""

import json
import os
import re
from functools import partial

import pytest
import yaml
from cel_expr_python import cel

from draftwire.address import Address
from draftwire_cli.flags import fields_of
from draftwire_cli.main import main
from draftwire_cli.pair import pair_configs
from draftwire_serving.config import DraftConfig, VerifierConfig
from tests.support.programs import ROOT, node_project, output_of

DEPLOY, CHART = ROOT / "deploy", ROOT / "deploy/helm/draftwire"
SECURE = "tls.existingSecret=t,tls.requireClientCertificates=true,auth.existingSecret=a"
VALUES = {
    "default": "speculation=true",
    "own GPU": f"draft.placement=gpu,autoscaling.enabled=true,weights.tokenSecret=hub,{SECURE}",
    "shared": f"draft.placement=shared,weights.existingClaim=weights,{SECURE}",
    "lookup": "draft.placement=lookup,verifier.gpus=0,verifier.model=/models/m,istio.enabled=true,env.A=1",
}


def parse(arguments):
    """The settings that a command line gives, checked as at start-up."""
    name, *flags = arguments
    values = main.commands[name].make_context(name, flags).params
    if name == "serve":
        return pair_configs(values)
    config = {"verifier": VerifierConfig, "draft": DraftConfig}[name]
    return [config(**fields_of(config, values))]


def render(values):
    text = output_of("helm", "template", "x", CHART, "--kube-version=1.33.0", f"--set={values}")
    return [document for document in yaml.safe_load_all(text) if document]


def pods(documents):
    return {
        document["metadata"]["name"]: document["spec"]["template"]
        for document in documents
        if document["kind"] == "Deployment"
    }


@pytest.mark.parametrize("values", VALUES.values(), ids=VALUES)
def test_the_chart_is_valid_and_its_commands_parse(values, tmp_path):
    output_of("helm", "lint", "--strict", CHART, "--kube-version=1.33.0", f"--set={values}")
    documents = render(values)
    built_in = [document for document in documents if "istio.io" not in document["apiVersion"]]
    (tmp_path / "all.yaml").write_text(yaml.safe_dump_all(built_in))
    output_of("kubernetes-validate", "--strict", tmp_path / "all.yaml")

    for name in ("tls/tls.crt", "tls/tls.key", "tls/ca.crt", "auth/clients", "auth/verifier"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    for pod in pods(documents).values():
        (container,) = pod["spec"]["containers"]
        mounts = {mount["mountPath"] for mount in container["volumeMounts"]}
        assert set(re.findall(r"/etc/draftwire/\w+", str(container["args"]))) <= mounts
        arguments = [word.replace("/etc/draftwire", str(tmp_path)) for word in container["args"]]
        config = parse(arguments)[-1]
        probes = {
            container[f"{kind}Probe"]["grpc"]["port"]
            for kind in ("startup", "readiness", "liveness")
        }
        listening = (config.listen, config.health_listen, config.metrics_listen)
        assert {Address.parse(address).host for address in listening} == {"::"}
        assert probes == {Address.parse(config.health_listen).port}
        assert pod["spec"]["terminationGracePeriodSeconds"] > config.grace_period + 10


def test_each_placement_asks_for_its_gpus():
    def gpus(values):
        containers = {
            name: pod["spec"]["containers"][0] for name, pod in pods(render(values)).items()
        }
        found = {
            name: container["resources"].get("limits", {}).get("amd.com/gpu", 0)
            for name, container in containers.items()
        }
        assert all(
            container["image"].endswith("-rocm") == bool(found[name])
            for name, container in containers.items()
        )
        return found

    assert list(map(gpus, VALUES.values())) == [
        {"x-verifier": 1, "x-draft": 0},
        {"x-verifier": 1, "x-draft": 1},
        {"x-pair": 1},
        {"x-verifier": 0, "x-draft": 0},
    ]


def test_gpu_pods_can_follow_the_device_plugins_recipe_and_roll_with_no_spare_gpu():
    def settings(values):
        found = {}
        for document in render(values):
            if document["kind"] == "Deployment":
                pod = document["spec"]["template"]["spec"]
                resources = pod["containers"][0]["resources"]
                found[document["metadata"]["name"]] = (
                    resources.get("limits"),
                    resources["requests"].get("ephemeral-storage"),
                    pod["securityContext"]["seccompProfile"]["type"],
                    pod.get("hostIPC", False),
                    document["spec"]["strategy"]["rollingUpdate"],
                )
        return found

    surge = {"maxSurge": 1, "maxUnavailable": 0}
    in_place = {"maxSurge": 0, "maxUnavailable": 1}
    changed = (
        "gpuResource=amd.com/cpx_nps4,gpuPods.seccompProfile=Unconfined,gpuPods.hostIPC=true,"
        "verifier.rollingUpdate.maxSurge=0,verifier.rollingUpdate.maxUnavailable=1,"
        "verifier.downloadSize=150Gi"
    )
    assert settings(changed) == {
        "x-verifier": ({"amd.com/cpx_nps4": 1}, "150Gi", "Unconfined", True, in_place),
        "x-draft": (None, "1Gi", "RuntimeDefault", False, surge),
    }
    as_before = ({"amd.com/gpu": 1}, None, "RuntimeDefault", False, surge)
    assert settings("weights.existingClaim=weights")["x-verifier"] == as_before
    older = "gpuResource=null,gpuPods=null,verifier.rollingUpdate=null,verifier.downloadSize=null"
    assert settings(older)["x-verifier"] == as_before


def test_the_mesh_neither_ends_nor_retries_a_stream_and_outlasts_the_drain():
    documents = render(VALUES["lookup"])
    routes = [
        route
        for document in documents
        if document["kind"] == "VirtualService"
        for route in document["spec"]["http"]
    ]
    assert [(route.get("timeout"), route["retries"]) for route in routes] == [
        (None, {"attempts": 0})
    ] * 3
    for pod in pods(documents).values():
        sidecar = yaml.safe_load(pod["metadata"]["annotations"]["proxy.istio.io/config"])
        assert (
            sidecar["terminationDrainDuration"]
            == f"{pod['spec']['terminationGracePeriodSeconds']}s"
        )


def test_the_custom_resources_fit_their_schemas_and_name_real_ports(tmp_path):
    documents = render("istio.enabled=true,podMonitor.enabled=true,draft.placement=shared")
    custom = [
        document
        for document in documents
        if re.search(r"istio\.io|coreos\.com", document["apiVersion"])
    ]
    check = partial(output_of, "node", "check_resources.js", cwd=node_project(tmp_path))
    kinds = check(input=json.dumps(custom)).split()
    assert set(kinds) == {"DestinationRule", "PeerAuthentication", "PodMonitor", "VirtualService"}
    with pytest.raises(AssertionError, match="allowed values"):
        check(input=json.dumps(custom).replace("ISTIO_MUTUAL", "MUTUAL_ISTIO"))

    (container,) = pods(documents)["x-pair"]["spec"]["containers"]
    scraped = custom[kinds.index("PodMonitor")]["spec"]["podMetricsEndpoints"]
    assert {endpoint["port"] for endpoint in scraped} <= {
        port["name"] for port in container["ports"]
    }


def values_at(value, steps):
    if not steps:
        return [value]
    step, *rest = steps
    children = value if step == "*" else [value[step]] if step in value else []
    return [found for child in children for found in values_at(child, rest)]


def broken_istio_rules(documents):
    """The paths whose CEL rule does not hold."""
    rules = yaml.safe_load((ROOT / "tests/deploy/istio_rules.yaml").read_text())
    environment = cel.NewEnv(variables={"self": cel.Type.DYN})
    return {
        path
        for document in documents
        if "istio.io" in document["apiVersion"]
        for path, rule in rules[document["kind"]].items()
        for value in values_at(document, path.split("."))
        if environment.compile(rule).eval(data={"self": value}).value() is not True
    }


@pytest.mark.parametrize("placement", ["cpu", "shared"])
def test_istios_resources_pass_their_validation_rules(placement):
    documents = render(f"istio.enabled=true,draft.placement={placement}")
    assert broken_istio_rules(documents) == set()
    for right, wrong, path in [
        ('"retries"', '"timeout": "0s", "retries"', "spec.http.*.timeout"),
        ('"3600s"', '"0s"', "spec.trafficPolicy.connectionPool.http.idleTimeout"),
        ('"9464"', '"94640"', "spec.portLevelMtls"),
        ('"selector"', '"other"', "spec"),
        ('"draftwire"', '"draft*"', "spec.selector.matchLabels"),
    ]:
        assert broken_istio_rules(json.loads(json.dumps(documents).replace(right, wrong))) == {path}


def test_switching_speculation_off_restarts_no_pod():
    on, off = render("speculation=true"), render("speculation=false")
    assert [new["data"] for old, new in zip(on, off, strict=True) if old != new] == [
        {"speculation": "off"}
    ]


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ("verifier.revision=", "pin the revision"),
        ("draft.placment=gpu", "placment"),
        ("tls.requireClientCertificates=true", "needs tls.existingSecret"),
    ],
)
def test_the_chart_refuses_values_that_it_would_ignore(values, complaint):
    with pytest.raises(AssertionError, match=complaint):
        render(values)


def test_compose_is_valid_and_its_commands_parse_and_meet_envoy():
    files = ["-f", DEPLOY / "compose.yaml", "-f", DEPLOY / "compose.rocm.yaml"]
    printed = output_of(
        "docker-compose", *files, "config", "--format=json", env=os.environ | {"RENDER_GID": "1"}
    )
    services = json.loads(printed)["services"]
    envoy = yaml.safe_load((DEPLOY / "envoy.yaml").read_text())["static_resources"]
    for cluster in envoy["clusters"]:
        (member,) = cluster["load_assignment"]["endpoints"][0]["lb_endpoints"]
        name, port = member["endpoint"]["address"]["socket_address"].values()
        assert parse(services[name]["command"])[0].listen == f"0.0.0.0:{port}"
    for volume in (mount for service in services.values() for mount in service.get("volumes", ())):
        assert volume["type"] != "bind" or os.path.exists(volume["source"])


@pytest.mark.parametrize("name", ["cpu", "rocm"])
def test_an_image_is_lint_clean_not_root_and_sets_real_variables(name):
    path = DEPLOY / f"{name}.Dockerfile"
    output_of("hadolint", path)
    assert re.findall(r"^USER (.*)", path.read_text(), re.MULTILINE) == ["10001"]
    known = {parameter.envvar for parameter in main.commands["serve"].params}
    assert set(re.findall(r"DRAFTWIRE_\w+", path.read_text())) <= known


def test_the_alerts_fire_when_they_should_and_each_is_in_the_runbook():
    output_of("promtool", "check", "config", DEPLOY / "prometheus/prometheus.yml")
    output_of("promtool", "test", "rules", ROOT / "tests/deploy/alert_cases.yml")
    (group,) = yaml.safe_load((DEPLOY / "prometheus/alerts.yml").read_text())["groups"]
    sections = re.findall(
        r"^## (Draftwire\w+)", (ROOT / "docs/runbook.md").read_text(), re.MULTILINE
    )
    assert sections == [rule["alert"] for rule in group["rules"]]
