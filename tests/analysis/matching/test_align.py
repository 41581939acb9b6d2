from hypothesis import given
from hypothesis import strategies as st

from torchlens_nb.analysis.matching.align import Stage, align


def aligned(old, new, *keys, strict=True):
    stages = [
        Stage(lambda i, key=key: key(old[i]), lambda j, key=key: key(new[j]), strict)
        for key in keys or (str,)
    ]
    return align(list(range(len(old))), list(range(len(new))), stages)


@given(st.text("abcAB", max_size=30), st.text("abcAB", max_size=30))
def test_pairs_agree_keep_their_order_and_leave_the_rest_in_gaps(old, new):
    pairs, gaps = aligned(old, new, str, str.lower)
    assert all(old[i].lower() == new[j].lower() for i, j in pairs)
    assert sorted(pairs) == sorted(pairs, key=lambda pair: pair[1])
    for side, text in enumerate((old, new)):
        seen = [pair[side] for pair in pairs] + [item for gap in gaps for item in gap[side]]
        assert sorted(seen) == list(range(len(text)))


def test_two_insertions_into_a_periodic_sequence_are_two_gaps():
    _, gaps = aligned("abababab", "abXababYab")
    assert gaps == [([], [2]), ([], [7])]


def test_a_loose_key_does_not_choose_among_candidates():
    assert aligned("a", "aa", strict=False) == ([], [([0], [0, 1])])
