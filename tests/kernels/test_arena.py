"""Packed weights in a file that several pods map."""

import os

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrelay.process.launcher import shared_files
from kvrelay_kernels import arena
from kvrelay_kernels.arena import SharedArena


@pytest.fixture
def descriptor():
    with shared_files(num_ranks=1) as (_, weights):
        yield weights


def never():
    raise AssertionError("another pod has packed this")
    yield


@settings(max_examples=20)
@given(st.lists(st.tuples(st.integers(1, 900_000), st.booleans()), min_size=1, max_size=5))
def test_whichever_pod_comes_first_packs_a_matrix_and_both_read_it(matrices):
    with shared_files(num_ranks=1) as (_, descriptor), pytest.MonkeyPatch.context() as patch:
        patch.setattr(arena, "_WINDOW_BYTES", 3 << 20)
        pods, stored = [SharedArena(descriptor), SharedArena(descriptor)], []
        for size, first in matrices:
            words = torch.arange(size, dtype=torch.int32) + len(stored)
            stored.append((words, pods[first].store([size], words.split(70_001))))
            stored.append((words, pods[not first].store([size], never())))
        assert all(pod.finish(2**64 - 1) for pod in pods)
        assert all(torch.equal(*pair) for pair in stored)
        assert os.fstat(descriptor).st_size == 4 * sum(size for size, _ in matrices) + 8


def test_a_matrix_that_a_dead_pod_left_half_packed_is_packed_again(descriptor):
    words = torch.arange(1000, dtype=torch.int32)

    def dying():
        yield words[:500]
        raise MemoryError

    with pytest.raises(MemoryError):
        SharedArena(descriptor).store([1000], dying())
    assert torch.equal(SharedArena(descriptor).store([1000], [words]), words)


def test_a_pod_with_other_weights_finds_out(descriptor):
    assert [SharedArena(descriptor).finish(weights_hash) for weights_hash in (5, 6, 5)] == [True, False, True]
