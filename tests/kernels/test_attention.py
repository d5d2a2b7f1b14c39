from dataclasses import replace

import numpy as np
import pytest
import torch

from kvrelay_kernels.kv_pool import KVShape
from kvrelay_kernels.native.backend import NativeBackend
from kvrelay_kernels.reference.backend import ReferenceBackend
from kvrelay_kernels.weights import AttentionParams, Indexer, Rope
from support.batches import make_batch
from support.kv_rows import assert_same_int8_rows, nan_rows

LENGTHS = [1, 17, 300, 530]


@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.int8], ids=["float32", "bfloat16", "int8"])
def dtype(request):
    """That of the keys and values."""
    return request.param


def assert_outputs_close(dtype, native, reference):
    tolerance = {torch.float32: 2e-5, torch.bfloat16: 2e-2, torch.int8: 2e-2}[dtype]
    torch.testing.assert_close(native, reference, atol=tolerance, rtol=tolerance)
    if dtype is torch.int8:  # a few codes may differ by one, and nothing else is coarse
        assert (native - reference).abs().mean() < 5e-5


class Layer:
    """Rope, the KV write and attention, on scattered pages of a pool that starts out as NaN."""

    def __init__(
        self, backend, dtype, page_size, heads=(6, 2, 24), head_norms=False, sparse=None, window=None
    ):
        torch.manual_seed(1)
        num_heads, num_kv_heads, dim = heads
        self.qkv = [torch.randn(length, (num_heads + 2 * num_kv_heads) * dim) for length in LENGTHS]
        angles = torch.rand(max(LENGTHS), dim // 2) * 6
        norms = (torch.rand(dim) + 0.5, torch.rand(dim) + 0.5, 1e-3) if head_norms else ()
        self.rope = Rope(torch.stack([angles.cos(), angles.sin()], dim=1), *norms)
        self.params = AttentionParams()
        if window:  # with all else that the families with windows need
            self.rope = replace(
                self.rope, value_norm=torch.rand(dim), query_gains=torch.rand(max(LENGTHS)) + 1
            )
            self.params = AttentionParams(0.1, window, torch.randn(num_heads) if window % 2 else None)
        self.backend, self.page_size = backend, page_size
        width = -(-max(LENGTHS) // page_size)
        self.pages = torch.randperm(len(LENGTHS) * width).view(-1, width)
        self.all_slots = np.arange(self.pages.numel() * page_size, dtype=np.int32)
        self.indexer, entry_width = None, 0
        if sparse:
            torch.manual_seed(2)
            rope = Rope(
                self.rope.rotation[:, :, :4].contiguous(), torch.rand(22) + 0.5, torch.rand(22) + 0.5, 1e-3
            )
            self.indexer, entry_width = Indexer(rope, *sparse), -(-22 // sparse[1])
            self.index_inputs = [(torch.randn(length, 3 * 22), torch.randn(length, 22)) for length in LENGTHS]
            self.tails = torch.full((2 * len(LENGTHS), (sparse[1] - 1) * 22), torch.nan)
        self.num_forwards = 0
        is_int8 = dtype is torch.int8
        shape = KVShape(2, num_kv_heads, dim, torch.float32 if is_int8 else dtype, entry_width, is_int8)
        self.pool = backend.kv_pool(shape, len(self.all_slots))
        self.pool.write(self.all_slots, nan_rows(shape, len(self.all_slots)))

    def forward(self, spans):
        batch = make_batch(spans, self.num_forwards, self.pages, self.page_size)
        self.num_forwards += 1
        qkv = torch.cat([self.qkv[sequence][start:end] for sequence, start, end in spans])

        def ops_of(ops):
            selection = None
            if self.indexer:
                inputs = (
                    torch.cat([self.index_inputs[s][i][start:end] for s, start, end in spans]) for i in (0, 1)
                )
                selection = ops.select_keys(*inputs, self.indexer, self.pool.entries[1], self.tails, batch)
            return ops.attention(
                ops.rope_store(qkv, self.rope, self.pool, 1, batch),
                self.pool,
                1,
                batch,
                self.params,
                selection,
            )

        return self.backend.compile(ops_of, len(qkv))(len(qkv)).clone()

    def whole(self):
        return self.forward([(sequence, 0, length) for sequence, length in enumerate(LENGTHS)])


@pytest.mark.parametrize("heads", [(9, 3, 64), (4, 4, 10), (8, 1, 128)])
@pytest.mark.parametrize(("page_size", "head_norms"), [(16, False), (3, True)])
def test_rope_and_attention_match_the_reference(isa, dtype, heads, page_size, head_norms):
    native = Layer(NativeBackend(2, isa), dtype, page_size, heads, head_norms)
    reference = Layer(ReferenceBackend(), dtype, page_size, heads, head_norms)
    assert_outputs_close(dtype, native.whole(), reference.whole())
    stored, expected = (layer.pool.read(layer.all_slots) for layer in (native, reference))
    if dtype is torch.int8:
        assert_same_int8_rows(native.pool.shape, stored, expected)
    else:
        torch.testing.assert_close(stored, expected, equal_nan=True)  # so nothing else was written, either


@pytest.mark.parametrize(
    ("page_size", "chunk", "threads"), [(1, 100, 1), (3, 7, 2), (16, 1, 3), (64, 257, 2)]
)
def test_bits_depend_on_neither_chunks_nor_pages_nor_threads(isa, dtype, page_size, chunk, threads):
    expected = Layer(NativeBackend(1, isa), dtype, 16).whole()[-LENGTHS[-1] :]
    layer, length = Layer(NativeBackend(threads, isa), dtype, page_size), LENGTHS[-1]
    pieces = [layer.forward([(3, start, min(start + chunk, length))]) for start in range(0, length, chunk)]
    assert torch.equal(torch.cat(pieces), expected)


@pytest.mark.parametrize(("page_size", "sparse"), [(16, (5, 4)), (4, (70, 4)), (6, (9, 3)), (1, (7, 1))])
def test_sparse_attention_matches_the_reference_ties_included(isa, page_size, sparse):
    native, reference, dense = (
        Layer(backend, torch.float32, page_size, sparse=own)
        for backend, own in [
            (NativeBackend(2, isa), sparse),
            (ReferenceBackend(), sparse),
            (NativeBackend(2, isa), None),
        ]
    )
    out = native.whole()
    torch.testing.assert_close(out, reference.whole(), atol=2e-5, rtol=2e-5)
    same_as_dense = (out == dense.whole()).all(1)[-LENGTHS[-1] :]
    num_groups, size = sparse
    assert same_as_dense.tolist() == [seen < (num_groups + 1) * size for seen in range(1, LENGTHS[-1] + 1)]


@pytest.mark.parametrize(("page_size", "chunk", "threads"), [(4, 1, 1), (12, 7, 2), (64, 257, 3)])
def test_sparse_bits_depend_on_neither_chunks_nor_pages_nor_threads(isa, dtype, page_size, chunk, threads):
    expected = Layer(NativeBackend(1, isa), dtype, 16, sparse=(66, 4)).whole()[-LENGTHS[-1] :]
    layer, length = Layer(NativeBackend(threads, isa), dtype, page_size, sparse=(66, 4)), LENGTHS[-1]
    pieces = [layer.forward([(3, start, min(start + chunk, length))]) for start in range(0, length, chunk)]
    assert torch.equal(torch.cat(pieces), expected)


@pytest.mark.parametrize(("page_size", "window"), [(16, 1), (3, 21), (16, 64), (64, 275)])
def test_windows_and_sinks_match_the_reference(isa, dtype, page_size, window):
    backends = NativeBackend(2, isa), ReferenceBackend()
    native, reference = (Layer(backend, dtype, page_size, window=window).whole() for backend in backends)
    assert_outputs_close(dtype, native, reference)


@pytest.mark.parametrize(
    ("page_size", "chunk", "window"), [(1, 100, 21), (12, 7, 64), (16, 1, 21), (64, 257, 275)]
)
def test_a_windows_bits_depend_on_neither_chunks_nor_the_pages_behind_it(
    isa, dtype, page_size, chunk, window
):
    expected = Layer(NativeBackend(1, isa), dtype, 16, window=window).whole()[-LENGTHS[-1] :]
    layer, length, pieces = Layer(NativeBackend(2, isa), dtype, page_size, window=window), LENGTHS[-1], []
    spoiled = int(layer.pages[0, 0])  # no forward writes it, so it is all NaN
    for start in range(0, length, chunk):
        layer.pages[3, : max(0, start + 1 - window) // page_size] = spoiled
        pieces.append(layer.forward([(3, start, min(start + chunk, length))]))
    assert torch.equal(torch.cat(pieces), expected)


def test_a_page_outside_the_pool_raises_instead_of_writing(isa):
    layer = Layer(NativeBackend(1, isa), torch.float32, 16)
    layer.pages[1, 1] = layer.pages.numel()
    with pytest.raises(IndexError, match="outside the KV pool"):
        layer.whole()


@pytest.mark.parametrize(("heads", "sparse"), [((1, 1, 512), None), ((2, 1, 24), (9, 4))])
def test_int8_matches_the_reference_with_the_widest_heads_and_with_a_selection(isa, heads, sparse):
    backends = NativeBackend(2, isa), ReferenceBackend()
    layers = [Layer(backend, torch.int8, 16, heads, sparse=sparse) for backend in backends]
    assert_outputs_close(torch.int8, *(layer.forward([(2, 0, 300)]) for layer in layers))
    assert_same_int8_rows(layers[0].pool.shape, *(layer.pool.read(layer.all_slots) for layer in layers))


def test_int8_stays_close_to_float32_when_one_channel_of_the_keys_is_huge(isa):
    """Rounded as they are, such keys would give a mean error of 0.05."""
    outputs = []
    for dtype in (torch.int8, torch.float32):
        layer = Layer(NativeBackend(1, isa), dtype, 16, (1, 1, 128))
        layer.rope = Rope(layer.rope.rotation[:, :, :32].contiguous())
        layer.qkv[2][:, 128 + 100] = 200
        outputs.append(layer.forward([(2, 0, 300)]))
    assert (outputs[0] - outputs[1]).abs().mean() < 0.01


def test_the_largest_int8_products_do_not_overflow(isa):
    """After the transform, every element of these queries and keys is the largest integer."""
    layer = Layer(NativeBackend(1, isa), torch.int8, 16, (1, 1, 512))
    layer.rope = Rope(torch.tensor([[[1.0], [0.0]]]).repeat(max(LENGTHS), 1, 1))
    queries, keys, values = layer.qkv[1].zero_().chunk(3, dim=1)
    queries[:, 0], keys[0, 0], values[0] = 30, 30, 1
    torch.testing.assert_close(layer.forward([(1, 0, 17)]), torch.ones(17, 512))


@pytest.mark.parametrize("column", [3, 16 + 3, 32 + 3], ids=["query", "key", "value"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_int8_hides_no_nan_or_infinity(isa, column, value):
    """The row sees just one key of the first block."""
    for backend in (NativeBackend(1, isa), ReferenceBackend()):
        layer = Layer(backend, torch.int8, 16, (1, 1, 16), window=10)
        layer.qkv[2][264 if column < 16 else 255, column] = value
        layer.forward([(2, 0, 264)])
        assert layer.forward([(2, 264, 265)]).isnan().all()
        assert layer.forward([(2, 265, 266)]).isfinite().all()
