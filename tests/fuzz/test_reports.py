"""What the operator reads from gateways, and from engines' lists of models."""

from hypothesis import example, given

from gpupoold.api.gateway_report import HUNG_SECONDS, IDLE_SECONDS, GatewayReport
from gpupoold.controller.gateways import read_report
from gpupoold.controller.max_model_len import read_max_model_len
from tests.support.fuzz import edited

PAGE = f"""{IDLE_SECONDS}{{model="a \\"b\\""}} 1.5
{IDLE_SECONDS}_other 7
{HUNG_SECONDS}{{borrower="chat-1"}} 20
""".encode()
MODELS = b'{"data":[{"id":"a","max_model_len":8192},{"id":"b","max_model_len":null}]}'


def test_sound_pages_are_read():
    assert read_report(PAGE) == GatewayReport({'a "b"': 1.5}, {"chat-1": 20})
    assert read_max_model_len(MODELS) == 8192


@given(edited([PAGE]))
@example(PAGE.replace(b"1.5", b"NaN"))
@example(PAGE.replace(b"1.5", b"-1"))
def test_a_gateways_page_gives_only_ages(page):
    report = read_report(page) or GatewayReport()
    assert all(age >= 0 for each in report for age in each.values())


@given(edited([MODELS]))
@example(MODELS.replace(b"8192", b"9" * 30))
def test_an_engines_context_length_fits_a_status(page):
    length = read_max_model_len(page)
    assert length is None or 0 < length < 2**31
