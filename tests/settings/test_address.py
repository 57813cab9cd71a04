import pytest

from gpupoold.settings.address import Address


@pytest.mark.parametrize(
    ("text", "host"),
    [
        (":80", ""),
        ("*:80", "*"),
        ("[::]:80", "::"),
        ("[fe80::1%eth0]:80", "fe80::1%eth0"),
        ("a_b.c.:80", "a_b.c."),
    ],
)
def test_a_host_is_a_name_an_address_or_nothing(text, host):
    assert Address.parse(text) == Address(host, 80)


@pytest.mark.parametrize(
    "text", ["80", "a:", "a:65536", "a:٣", "a..b:80", "[[a:80", "a" * 64 + ":80"]
)
def test_anything_else_is_refused(text):
    with pytest.raises(ValueError, match="is not HOST:PORT"):
        Address.parse(text)
