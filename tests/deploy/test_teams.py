import yaml

from gpupoold.api.schema.convert import read_settings
from gpupoold.gateway.settings import Settings
from gpupoold.settings.overlay import load_overlay
from tests.support.chart import CHART, GATEWAY, of_kind, pod_of

EXAMPLE = yaml.safe_load((CHART.parent / "overlays" / "teams.yaml").read_text())


def test_teams_reach_the_running_pods_and_other_settings_replace_them(render, tmp_path):
    plain, teams, other = (
        render({"settings": settings}) for settings in ({}, EXAMPLE, {"gateway": {"maxMoves": 1}})
    )
    before, same, changed = (of_kind(each, "Deployment") for each in (plain, teams, other))
    assert before == same and before[GATEWAY] != changed[GATEWAY]
    assert not any("subPath" in m for m in pod_of(same[GATEWAY])["containers"][0]["volumeMounts"])
    for name, text in of_kind(teams, "ConfigMap")["gpupoold-settings"]["data"].items():
        (tmp_path / name).write_text(text)
    read = read_settings(load_overlay(tmp_path), "gateway", Settings)
    assert read.teams["research"].tokens_per_minute == 2_000_000


def test_a_redis_password_comes_only_from_a_secret(render, helm):
    manifests = render({"gateway": {"redis": {"secret": "valkey"}}})
    [variable] = pod_of(of_kind(manifests, "Deployment")[GATEWAY])["containers"][0]["env"]
    source = {"secretKeyRef": {"name": "valkey", "key": "url"}}
    assert variable == {"name": "GPUPOOLD_REDIS_URL", "valueFrom": source}
    result = helm("template", values={"gateway": {"redis": {"url": "redis://:hunter2@valkey"}}})
    assert (
        "gateway.redis.secret" in result.stderr and "hunter2" not in result.stderr + result.stdout
    )
