import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pod_engine.cache.allocator import Allocator


@given(st.sampled_from([1, 3, 16]), st.lists(st.integers(-5, 5), max_size=40))
def test_no_slot_is_lost_or_handed_out_twice(page_size, moves):
    allocator, held = Allocator(12, page_size), []
    for move in moves:
        if move < 0 and held:
            allocator.free(held.pop(move % len(held)))
        elif 0 <= move * page_size <= allocator.num_free_tokens:
            held.append(allocator.alloc(move * page_size))
    held.append(allocator.alloc(allocator.num_free_tokens))
    slots = np.concatenate(held)
    assert sorted(slots) == list(range(page_size, 13 * page_size))  # all but the hold page
    assert (slots.reshape(-1, page_size) % page_size == np.arange(page_size)).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda allocator, own: allocator.alloc(5), "not whole pages"),
        (lambda allocator, own: allocator.alloc(12), "8 are free"),
        (lambda allocator, own: allocator.free(own[:6]), "not whole pages"),
        (lambda allocator, own: allocator.free(own[1:5]), "not whole pages"),
        (lambda allocator, own: allocator.free(np.concatenate([own, own[:4]])), "freed twice"),
        (lambda allocator, own: allocator.free(np.concatenate([own, own + 8])), "freed twice"),
        (lambda allocator, own: allocator.free(np.arange(8, dtype=np.int32)), "outside the pool"),
        (lambda allocator, own: allocator.free(own + 100), "outside the pool"),
    ],
)
def test_a_refused_call_changes_nothing(call, message):
    allocator = Allocator(4, 4)
    own = allocator.alloc(8)
    with pytest.raises(ValueError, match=message):
        call(allocator, own)
    assert allocator.num_free_tokens == 8
    allocator.free(own)
    assert sorted(allocator.alloc(16)) == list(range(4, 20))
