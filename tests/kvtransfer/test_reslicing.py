"""Pages and states between pods with different numbers of ranks."""

import numpy as np
import pytest

from kvrelay import Sampling
from kvtransfer import inline
from support.checkpoints import make_tiny, random_prompt

pytestmark = pytest.mark.usefixtures("transport")

PROMPT = random_prompt(150)
GREEDY = Sampling(max_tokens=10, temperature=0, logprobs=0, ignore_eos=True, n=2)


@pytest.fixture(scope="module")
def four_ways(tmp_path_factory):
    """At four ranks, two hold each KV head."""
    sizes = {"num_attention_heads": 8, "linear_num_key_heads": 4, "linear_num_value_heads": 8}
    return make_tiny(tmp_path_factory.mktemp("four"), "qwen4_exp_text", **sizes)


@pytest.mark.parametrize("sizes", [(1, 4), (4, 1), (2, 4), (4, 2)], ids=str)
async def test_any_two_sizes_give_the_answer_of_one_rank(cluster, four_ways, monkeypatch, sizes):
    monkeypatch.setattr(inline, "_FRAME_BYTES", 5001)  # a state then takes many frames, cut in mid-float
    cluster.folder = four_ways
    prefill = await cluster.pod("prefill", tensor_parallel=sizes[0])
    decode = await cluster.pod("decode", tensor_parallel=sizes[1])
    router = await cluster.router(prefill, decode, chunk_size=64)
    for prompt in (PROMPT, PROMPT[:140] + random_prompt(99, 1)):
        answer, expected = (
            await router.client.generate(prompt, GREEDY),
            await cluster.undisturbed(prompt, GREEDY),
        )
        assert (answer.trace.placement, decode.forwards) == ("remote", [])
        for ours, theirs in zip(answer.choices, expected.choices, strict=True):
            assert ours.token_ids == theirs.token_ids
            logprobs = ([entry.logprob for entry in each.logprobs] for each in (ours, theirs))
            np.testing.assert_allclose(*logprobs, atol=1e-4)
    assert answer.usage.cached_tokens == 128
    await cluster.idle()
