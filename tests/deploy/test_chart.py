"""The chart on a real API server, whose controllers make its pods."""

import json

import pytest
import yaml

import shardkeep
from tests.deploy.containers import output_of
from tests.deploy.control_plane import CHART
from tests.support.processes import ROOT, environment

TLS = {"enabled": True, "coordinatorSecret": "of-coordinator", "jobSecret": "of-job"}
ELSEWHERE = {"enabled": False, "address": "other.elsewhere.svc:7470"}
PLAIN = {"enabled": False}
OWN = {"jobSecret": "of-job"}
CONFIGURATIONS = {
    "default": ({}, 1, 2),
    "coordinator alone": ({"job": {"enabled": False}}, 1, 0),
    "job alone": (
        {"coordinator": ELSEWHERE, "security": {"token": {"secret": "s"}, "tls": PLAIN}},
        0,
        2,
    ),
    "tenant": ({"coordinator": ELSEWHERE, "security": {"token": OWN, "tls": OWN}}, 0, 2),
    "tls": ({"security": {"token": {"enabled": False}, "tls": TLS}}, 1, 2),
    "tls and token": ({"security": {"tls": TLS}}, 1, 2),
    "insecure": ({"security": {"token": PLAIN, "tls": PLAIN, "insecure": True}}, 1, 2),
    "one pod": ({"job": {"pods": 1, "replicas": 0}, "networkPolicy": {"enabled": False}}, 1, 1),
    "ipv6": ({"coordinator": {"host": "[::]"}, "image": {"pullSecrets": ["pull"]}}, 1, 2),
}


def variables_of(pod):
    return {entry["name"]: entry.get("value") for entry in pod["spec"]["containers"][0]["env"]}


def secrets_of(pod, container):
    mounted = {mount["name"] for mount in container["volumeMounts"]}
    volumes = pod["spec"]["volumes"]
    return {v["secret"]["secretName"] for v in volumes if "secret" in v and v["name"] in mounted}


@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_its_pods_are_admitted(namespace, name):
    values, coordinators, members = CONFIGURATIONS[name]
    namespace.install("it", values)
    for component, count in (("coordinator", coordinators), ("job", members)):
        assert count == 0 or len(namespace.pods(component, count)) == count


def test_the_longest_release_name(namespace):
    namespace.install("a.b" + "c" * 50, {})
    assert namespace.pods("coordinator", 1)
    assert namespace.pods("job", 2)


def test_gpus_and_monitoring(namespace):
    job = {"device": "cuda", "pods": 4, "membersPerPod": 8, "resources": {"requests": {"cpu": 32}}}
    monitoring = {"podMonitor": True, "rules": True, "dashboards": True, "labels": {"release": "p"}}
    namespace.install("it", {"job": job, "monitoring": monitoring})
    (container,) = namespace.pods("job", 4)[0]["spec"]["containers"]
    assert container["resources"]["limits"] == {"nvidia.com/gpu": "8"}
    assert {"name": "OMP_NUM_THREADS", "value": "4"} in container["env"]
    endpoints = namespace.get("podmonitor", "it-metrics")["spec"]["podMetricsEndpoints"]
    assert [endpoint["port"] for endpoint in endpoints] == [p["name"] for p in container["ports"]]
    rules = namespace.get("prometheusrule", "-lrelease=p")["items"][0]["spec"]
    assert rules == yaml.safe_load((CHART / "files/alerts.yml").read_text())
    for name, text in namespace.get("configmap", "it-dashboards")["data"].items():
        assert json.loads(text) == json.loads((CHART / "files/dashboards" / name).read_text())
    assert namespace.get("pdb", "it-job")["spec"]["minAvailable"] == 3


def test_what_a_platform_adds_reaches_the_pods(namespace):
    namespace.kubectl("create", "priorityclass", namespace.name, "--value=7")
    added = {"podLabels": {"a": "1"}, "podAnnotations": {"b": "2"}}
    added["priorityClassName"] = namespace.name
    job = {**added, "labels": {"c": "3"}, "resources": {"limits": {"cpu": 6}}}
    namespace.install("it", {"coordinator": added, "job": job})
    for pod in (*namespace.pods("coordinator", 1), *namespace.pods("job", 2)):
        found = pod["metadata"]["labels"]["a"], pod["metadata"]["annotations"]["b"]
        assert (*found, pod["spec"]["priority"]) == ("1", "2", 7)
    assert {"name": "OMP_NUM_THREADS", "value": "6"} in pod["spec"]["containers"][0]["env"]
    assert namespace.get("job", "it-job")["metadata"]["labels"]["c"] == "3"


def test_the_secret_outlives_an_upgrade_and_no_trainer_has_it(namespace):
    namespace.install("it", {})
    kept = "secret", "it-token", "it-authority"
    secrets = [secret["data"] for secret in namespace.get(*kept)["items"]]
    namespace.install("it", {"monitoring": {"rules": True}})
    assert [secret["data"] for secret in namespace.get(*kept)["items"]] == secrets
    pod = namespace.pods("job", 2)[0]
    assert secrets_of(pod, pod["spec"]["initContainers"][0]) == {"it-token"}
    assert secrets_of(pod, pod["spec"]["containers"][0]) == {"it-job-tls"}


def test_the_defaults_are_safe(namespace):
    namespace.install("it", {})
    budget = namespace.get("pdb", "it-job")["spec"]
    assert (budget["minAvailable"], budget["unhealthyPodEvictionPolicy"]) == (1, "IfHealthyBudget")
    assert variables_of(namespace.pods("job", 2)[0])["SHARDKEEP_GRACE"] == "30"
    command = namespace.pods("job", 2)[0]["spec"]["containers"][0]["command"]
    assert "--run-id=$(SHARDKEEP_RUN_ID)" in command
    monitoring = {"matchLabels": {"kubernetes.io/metadata.name": "monitoring"}}
    for policy in namespace.get("networkpolicy")["items"]:
        scrapers = policy["spec"]["ingress"][-1]["from"]
        assert scrapers == [{"podSelector": {}}, {"namespaceSelector": monitoring}]


def test_another_release_gets_its_certificate_from_the_coordinators(namespace):
    namespace.install("it", {"job": {"enabled": False}})
    coordinator = {"enabled": False, "address": f"it-coordinator.{namespace.name}.svc:7470"}
    namespace.install(
        "b", {"coordinator": coordinator, "security": {"token": {"secret": "it-token"}}}
    )
    own, theirs = namespace.get("secret", "b-job-tls", "it-coordinator-tls")["items"]
    assert own["data"]["ca.crt"] == theirs["data"]["ca.crt"]


@pytest.mark.parametrize(
    ("checkpoints", "directory"),
    [({"claim": "c"}, "/checkpoints/$(SHARDKEEP_JOB)"), ({"url": "s3://b/run"}, "s3://b/run")],
)
def test_one_value_says_where_checkpoints_go(namespace, checkpoints, directory):
    namespace.install("it", {"job": {"checkpoints": checkpoints}})
    assert variables_of(namespace.pods("job", 2)[0])["SHARDKEEP_CHECKPOINT_DIR"] == directory


def test_a_gang_on_the_hosts_network(namespace):
    enforce = "pod-security.kubernetes.io/enforce=privileged"
    namespace.kubectl("label", "--overwrite", "namespace", namespace.name, enforce)
    nodes = {"clients": [{"ipBlock": {"cidr": "192.0.2.0/24"}}]}
    namespace.install(
        "it", {"job": {"gang": "volcano", "hostNetwork": True}, "networkPolicy": nodes}
    )
    pod = namespace.pods("job", 2)[0]
    assert (pod["spec"]["hostNetwork"], pod["spec"]["schedulerName"]) == (True, "volcano")
    group = pod["metadata"]["annotations"]["scheduling.k8s.io/group-name"]
    assert namespace.get("podgroup", group)["spec"] == {"minMember": 2}


def test_the_example_for_kueue_fits_its_queue(namespace):
    folder = ROOT / "deploy/kueue"
    namespace.install("it", yaml.safe_load((folder / "values.yaml").read_text()))
    _, shared, local = yaml.safe_load_all((folder / "queue.yaml").read_text())
    labels = namespace.get("job", "it-job")["metadata"]["labels"]
    assert labels["kueue.x-k8s.io/queue-name"] == local["metadata"]["name"]
    requests = namespace.pods("job", 4)[0]["spec"]["containers"][0]["resources"]["requests"]
    assert {*requests} == {*shared["spec"]["resourceGroups"][0]["coveredResources"]}


@pytest.mark.parametrize(
    ("values", "text"),
    [
        ({"job": {"pod": 2}}, "pod"),
        ({"job": {"replicas": 2}}, "replicas"),
        ({"job": {"name": "a: b"}}, "name"),
        ({"job": {"command": ["train.py", 1.10]}}, "command"),
        ({"job": {"minMembers": 3}}, "Lower it"),
        ({"coordinator": {"enabled": False}}, "coordinator.address"),
        ({"coordinator": ELSEWHERE}, "security.token.secret"),
        ({"security": {"token": PLAIN, "tls": PLAIN}}, "security.insecure"),
        ({"security": {"tls": OWN}}, "TLS needs both"),
        ({"coordinator": ELSEWHERE, "security": {"token": OWN}}, "no Secret other-authority"),
        ({"job": {"gang": "coscheduling"}}, "job.schedulerName"),
        ({"job": {"hostNetwork": True}}, "networkPolicy.clients"),
        ({"job": {"checkpoints": {"claim": "c", "url": "s3://b"}}}, "only one"),
    ],
)
def test_wrong_values_are_named(namespace, values, text):
    result = namespace.try_install("it", values)
    assert (result.returncode, text in result.stderr) == (1, True), result.stderr


def test_its_version_is_the_products():
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == shardkeep.__version__


def test_compose_is_valid_and_its_files_exist():
    command = ("docker-compose", "-f", ROOT / "deploy/compose/compose.yaml", "config")
    services = yaml.safe_load(output_of(*command, env=environment(SHARDKEEP_TOKEN="t")))["services"]
    mounts = [mount for service in services.values() for mount in service.get("volumes", [])]
    files = [ROOT / mount["source"] for mount in mounts if mount["type"] == "bind"]
    assert len(files) == 5
    assert all(file.exists() for file in files)
