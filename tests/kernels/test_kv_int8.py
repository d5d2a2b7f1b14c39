import pytest
import torch

from kvrelay_kernels import kv_int8


@pytest.mark.parametrize("dim", [7, 10, 64, 80, 96, 512])
def test_the_transform_keeps_every_score(dim):
    torch.manual_seed(dim)
    queries, keys = torch.randn(2, 9, dim, dtype=torch.float64)
    scores = kv_int8.transform_queries(queries) @ kv_int8.transform_keys(keys).T
    torch.testing.assert_close(scores, queries @ keys.T)


@pytest.mark.parametrize("size", [0, 1e-42, 1e-20, 1, 1e37])
def test_a_head_of_any_size_comes_back_within_half_a_step(size):
    torch.manual_seed(0)
    heads = torch.randn(50, 10) * size
    errors = (kv_int8.decode(kv_int8.encode(heads)) - heads).abs()
    assert (errors <= heads.abs().amax(1, keepdim=True) / 253.9 + 1e-38).all()
