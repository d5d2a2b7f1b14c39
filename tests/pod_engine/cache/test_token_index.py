import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pod_engine.cache.allocator import page_slots
from pod_engine.cache.request_table import RequestTable
from pod_engine.cache.token_index import TOKEN_INDEXES


@pytest.mark.parametrize("mode", TOKEN_INDEXES)
@given(size=st.sampled_from([1, 3, 16]), data=st.data())
def test_every_mode_reads_back_like_a_list(mode, size, data):
    table = RequestTable(2, 40 * size, size)
    index, expected = TOKEN_INDEXES[mode](table, table.take_row()), []
    for pages in data.draw(st.lists(st.lists(st.integers(1, 99), max_size=4), max_size=10)):
        start, slots = (
            size * data.draw(st.integers(0, len(expected) // size)),
            page_slots(np.array(pages) * size, size),
        )
        index.write(start, slots)
        expected[start : start + len(slots)] = slots.tolist()
        low, high = sorted(data.draw(st.integers(0, len(expected))) for _ in range(2))
        assert index.read(low, high).tolist() == expected[low:high]
        assert index.num_slots == len(expected)
        if data.draw(st.booleans()):
            assert table.flush()[index.row, : len(expected)].tolist() == expected


def test_the_extra_row_tiles_the_hold_page_and_is_never_handed_out():
    table = RequestTable(2, 7, 3)
    assert table.flush()[table.hold_row].tolist() == [0, 1, 2] * 3
    assert table.hold_row not in (table.take_row(), table.take_row())
    assert table.num_free_rows == 0
