import asyncio
from typing import Annotated

import attrs
import pytest
from structlog.testing import capture_logs

from gpupoold.api.schema.convert import read_settings
from gpupoold.api.schema.fields import Duration, Field
from gpupoold.settings.errors import UserError
from gpupoold.settings.overlay import load_overlay, watch_overlay
from tests.support import eventually


@attrs.frozen
class Login:
    issuer: str
    audience: str
    token: Annotated[str, Field(secret=True, pattern="[a-z]*", expects="letters")] = ""


@attrs.frozen
class Settings:
    wait: Duration = 5
    hosts: tuple[str, ...] = ()
    login: Login | None = None


def write(folder, **files):
    for name, text in files.items():
        (folder / f"{name}.yaml").write_text(text)


def settings_in(folder):
    return read_settings(load_overlay(folder), "gateway", Settings)


def test_with_no_files_the_defaults_hold(tmp_path):
    assert settings_in(None) == settings_in(tmp_path) == Settings()
    write(tmp_path, a="", b="{}", c="# nothing yet\ngateway:\n")
    assert settings_in(tmp_path) == Settings()


def test_files_apply_alphabetically_with_maps_merged_lists_replaced_and_null_for_the_default(
    tmp_path,
):
    write(
        tmp_path,
        b="gateway: {hosts: [c], login: {audience: us}, wait: null}",
        a="gateway: {hosts: [a, b], login: {issuer: them}, wait: 1m}\nhub: {other: 1}",
    )
    for ignored in (".hidden.yaml", "old.yaml.bak", "z.yml"):
        (tmp_path / ignored).write_text("[")
    before = sorted((path, path.stat().st_mtime_ns) for path in tmp_path.iterdir())

    with capture_logs() as logs:
        assert settings_in(tmp_path) == Settings(5, ("c",), Login("them", "us"))

    a, b = str(tmp_path / "a.yaml"), str(tmp_path / "b.yaml")
    assert [list(line.values())[:-2] for line in logs] == [
        [a],
        [b],
        ["gateway.hosts", a, b],
        ["gateway.wait", a, b],
        [str(tmp_path / "z.yml")],
    ]
    assert [line["log_level"] for line in logs] == ["info"] * 2 + ["warning"] * 3
    assert sorted((path, path.stat().st_mtime_ns) for path in tmp_path.iterdir()) == before


def test_a_section_whose_keys_are_all_commented_out_undoes_nothing(tmp_path):
    write(tmp_path, a="gateway: {wait: 1m}", b="gateway:\n  # wait: 2m\n")
    assert settings_in(tmp_path).wait == 60


def test_each_fault_is_blamed_on_its_own_file_and_no_secret_is_quoted(tmp_path):
    write(tmp_path, a="gateway: {wait: 5, hosts: [a, 2]}", b="gateway: {login: {token: S3cret}}")
    with pytest.raises(UserError) as raised:
        settings_in(tmp_path)
    assert str(raised.value).replace(f"{tmp_path}/", "").split("; ") == [
        "a.yaml: gateway.wait: must be a duration such as 30s or 1m30s, not 5",
        "gateway.hosts[1]: must be a string, not 2: put it in quotes",
        "b.yaml: gateway.login.issuer: is required",
        "gateway.login.audience: is required",
        "gateway.login.token: must be letters",
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("wait: 5s", "unknown key 'wait': the top-level keys are operator, gateway, hub"),
        ("- gateway", "must hold a map"),
        ("gateway: on", "gateway: must be a map"),
    ],
)
def test_a_file_of_the_wrong_shape_is_refused(tmp_path, text, cause):
    write(tmp_path, a=text)
    with pytest.raises(UserError, match=f"a.yaml: {cause}"):
        load_overlay(tmp_path)


async def test_a_mounted_config_map_is_followed_and_a_bad_version_changes_nothing(tmp_path):
    def publish(version, text):
        """As the kubelet does: a new folder, and one link swapped."""
        (tmp_path / f"..{version}").mkdir()
        write(tmp_path / f"..{version}", a=text)
        (tmp_path / "..next").symlink_to(f"..{version}")
        (tmp_path / "..next").rename(tmp_path / "..data")

    def apply(overlay):
        waits.append(read_settings(overlay, "gateway", Settings).wait)

    waits, problems = [], []
    publish(1, "gateway: {wait: 1s}")
    (tmp_path / "a.yaml").symlink_to("..data/a.yaml")
    following = watch_overlay(load_overlay(tmp_path), apply, problems.append, 0.01)
    task = asyncio.create_task(following)
    try:
        publish(2, "gateway: {wait: 2s}")
        await eventually(lambda: waits, [2])
        publish(3, "gateway: {wait: soon}")
        await eventually(lambda: "gateway.wait" in problems[-1])
        publish(4, "gateway: {wait: 2s}")
        await eventually(lambda: problems[-1], "")
        assert waits == [2]
    finally:
        task.cancel()


def test_a_long_key_is_not_kept_again_for_each_key_below_it(tmp_path):
    long, below = "k" * 100_000, ", ".join(f"a{n}: 1" for n in range(1000))
    (tmp_path / "a.yaml").write_text(f"gateway:\n  ? {long}\n  : {{{below}}}")
    overlay = load_overlay(tmp_path)
    assert len(overlay.section("gateway")[long]) == 1000
    assert sum(map(len, overlay.sources)) < 1000
    assert overlay.source(f"gateway.{long}.a7") == str(tmp_path / "a.yaml")
