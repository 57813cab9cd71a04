"""The API server's refusals, whose words a webhook can choose."""

from hypothesis import given

from gpupoold.policy.reasons import Why
from gpupoold.policy.state.quotas import read_overrun
from tests.support.fuzz import edited

REFUSAL = (
    b"forbidden: exceeded quota: few, requested: limits.memory=24Gi,pods=1,"
    b" used: limits.memory=36Gi,pods=3, limited: limits.memory=40Gi,pods=3"
)


def test_what_one_old_pod_frees_is_judged_by_its_requests():
    overrun = read_overrun(Why.CREATE_REFUSED("the API server", REFUSAL.decode()))
    frees = [overrun.is_ended_by({"memory": old}, {"memory": 24}) for old in (12, 19, 20)]
    assert frees == [False, False, True]
    assert not read_overrun(
        Why.CREATE_REFUSED("the API server", "failed quota: few: must specify limits.cpu")
    )


@given(edited([REFUSAL]))
def test_a_refusal_is_a_quotas_only_if_it_says_so(refusal):
    text = refusal.decode(errors="replace")
    if overrun := read_overrun(Why.CREATE_REFUSED("the API server", text)):
        assert "exceeded quota: " in text
        small, large = (overrun.is_ended_by({"memory": old}, {"memory": 24}) for old in (1, 99))
        assert large or not small
