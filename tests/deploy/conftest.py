import json
import subprocess

import pytest
import yaml

from tests.support import NAMESPACE
from tests.support.chart import CHART


@pytest.fixture
def helm(binaries):
    def run(*arguments, values, chart=CHART):
        command = [binaries / "helm", *arguments, chart, "--values=-"]
        return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)

    return run


@pytest.fixture
def render(helm):
    def run(values, *flags, into=NAMESPACE, chart=CHART):
        result = helm("template", f"--namespace={into}", *flags, values=values, chart=chart)
        assert result.returncode == 0, result.stderr
        return [each for each in yaml.load_all(result.stdout, yaml.CSafeLoader) if each]

    return run
