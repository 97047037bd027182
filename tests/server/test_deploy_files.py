"""The files in deploy/ agree with the server and the packages."""

import json
import re
import tomllib
from pathlib import Path

import pytest
import yaml

from vllm.config.parser import FlexibleArgumentParser
from vllm_serve.commands import serve
from vllm_serve.options import ServerOptions

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"


def test_the_server_has_every_metric_and_label_of_the_dashboard(server):
    dashboard, labels = json.loads((DEPLOY / "grafana/dashboard.json").read_text()), {}
    for sample in server.samples():
        labels.setdefault(sample.name, {"instance"}).update(sample.labels)  # Prometheus adds one.
    queries = [
        x["expr"] + x["legendFormat"] for panel in dashboard["panels"] for x in panel["targets"]
    ]
    queries += [x["query"] for x in dashboard["templating"]["list"] if x["type"] == "query"]
    for query in queries:
        used = re.findall(r"(\w+)=~|by \((\w+)\)|{{(\w+)}}|, (\w+)\)$", query)
        used, names = set(map("".join, used)), re.findall(r"vllm:\w+", query)
        assert names and "model_name" in used
        assert all(used <= labels.get(name, set()) for name in names), query


def test_the_pod_fits_the_server(guarded):
    deployment, service = yaml.safe_load_all((DEPLOY / "kubernetes/vllm.yaml").read_text())
    pod = deployment["spec"]["template"]
    [container] = pod["spec"]["containers"]
    serve.add_arguments(parser := FlexibleArgumentParser())
    assert (
        parser.parse_args(container["args"]).shutdown_timeout
        < pod["spec"]["terminationGracePeriodSeconds"]
    )
    assert service["spec"]["selector"] == pod["metadata"]["labels"]
    for kind in "startup", "readiness", "liveness":
        path = container[f"{kind}Probe"]["httpGet"]["path"]
        assert guarded.get(path, headers={"Authorization": None}).status_code == 200


@pytest.mark.parametrize("name", ["cpu", "cuda", "rocm"])
def test_an_image_listens_on_every_address_unless_told_otherwise(name, monkeypatch):
    text = (DEPLOY / f"docker/{name}.Dockerfile").read_text()
    for variable, value in re.findall(r"^ENV (VLLM_\w+)=(\S+)$", text, re.MULTILINE):
        monkeypatch.setenv(variable, value)
    assert ServerOptions().listen_host == "0.0.0.0"
    assert ServerOptions(host="::1").listen_host == "::1"


@pytest.mark.parametrize(
    "name", ["skypilot/vllm.yaml", *(f"docker/{x}.Dockerfile" for x in ("cpu", "cuda", "rocm"))]
)
def test_each_of_our_packages_that_is_needed_is_installed_by_its_path(name):
    """One that was left out would be looked up on the public index, where it isn't ours."""
    listed, needed = set(re.findall(r"\./packages/([\w-]+)", (DEPLOY / name).read_text())), set()
    for package in listed:
        project = tomllib.loads((ROOT / "packages" / package / "pyproject.toml").read_text())
        needed.update(re.findall(r"vllm[\w-]*", " ".join(project["project"]["dependencies"])))
    assert needed < listed and len(listed - needed) == 1  # The platform, which needs the others.
