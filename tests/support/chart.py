"""The identities and rights that the Helm chart gives, so that tests run with no others."""

import functools
import subprocess
from pathlib import Path

import yaml

from tests.support import NAMESPACE

CHART = Path(__file__).parents[2] / "deploy" / "chart"
OPERATOR = "gpupoold-operator"
GATEWAY = "gpupoold-gateway"
OPERATOR_USER = f"system:serviceaccount:{NAMESPACE}:{OPERATOR}"


@functools.cache
def rbac_manifests(binaries, *values):
    command = [binaries / "helm", "template", "gpupoold", CHART, "--namespace", NAMESPACE]
    command += ["--show-only", "templates/rbac.yaml", *(f"--set={value}" for value in values)]
    rendered = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    return [document for document in yaml.safe_load_all(rendered) if document]


def of_kind(manifests, *kinds):
    return {each["metadata"]["name"]: each for each in manifests if each["kind"] in kinds}


def pod_of(deployment):
    return deployment["spec"]["template"]["spec"]


def selects(selector, labels):
    """Whether a label selector matches. The chart's only operator is NotIn."""
    expressions = selector.get("matchExpressions", ())
    assert all(each["operator"] == "NotIn" for each in expressions)
    excluded = any(labels.get(each["key"]) in each["values"] for each in expressions)
    return selector.get("matchLabels", {}).items() <= labels.items() and not excluded
