import gc
import os
import random
from dataclasses import replace

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kvrelay_kernels.lane import Lane, LaneError, RowFormat, Shard, Table
from kvrelay_kernels.native.backend import NativeBackend
from kvrelay_kernels.reference.backend import ReferenceBackend
from support import tables
from support.batches import make_batch
from support.processes import wait_until
from support.tables import ask, random_rows, row_ids, write_table

EOS, VOCAB_SIZE, VALUES = 1, 50_000, 64
MULTIPLIERS = [2**62 + 12345, -(2**61) - 7, 987654321987654321]  # products wrap, and half come out negative


def start(*own, **settings):
    limits = {
        "eos": EOS,
        "vocab_size": VOCAB_SIZE,
        "max_tokens": 4096,
        "max_sequences": 8,
        "cache_bytes": 1 << 20,
    }
    return Lane(own, **limits | settings)


def simple(folder, row_format=RowFormat.FP8, sizes=(9973, 9967), change=lambda rows, table: None):
    rows = random_rows(row_format, sum(sizes), VALUES)
    change(rows, Table(row_format, VALUES, [], MULTIPLIERS, list(sizes), tables.offsets_of(sizes)))
    return rows, write_table(folder, row_format, rows, VALUES, 7000, MULTIPLIERS, list(sizes))


def whole(token_ids):
    return [(token_ids, 0, len(token_ids))]


@pytest.mark.parametrize("row_format", RowFormat)
@given(
    ngram_size=st.integers(2, 4),
    shard_rows=st.sampled_from([3, 10, 1000]),
    cache_bytes=st.sampled_from([0, 5000, 1 << 20]),
    num_ranks=st.integers(1, 3),
    data=st.data(),
)
def test_every_rank_gets_the_bytes_that_plain_python_finds(
    tmp_path_factory, row_format, ngram_size, shard_rows, cache_bytes, num_ranks, data
):
    own = []
    for seed in range(2):
        sizes = [5 + seed, 11, 7, 13, 3, 17][: 2 * (ngram_size - 1)]
        rows, multipliers = random_rows(row_format, sum(sizes), VALUES, seed), [*MULTIPLIERS, 3][:ngram_size]
        own.append(
            (
                rows,
                write_table(
                    tmp_path_factory.mktemp("table"), row_format, rows, VALUES, shard_rows, multipliers, sizes
                ),
            )
        )
    lane = start(
        *(table for _, table in own), cache_bytes=cache_bytes, num_ranks=num_ranks, max_decode_tokens=3
    )
    sequences = st.lists(st.one_of(st.just(EOS), st.integers(0, VOCAB_SIZE - 1)), min_size=1, max_size=12)
    for batch in data.draw(st.lists(st.lists(sequences, min_size=1, max_size=4), min_size=1, max_size=3)):
        spans = [(tokens, data.draw(st.integers(0, len(tokens) - 1)), len(tokens)) for tokens in batch]
        ask(lane, spans, num_ranks)
        for rank in range(num_ranks):
            for index, (rows, table) in enumerate(own):
                ids = [heads for tokens, first, _ in spans for heads in row_ids(table, tokens, EOS)[first:]]
                assert np.array_equal(lane.result(rank, index)[: len(ids)], rows[ids])
            assert lane.faults(rank) == {}
            lane.release(rank)


@pytest.mark.parametrize("row_format", RowFormat)
def test_dequantized_rows_equal_torchs_and_ggufs(tmp_path, isa, row_format):
    def every_small_value(rows, table):
        if row_format in (RowFormat.FP8, RowFormat.FLOAT16):  # subnormals among them
            rows[::2] = np.random.default_rng(0).integers(0, 256, rows[::2].shape)
            rows[::2][rows[::2] & 0x7C == 0x7C] = 0x7E if row_format is RowFormat.FP8 else 0x7B

    _, table = simple(tmp_path, row_format, change=every_small_value)
    lane = start(replace(table, scale=0.37 if row_format is RowFormat.FP8 else 1))
    batch = replace(make_batch([(0, 0, 300)]), ngram_context=torch.tensor([EOS, EOS], dtype=torch.int32))

    def forward(ops):
        ops.request_ngrams(lane, batch)
        return ops.ngram_rows(lane, 0)

    native, reference = (b.compile(forward, 300)(300) for b in (NativeBackend(2, isa), ReferenceBackend()))
    assert lane.faults(0) == {}
    assert torch.equal(native, reference)


def test_a_repeated_row_is_read_once_even_with_no_cache(tmp_path):
    _, table = simple(tmp_path)
    lane, token_ids = start(table, cache_bytes=0), [5, 6, 7] * 20
    ask(lane, whole(token_ids))
    distinct, counters = len(np.unique(row_ids(table, token_ids, EOS))), lane.counters()
    assert [counters[name] for name in ("requests", "rows", "misses", "hits")] == [
        1,
        120,
        distinct,
        120 - distinct,
    ]


def test_a_long_prompt_cannot_flush_the_rows_of_live_streams(tmp_path):
    lane = start(simple(tmp_path)[1], cache_bytes=64 << 10, max_decode_tokens=5)
    answer, prompt = list(range(100, 150)), random.Random(0).choices(range(VOCAB_SIZE), k=4000)

    def misses(*requests):
        before = lane.counters()["misses"]
        for spans in requests:
            ask(lane, spans)
        return lane.counters()["misses"] - before

    steps = [[(answer, at, at + 5)] for at in range(0, 50, 5)]
    assert misses(*steps) > 90
    assert misses(whole(prompt), whole(prompt)) > 12000  # the cache holds about 800 rows
    assert misses(*steps) == 0


def float16(value):
    return np.array([value], np.float16).view(np.uint8).tolist()


@pytest.mark.parametrize(
    ("row_format", "ending", "sound"),
    [
        (RowFormat.FP8, [0x7F], False),
        (RowFormat.FP8, [0xFF], False),
        (RowFormat.FP8, [0xFE], True),
        (RowFormat.BFLOAT16, [0x80, 0xFF], False),
        (RowFormat.FLOAT16, float16(np.nan), False),
        (RowFormat.FLOAT32, [0, 0, 0x80, 0x7F], False),
        (RowFormat.IQ4_NL, float16(np.nan) + [0x88] * 16, False),
        (RowFormat.IQ4_NL, float16(-np.inf) + [0x88] * 16, False),
        (RowFormat.IQ4_NL, float16(516) + [0x88] * 15 + [0x08], False),  # times -127
        (RowFormat.IQ4_NL, float16(515.5) + [0x00] * 16, True),
        (RowFormat.IQ4_NL, float16(60000) + [0x88] * 16, True),  # times 1
    ],
)
def test_a_bad_row_faults_only_its_own_tokens_and_is_never_published(tmp_path, row_format, ending, sound):
    token_ids = [5, 6, 7, 8, 6, 7]

    def damage(rows, table):
        rows[row_ids(table, token_ids, EOS)[2][0], -len(ending) :] = ending

    rows, table = simple(tmp_path, row_format, change=damage)
    lane, ids = start(table), row_ids(table, token_ids, EOS)
    expected = rows[ids]
    expected[[2, 5], 0] *= sound
    for _ in range(2):  # the second time from the cache
        assert np.array_equal(ask(lane, whole(token_ids)), expected)
        assert list(lane.faults(0)) == ([] if sound else [2, 5])
    assert sound or f"row {ids[2][0]} of the n-gram table is damaged" in lane.faults(0)[2]
    ask(lane, whole([9, 9]))
    assert (lane.faults(0), lane.counters()["errors"]) == ({}, 0 if sound else 2)


@pytest.mark.parametrize("size", [0, 8], ids=["empty", "within its last page"])
def test_a_file_that_shrinks_under_the_lane_gives_faults_and_no_crash(tmp_path, size):
    _, table = simple(tmp_path, sizes=(13, 17))
    lane = start(table)
    os.truncate(table.shards[0].path, size)
    ask(lane, whole([5, 6]))
    assert "cannot be read from its file" in lane.faults(0)[1]


def test_a_malformed_request_fails_and_the_lane_serves_on(tmp_path):
    rows, table = simple(tmp_path)
    lane = start(table)
    lane.submit(*(np.array(values, np.int32) for values in ([5, 6], [0, 3], [EOS, EOS])))
    with pytest.raises(LaneError, match="malformed request"):
        lane.wait(0)
    assert np.array_equal(ask(lane, whole([5, 6])), rows[row_ids(table, [5, 6], EOS)])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda shards: shards[:-1], "have 14000 rows, which don't cover head 1"),
        (lambda shards: [], "have 0 rows"),
        (lambda shards: shards[::-1], "only the last may be shorter"),
        (
            lambda shards: os.truncate(shards[2].path, shards[2].path.stat().st_size - 1) or shards,
            "is truncated",
        ),
        (lambda shards: shards[2].path.unlink() or shards, "No such file"),
    ],
)
def test_shards_that_do_not_hold_the_table_are_refused_at_start(tmp_path, change, message):
    _, table = simple(tmp_path)
    with pytest.raises(ValueError, match=message):
        start(replace(table, shards=change(table.shards)))


def test_a_draft_window_reads_ahead_only_the_rows_that_are_not_cached(tmp_path):
    lane = start(simple(tmp_path)[1], max_decode_tokens=5)
    ask(lane, whole([0, 5]))
    lane.prefetch([EOS, EOS, -1, 5])  # the same rows, once its placeholder is clamped
    lane.prefetch([0, 5, 6, 7, 8])
    wait_until(lambda: lane.counters()["prefetched_pages"] >= 6)
    ask(lane, whole([9]))
    assert lane.counters()["prefetched_pages"] == 6


def test_an_idle_lane_sleeps_and_its_results_keep_it_alive_until_it_stops(tmp_path):
    def threads():
        return {thread.id for thread in psutil.Process().threads()}

    rows, table = simple(tmp_path)
    gc.collect()
    before, lane = threads(), start(table, spin_s=1e-3)
    (thread,) = threads() - before
    ask(lane, whole([5]))
    wait_until(lambda: psutil.Process(thread).status() == psutil.STATUS_SLEEPING)
    result = lane.result(0, 0)
    del lane
    assert np.array_equal(result[:1], rows[row_ids(table, [5], EOS)])
    del result
    wait_until(lambda: thread not in threads())


def test_a_table_of_the_real_size_is_addressed_within_the_caches_budget(tmp_path):
    shard_rows, row_bytes, cache_bytes = 2_500_012, 160, 16 << 20
    paths = [tmp_path / f"file-{index}" for index in range(32)]
    shards = [Shard(paths[i // 4], i % 4 * shard_rows * row_bytes, shard_rows) for i in range(128)]
    for path in paths:
        path.touch()
        os.truncate(path, 4 * shard_rows * row_bytes)
    sizes = tables.REAL_SIZES
    table = Table(RowFormat.FP8, 160, shards, tables.REAL_MULTIPLIERS, sizes, tables.offsets_of(sizes))
    token_ids = [9707, 11, tables.REAL_EOS, 1879]
    documented = [
        [16410909, 152932897, 169641436, 300984276],
        [18158303, 159566246, 175132467, 307699687],
        [4679147, 141408284, 179487506, 304757900],
        [4534223, 149402401, 160426620, 309845962],
    ]
    expected = np.zeros((4, 16, row_bytes), np.uint8)
    for mark, ((token, column), row) in enumerate(np.ndenumerate(documented), start=1):
        expected[token, [0, 7, 8, 15][column]] = mark
        shard = shards[row // shard_rows]
        with shard.path.open("r+b") as file:
            file.seek(shard.offset + row % shard_rows * row_bytes)
            file.write(bytes([mark]) * row_bytes)

    before = psutil.Process().memory_info().rss
    lane = start(table, eos=tables.REAL_EOS, vocab_size=248320, max_tokens=512, cache_bytes=cache_bytes)
    assert np.array_equal(ask(lane, whole(token_ids)), expected)
    for seed in range(20):
        ask(lane, whole(random.Random(seed).choices(range(248320), k=512)))
    assert lane.counters()["misses"] > 160_000  # a page each: over 600 MiB, had they stayed mapped
    assert psutil.Process().memory_info().rss - before < cache_bytes + (16 << 20)
    for path in paths:
        path.unlink()
