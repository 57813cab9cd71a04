import click
import pytest
from click.testing import CliRunner

from gpupoold.cli import result_options
from tests.support.results import report


@click.command()
@result_options.output
@result_options.gpu_hour_price
@result_options.timezone
def command(output, gpu_hour_price, timezone):
    result = report(source="東京", gpu_hour_price=gpu_hour_price, timezone=timezone or "UTC")
    result_options.show(result, output)


def test_the_flags_reach_the_result():
    assert "worth" not in CliRunner().invoke(command).stdout
    text = CliRunner().invoke(command, "--gpu-hour-price 2 --timezone Asia/Tokyo").stdout
    assert "worth 7,258" in text and "2027-03-01 09:00" in text


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--gpu-hour-price=-1", "must be from 0 to"),
        ("--gpu-hour-price=nan", "must be from 0 to"),
        ("--gpu-hour-price=1e308", "must be from 0 to"),
        ("--gpu-hour-price=$2", "'$2' is not a number such as 2.50"),
        ("--timezone=Berlin", "'Berlin' is not a time zone such as Europe/Berlin"),
        ("--timezone=Europe", "'Europe' is not a time zone"),
    ],
)
def test_a_bad_value_is_refused(flag, cause):
    ran = CliRunner().invoke(command, [flag])
    assert ran.exit_code == 2 and cause in ran.stderr


def test_the_page_is_utf_8_in_any_locale_and_text_is_in_the_locale():
    latin = CliRunner(charset="latin-1")
    assert "Source: 東京".encode() in latin.invoke(command, "-o html").stdout_bytes
    assert b"Source: ??" in latin.invoke(command).stdout_bytes
