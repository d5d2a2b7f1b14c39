"""--kv-cache-dtype int8: slots move as they are, and only between pods that both have it."""

import numpy as np
import pytest
import torch

from kvrelay import Sampling
from kvrelay_kernels.kv_pool import KVShape
from kvrelay_kernels.native.backend import NativeBackend
from kvrelay_kernels.reference.backend import ReferenceBackend
from kvrelay_kernels.triton.backend import TritonBackend
from support.checkpoints import make_small, random_prompt
from support.cluster import until
from support.kv_rows import random_rows
from support.sides import DEVICE_NAME, make_device

PROMPT = random_prompt(150)
SAMPLING = Sampling(max_tokens=10, temperature=0, logprobs=2, ignore_eos=True)
INT8 = {"kv_cache_dtype": "int8"}


@pytest.mark.parametrize(
    "make_backend",
    [ReferenceBackend, lambda: NativeBackend(1), lambda: TritonBackend(make_device())],
    ids=["reference", "native", "triton"],
)
@pytest.mark.parametrize(("head_dim", "entry_width"), [(10, 3), (64, 0)])
def test_a_pool_gives_back_the_bytes_that_it_was_given(make_backend, head_dim, entry_width):
    torch.manual_seed(0)
    shape = KVShape(3, 2, head_dim, torch.bfloat16, entry_width, quantized=True)
    assert shape.slot_bytes == 3 * (2 * 2 * (head_dim + 4) + 2 * entry_width)
    pool, rows = make_backend().kv_pool(shape, 40), random_rows(shape, 40)
    slots = np.random.default_rng(0).permutation(40).astype(np.int32)
    for part in (slice(0, 1), slice(1, 40)):
        pool.write(slots[part], rows[part])
    assert torch.equal(pool.read(np.arange(40, dtype=np.int32)).cpu(), rows[slots.argsort()])


@pytest.mark.parametrize("model", ["tiny", "hybrid"])
async def test_remote_placement_gives_the_bits_of_local(cluster, transport, request, model):
    cluster.folder = request.getfixturevalue(model)
    cluster.settings |= INT8
    _, decode, router = await cluster.pair(chunk_size=50)
    answer = await router.client.generate(PROMPT, SAMPLING)
    assert (answer.trace.placement, answer.trace.transferred_tokens, decode.forwards) == ("remote", 149, [])
    assert decode.pod.context.pools[0].storage.dtype is torch.int8
    await cluster.assert_undisturbed(answer, PROMPT, SAMPLING)


@pytest.mark.parametrize("sizes", [(1, 2), (2, 1)], ids=str)
async def test_pods_of_different_sizes_end_up_with_the_same_bytes(cluster, transport, sizes):
    """The rank that leads holds the first KV head."""
    prefill = await cluster.pod("prefill", tensor_parallel=sizes[0], **INT8)
    decode = await cluster.pod("decode", tensor_parallel=sizes[1], **INT8)
    answer = await (await cluster.router(prefill, decode)).client.generate(PROMPT, SAMPLING)
    assert (answer.trace.placement, decode.forwards) == ("remote", [])
    assert len(first_heads(prefill)) >= 144
    assert first_heads(prefill) <= first_heads(decode)


def first_heads(pod):
    """Those of the slots that hold a token."""
    pool = pod.pod.context.pools[0]
    rows = pool.read(np.arange(pool.entries.shape[1], dtype=np.int32))
    heads = rows.view(-1, *pool.shape.dims)[:, :, :, 0].flatten(1)
    return {row.numpy().tobytes() for row in heads[((heads != 0) & (heads != -1)).any(1)]}


@pytest.mark.parametrize(
    ("kernels", "transfer"),
    [(("triton", "native"), "grpc"), (("reference", "triton"), "grpc"), (("triton", "triton"), "nixl")],
    ids=str,
)
@pytest.mark.slow
async def test_pods_with_any_kernels_read_each_others_pages(cluster, tmp_path, kernels, transfer):
    cluster.folder, cluster.settings = make_small(tmp_path, "llama"), INT8 | {"dtype": "float32"}
    prompt, sampling = random_prompt(14), Sampling(max_tokens=1, temperature=0, logprobs=0)
    pods = [
        await cluster.pod(
            role, kernels=own, transfer=transfer, device=DEVICE_NAME if own == "triton" else "cpu"
        )
        for role, own in zip(("prefill", "decode"), kernels, strict=True)
    ]
    answer = await (await cluster.router(*pods, local_prefill_tokens=0)).client.generate(prompt, sampling)
    expected = await cluster.undisturbed(prompt, sampling)
    assert (answer.trace.transferred_tokens, answer.token_ids) == (13, expected.token_ids)
    ours, theirs = (each.choices[0].logprobs[0].logprob for each in (answer, expected))
    assert ours == pytest.approx(theirs, abs=5e-3)


async def test_pods_of_different_kv_types_are_not_paired_and_the_router_says_why(cluster, caplog):
    prefill, decode = await cluster.pod("prefill", **INT8), await cluster.pod("decode")
    router = await cluster.router(prefill, decode)
    await until(lambda: "slot layout 2x2x2x12 with --kv-cache-dtype int8 against 2x2x2x12" in caplog.text)
    answer = await router.client.generate(PROMPT, SAMPLING)
    assert (answer.trace.placement, prefill.forwards) == ("local", [])
