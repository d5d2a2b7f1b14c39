import gguf
import numpy as np
import pytest
import torch

from kvrelay_core.gguf.header import SUPPORTED_TYPES
from kvrelay_kernels.fused import join_rows, unpacked
from kvrelay_kernels.packed import from_float16
from pod_engine.models.weights.gguf_blocks import from_gguf

PACKED_TYPES = [name for name in SUPPORTED_TYPES if name not in ("F32", "BF16")]


def random_tensor(type_name, *shape):
    """Random blocks without a NaN, and the weights that the gguf package reads in them."""
    kind, rng = gguf.GGMLQuantizationType[type_name], np.random.default_rng(0)
    block, num_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(256, size=(2 * np.prod(shape) // block, num_bytes), dtype=np.uint8)
    with np.errstate(all="ignore"):
        blocks = blocks[np.isfinite(gguf.dequantize(blocks, kind)).all(1) & (blocks[:, 0] < 255)]
    raw = blocks[: np.prod(shape) // block].reshape(*shape[:-1], -1)
    rows = torch.tensor(raw)
    return from_float16(rows.view(torch.float16)) if type_name == "F16" else from_gguf(
        type_name, rows
    ), torch.tensor(gguf.dequantize(raw, kind))


@pytest.mark.parametrize("type_name", PACKED_TYPES)
def test_each_types_weights_equal_those_of_the_gguf_package(type_name):
    packed, expected = random_tensor(type_name, 3, 700, 768)
    assert torch.equal(packed.unpacked(), expected)


@pytest.mark.parametrize("type_name", PACKED_TYPES)
def test_packed_weights_take_about_the_room_that_they_have_in_the_file(type_name):
    packed, _ = random_tensor(type_name, 4, 1024)
    block, num_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]]
    assert sum(field.nbytes for field in packed.fields.values()) <= 1.2 * 4096 / block * num_bytes


@pytest.mark.parametrize("type_name", ["F16", "Q4_1", "Q3_K", "Q4_K"])
@pytest.mark.parametrize("runs", [[(256, 768)], [(0, 384)], [(640, 768), (0, 128)], [(32, 96), (480, 576)]])
def test_columns_can_be_picked_in_chunks(type_name, runs):
    packed, expected = random_tensor(type_name, 5, 768)
    columns = torch.cat([torch.arange(*run) for run in runs])
    assert torch.equal(packed.columns(columns).unpacked(), expected[:, columns])


def test_rows_can_be_picked_across_formats():
    parts, expected = zip(*(random_tensor(name, 5, 256) for name in ("Q4_K", "Q4_K", "Q6_K")), strict=True)
    joined, rows = join_rows(parts), torch.tensor([12, 0, 9, 10, 3])
    assert [len(part) for part in joined.parts] == [10, 5]
    assert torch.equal(unpacked(joined[rows]), torch.cat(expected)[rows])
