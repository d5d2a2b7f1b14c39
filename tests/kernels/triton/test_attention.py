from dataclasses import replace

import numpy as np
import pytest
import torch

from kvrelay_kernels.kv_pool import KVShape
from kvrelay_kernels.triton.attention import SPAN_KEYS, SPLITS
from kvrelay_kernels.weights import AttentionParams, Indexer, Rope
from support.batches import make_batch
from support.kv_rows import assert_same_int8_rows, nan_rows, random_rows
from support.sides import TOLERANCES, ReferenceSide, TritonSide, assert_sides_agree

INDEX_DIM = 22


class Layer:
    """Rope, the KV write and attention, on scattered pages. Slots that no row may see hold NaN."""

    def __init__(
        self, side, prefixes, heads, page_size, head_norms=False, sparse=None, window=None, int8=False
    ):
        torch.manual_seed(1)
        (num_heads, num_kv_heads, dim), longest = heads, max(prefixes) + 150
        self.side, self.page_size, self.turn = side, page_size, 0
        self.qkv = torch.randn(len(prefixes) + 1, 150, (num_heads + 2 * num_kv_heads) * dim)
        self.prefixes = [*prefixes, 0]  # the last sequence is padding
        angles = torch.rand(longest, dim // (4 if head_norms else 2)) * 6
        rotation = torch.stack([angles.cos(), angles.sin()], dim=1)
        norms = (torch.rand(dim) + 0.5, torch.rand(dim) + 0.5, 1e-3) if head_norms else ()
        self.rope, self.indexer = side.put(Rope(rotation, *norms)), None
        self.params = AttentionParams()
        if window:  # with all else that the families with windows need
            self.rope = side.put(
                replace(self.rope, value_norm=torch.rand(dim), query_gains=torch.rand(longest) + 1)
            )
            self.params = side.put(
                AttentionParams(0.1, window, torch.randn(num_heads) if window % 2 else None)
            )
        if sparse:
            norms = torch.rand(INDEX_DIM) + 0.5, torch.rand(INDEX_DIM) + 0.5, 1e-3
            self.indexer = side.put(Indexer(Rope(rotation[:, :, :4].contiguous(), *norms), *sparse))
            self.index_inputs = [torch.randn(*self.qkv.shape[:2], count * INDEX_DIM) for count in (2, 1)]
            self.tails = side.put(torch.randn(2 * len(self.prefixes), (sparse[1] - 1) * INDEX_DIM))

        width = -(-longest // page_size)
        pages = 1 + torch.randperm(len(prefixes) * width).view(-1, width)
        self.pages = torch.cat([pages, torch.zeros_like(pages[:1])])
        shape = KVShape(2, num_kv_heads, dim, side.dtype, -(-INDEX_DIM // sparse[1]) if sparse else 0, int8)
        self.all_slots = np.arange((1 + pages.numel()) * page_size, dtype=np.int32)
        rows = nan_rows(shape, len(self.all_slots))
        for own, length in zip(self.pages, [*prefixes, page_size], strict=True):
            at = torch.arange(max(0, length + 1 - window) if window else 0, length)
            rows[own[at // page_size] * page_size + at % page_size] = random_rows(shape, len(at))
        self.pool = side.backend.kv_pool(shape, len(rows))
        self.pool.write(self.all_slots, rows)

    def forward(self, spans, num_decoding=0, num_padding=0):
        """Spans are (sequence, start, end), counted from the end of its prefix."""
        spans = [*spans, *[(len(self.pages) - 1, 0, 1)] * num_padding]
        placed = [(own, self.prefixes[own] + start, self.prefixes[own] + end) for own, start, end in spans]
        batch = make_batch(placed, self.turn, self.pages, self.page_size)
        if num_padding:
            batch.slots[-num_padding:] = batch.state_targets[-num_padding:] = -1
        self.turn += 1
        (ops, batch), selection = self.side.ops(batch, num_decoding), None

        def rows_of(x):
            return self.side.activation(torch.cat([x[own, start:end] for own, start, end in spans]))

        if self.indexer:
            inputs, index_keys = map(rows_of, self.index_inputs), self.pool.entries[1]
            selection = ops.select_keys(*inputs, self.indexer, index_keys, self.tails, batch)
        queries = ops.rope_store(rows_of(self.qkv), self.rope, self.pool, 1, batch)
        return ops.attention(queries, self.pool, 1, batch, self.params, selection)

    def stored(self):
        return self.pool.read(self.all_slots)


@pytest.mark.parametrize(
    ("heads", "page_size", "head_norms"),
    [((3, 1, 64), 16, False), ((4, 2, 10), 3, True), ((1, 1, 128), 1, False), ((2, 1, 256), 64, True)],
)
def test_ragged_chunks_over_cached_prefixes_match_the_reference(dtype, heads, page_size, head_norms):
    def run(side):
        layer = Layer(side, [31, 0, 128, 63], heads, page_size, head_norms)
        return layer.forward([(0, 0, 2), (1, 0, 50), (2, 0, 1), (3, 0, 18)], 1), layer.stored()

    assert_sides_agree(dtype, run)


@pytest.mark.parametrize(("heads", "page_size"), [((12, 1, 256), 16), ((2, 2, 24), 5)])
def test_decode_rows_drafts_and_padding_match_the_reference(dtype, heads, page_size):
    def run(side):
        layer = Layer(side, [0, 15, SPAN_KEYS - 2], heads, page_size)
        return layer.forward([(0, 0, 1), (1, 0, 1), (2, 0, 3)], None, num_padding=2), layer.stored()

    assert_sides_agree(dtype, run)


def test_a_sequence_that_begins_at_position_1_matches_the_reference(dtype):
    def run(side):
        layer = Layer(side, [31, 0, 130], (2, 1, 16), 16)
        layer.params = AttentionParams(first=1)
        return layer.forward([(0, 0, 2), (1, 0, 20), (2, 0, 5)], 1), layer.stored()

    assert_sides_agree(dtype, run)


@pytest.mark.parametrize(("page_size", "window"), [(16, 21), (3, 2), (5, SPAN_KEYS + 9)])
def test_windows_and_sinks_match_the_reference(dtype, page_size, window):
    def run(side):
        layer = Layer(side, [300, 0, 290], (4, 2, 10), page_size, head_norms=True, window=window)
        return layer.forward([(0, 0, 2), (1, 0, 70), (2, 0, 18)], 1), layer.stored()

    assert_sides_agree(dtype, run)


def test_keys_beyond_one_round_of_splits_match_the_reference():
    prefix = (SPLITS + 1) * SPAN_KEYS + 5
    assert_sides_agree(
        torch.float32, lambda side: [Layer(side, [prefix], (2, 1, 16), 16).forward([(0, 0, 1)], None)]
    )


def test_a_drafts_row_has_the_bits_of_a_decode_row_whatever_the_batch(dtype):
    together, alone = (Layer(TritonSide(dtype), [SPAN_KEYS - 1, 40], (2, 1, 16), 16) for _ in range(2))
    expected = torch.cat([alone.forward([(0, at, at + 1)], None) for at in range(2)])
    assert torch.equal(together.forward([(1, 0, 1), (0, 0, 2)], None, num_padding=1)[1:3], expected)


@pytest.mark.parametrize(("page_size", "sparse"), [(16, (5, 4)), (6, (70, 3)), (1, (7, 1))])
def test_sparse_attention_matches_the_reference_ties_included(page_size, sparse):
    """With two indexer heads, a quarter of the scores tie at 0."""

    def run(side):
        layer = Layer(side, [0, 21, 252], (2, 1, 16), page_size, sparse=sparse)
        chunks = layer.forward([(0, 0, 5), (1, 0, 4), (2, 0, 2)])
        rows = layer.forward([(2, 2, 4), (1, 4, 5)], None, num_padding=1)
        return chunks, rows, layer.tails, layer.stored()

    assert_sides_agree(torch.float32, run)


def test_sparse_attention_in_16_bits_matches_the_reference(dtype):
    def run(side):
        layer = Layer(side, [18], (2, 1, 16), 16, sparse=(2, 4))
        return layer.forward([(0, 0, 3)]), layer.stored()

    assert_sides_agree(dtype, run)


@pytest.mark.parametrize(
    ("heads", "page_size", "options"),
    [
        ((2, 1, 64), 16, {}),
        ((4, 2, 24), 3, {"head_norms": True, "window": 21}),
        ((2, 1, 16), 4, {"sparse": (2, 4)}),
    ],
)
def test_int8_keys_and_values_match_the_reference(dtype, heads, page_size, options):
    layers = [
        Layer(side(dtype), [31, 0], heads, page_size, int8=True, **options)
        for side in (TritonSide, ReferenceSide)
    ]
    outputs = [layer.forward([(0, 0, 1), (1, 0, 9)], 1).cpu().float() for layer in layers]
    torch.testing.assert_close(*outputs, atol=max(5e-3, TOLERANCES[dtype]), rtol=TOLERANCES[dtype])
    assert_same_int8_rows(layers[0].pool.shape, *(layer.stored() for layer in layers))


@pytest.mark.parametrize(("column", "value"), [(17, torch.nan), (40, torch.inf)], ids=["key", "value"])
@pytest.mark.filterwarnings("ignore:All-NaN slice")
def test_int8_hides_no_nan_or_infinity(column, value):
    layer = Layer(TritonSide(torch.float32), [5], (1, 1, 16), 16, int8=True)
    layer.qkv[0, 0, column] = value
    layer.forward([(0, 0, 2)])
    assert layer.forward([(0, 2, 3)], None).isnan().all()
