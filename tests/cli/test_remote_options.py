import click
import pytest

from gpupoold.cli.remote_options import read_remote_flags, remote_flags
from gpupoold.settings.errors import UserError

GOOD = {
    "control-plane-url": "https://hub.example.com",
    "cluster-name": "eu-1",
    "allow-model": "acme/*, other/x",
}


@pytest.fixture
def parse(tmp_path):
    (token := tmp_path / "token").write_text("a-token\n")

    def parse(changes):
        command = click.command()(remote_flags(lambda **flags: read_remote_flags(**flags)))
        flags = {**GOOD, "control-plane-token-file": token, **changes}
        return command([f"--{k}={v}" for k, v in flags.items() if v], standalone_mode=False)

    return parse


def test_the_defaults_are_thirty_seconds_and_ten_minutes(parse):
    options = parse({})
    assert (options.interval, options.disconnect_timeout) == (30, 600)
    assert options.allow_models == ("acme/*", "other/x")
    assert parse(dict.fromkeys([*GOOD, "control-plane-token-file"])) is None


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"control-plane-url": None}, "has no effect without --control-plane-url"),
        ({"allow-model": None, "cluster-name": None}, "needs --cluster-name, --allow-model"),
        ({"control-plane-url": "http://hub.example.com"}, "must use https"),
        ({"control-plane-url": "http://127.0.0.1.example.com"}, "must use https"),
        ({"control-plane-url": "hub.example.com"}, "must be a URL"),
        ({"control-plane-url": "https://hub.example.com:port"}, "must be a URL"),
        ({"control-plane-url": "https://me:pw@hub.example.com"}, "must have no user"),
        ({"cluster-name": "EU 1"}, "--cluster-name must be"),
        ({"sync-interval": "10m"}, "must be longer than --sync-interval"),
        ({"control-plane-ca-file": __file__}, "cannot read a PEM certificate"),
    ],
)
def test_a_wrong_flag_is_named(parse, changes, message):
    with pytest.raises(UserError, match=message):
        parse(changes)
