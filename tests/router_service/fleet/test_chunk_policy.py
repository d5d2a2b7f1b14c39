from dataclasses import replace

import pytest

from kvrelay_core.report import Load
from kvrelay_core.settings import RouterSettings
from router_service.fleet.chunk_policy import choose_chunk_policy

LOAD = Load(decode_step_ms=10, prefill_token_ms=0.5)


@pytest.mark.parametrize(
    ("settings", "idle", "contended"),
    [
        ({}, 2048, 512),
        ({"chunk_size": 2048}, 2048, 2048),
        ({"chunk_size": 512}, 512, 512),
        ({"chunk_size": 0}, 0, 0),
        ({"itl_target_ms": 50}, 2048, 80),
        ({"itl_target_ms": 57}, 2048, 80),
        ({"itl_target_ms": 5}, 2048, 16),
        ({"itl_target_ms": 1e308}, 2048, 512),
        ({"itl_target_ms": 50, "chunk_size": 300}, 300, 300),
    ],
)
def test_sizes(settings, idle, contended):
    policies = [
        choose_chunk_policy(RouterSettings(**settings), LOAD, contended=state) for state in (False, True)
    ]
    assert [(policy.size, policy.contended_size) for policy in policies] == [
        (idle, contended),
        (contended,) * 2,
    ]


@pytest.mark.parametrize(("pinned", "size"), [(None, 512), (16, 16)])
def test_a_gap_target_does_not_shrink_a_prefill_pods_chunks(pinned, size):
    policy = choose_chunk_policy(RouterSettings(pinned, itl_target_ms=5), LOAD, contended=True)
    assert (policy.size, policy.for_prefill_pods().size) == (16, size)


@pytest.mark.parametrize(("running", "rows", "size"), [(1, 1, 176), (9, 9, 48), (5, 1, 112), (99, 1, 112)])
def test_a_chunk_leaves_time_for_the_rows_and_for_a_few_that_may_join(running, rows, size):
    load = replace(LOAD, decode_row_ms=8, running=running, decode_rows=rows)
    assert choose_chunk_policy(RouterSettings(itl_target_ms=100), load, contended=True).size == size
