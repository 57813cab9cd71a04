from hypothesis import given
from hypothesis import strategies as st

from gpupoold.hub.apportion import Party, apportion

parties = st.lists(
    st.builds(Party, st.integers(-40, 40), st.integers(1, 50), st.integers(0, 60)), max_size=8
)


@given(st.integers(0, 300), parties)
def test_large_steps_end_where_giving_one_at_a_time_would(count, parties):
    given = [0] * len(parties)
    for _ in range(min(count, sum(party.limit for party in parties))):
        open_ = [i for i, party in enumerate(parties) if given[i] < party.limit]
        given[min(open_, key=lambda i: (parties[i].has + given[i] + 0.5) / parties[i].weight)] += 1
    assert apportion(count, parties) == given


def test_a_billion_are_divided_in_proportion():
    parties = [Party(0, weight, 10**9) for weight in (1, 3, 6)]
    assert apportion(10**9, parties) == [10**8, 3 * 10**8, 6 * 10**8]


def test_a_light_party_that_is_far_behind_is_not_served_one_at_a_time():
    parties = [Party(-(10**12), 1, 10**12), Party(-1, 10**12, 1)]
    assert apportion(10**12, parties) == [10**12, 0]
