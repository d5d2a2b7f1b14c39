import random

from hypothesis import given
from hypothesis import strategies as st

from kvrelay_kernels.lane import NgramDrafter


def test_a_draft_continues_the_longest_earlier_match_and_the_latest_of_equals():
    assert NgramDrafter([1, 2, 3, 50, 51, 9, 2, 3, 60, 61, 1, 2, 3]).propose(2, 0) == [50, 51]
    assert NgramDrafter([8, 2, 3, 50, 51, 9, 2, 3, 60, 61, 1, 2, 3]).propose(2, 0) == [60, 61]
    assert NgramDrafter([3, 50, 51, 2, 3]).propose(2, 0) == []


def test_a_loop_is_drafted_past_its_own_end():
    assert NgramDrafter([7, 8, 7, 8]).propose(5, 0) == [7, 8, 7, 8, 7]


@given(st.lists(st.integers(0, 3), min_size=1, max_size=60), st.integers(1, 60))
def test_a_draft_is_always_what_once_followed_the_last_two_tokens(tokens, prompt_length):
    drafter = NgramDrafter(tokens[:prompt_length])
    drafter.extend(tokens[prompt_length:])
    followers = {tokens[at + 2] for at in range(len(tokens) - 2) if tokens[at : at + 2] == tokens[-2:]}
    draft = drafter.propose(1, 0)
    assert (len(drafter), bool(draft)) == (len(tokens), bool(followers))
    assert set(draft) <= followers


def test_it_backs_off_where_it_is_wrong_and_comes_back_when_the_text_copies():
    noise = random.Random(0)
    passage = noise.sample(range(100, 999), 60)
    drafter = NgramDrafter(passage)

    def num_drafted(tokens):
        return sum(drafter.extend([token]) or len(drafter.propose(4, 0.2)) for token in tokens)

    num_drafted(noise.choices(range(30), k=3000))
    assert num_drafted(noise.choices(range(30), k=300)) < 10  # though nearly every pair has come before
    assert num_drafted(passage) > 3.5 * len(passage)
