"""These tests hold the present code to the released commit, which they take from git."""

import subprocess

import pytest

from tests.compatibility.installation import Installation
from tests.compatibility.versions import CHECKOUT, RELEASED_COMMIT, Version


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    git = ["git", "-C", CHECKOUT]
    look_up = [*git, "rev-parse", "--quiet", "--verify", f"{RELEASED_COMMIT}^{{commit}}"]
    # Only status 1 means that the commit is missing. Any other fault of git's fails the test.
    if not (CHECKOUT / ".git").exists() or subprocess.run(look_up).returncode == 1:
        pytest.skip(f"fetch the released commit: in a clone, `git fetch origin {RELEASED_COMMIT}`")
    root = tmp_path_factory.mktemp("released")
    archive = subprocess.check_output([*git, "archive", RELEASED_COMMIT])
    subprocess.run(["tar", "-x", "-C", root], input=archive, check=True)
    return Version(root)


@pytest.fixture(scope="session")
def present():
    return Version(CHECKOUT)


@pytest.fixture
def installation(cluster, tmp_path):
    return Installation(cluster, tmp_path)
