"""Every family from a GGUF file that llama.cpp's converter made.

A new family adds a row to support/gguf_models.py.
"""

import shutil
import zlib
from types import SimpleNamespace

import numpy as np
import pytest

from kvrelay import Client, Sampling
from kvrelay_core.errors import SetupError
from kvrelay_core.families import FAMILIES
from support.checkpoints import random_prompt
from support.engine import Driver, load, pod_settings
from support.gguf_models import SHAPES, assert_same_answers, dequantized, make_converted, quantized, rewritten
from support.ranks import threaded_ranks


@pytest.mark.quick
def test_every_family_has_a_shape():
    assert {shape.partition("-")[0].removesuffix("_text") for shape in SHAPES} == FAMILIES.keys() - {
        "deepseek_v4"
    }


@pytest.fixture(scope="module", params=SHAPES)
def case(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    checkpoint, path = make_converted(folder, request.param)
    yield SimpleNamespace(checkpoint=checkpoint, path=path, seed=zlib.crc32(request.param.encode()))
    shutil.rmtree(folder)


def test_a_converted_checkpoint_gives_the_tokens_of_its_safetensors(case):
    assert_same_answers(load(case.path, dtype="float32"), load(case.checkpoint, dtype="float32"))


def test_mixed_types_give_the_tokens_of_the_dequantized_file_on_one_rank_and_on_two(case):
    path = quantized(case.path, case.path.with_name("mixed.gguf"), seed=case.seed)
    alone, plain = load(path, dtype="float32"), load(dequantized(path, path.with_name("plain.gguf")))
    assert_same_answers(alone, plain)
    settings = {"dtype": "float32", "tensor_parallel": 2}
    with threaded_ranks(path, pod_settings(**settings)) as ranks:
        shared = load(path, ranks, **settings)
        assert_same_answers(shared, alone)
    assert shared.identity == alone.identity


def test_kvrelay_serve_takes_a_gguf_file(packed_gguf, processes):
    server, prompt = processes.start("serve", packed_gguf, "--kv-cache-tokens=1024"), random_prompt(100)
    with Client(server.address()) as client:
        answer = client.generate(prompt, Sampling(temperature=0, max_tokens=12, ignore_eos=True))
        chat = client.generate(
            [{"role": "user", "content": "Hello"}], Sampling(max_tokens=2, ignore_eos=True)
        )
    alone = Driver.real(packed_gguf)
    assert list(answer.token_ids) == list(alone.token_ids(alone.run(prompt, max_tokens=12)))
    assert (answer.trace.placement, len(chat.token_ids)) == ("remote", 2)


def test_deepseek_v4s_files_are_refused_by_name(packed_gguf, tmp_path):
    path = rewritten(
        packed_gguf, tmp_path / "v4.gguf", lambda keys, _: keys.update({"general.architecture": "deepseek4"})
    )
    with pytest.raises(SetupError, match=r"has the architecture 'deepseek4'; kvrelay runs deepseek2, "):
        load(path)


def test_an_older_deepseek2_file_with_one_kv_b_tensor_gives_the_same_tokens(tmp_path):
    def unsplit(keys, tensors):
        for name in ("key", "value"):
            keys[f"deepseek2.attention.{name}_length"] = keys.pop(f"deepseek2.attention.{name}_length_mla")
        for layer in range(2):
            (k_b, _), (v_b, _) = (tensors.pop(f"blk.{layer}.attn_{name}_b.weight") for name in "kv")
            both = np.concatenate([k_b.swapaxes(1, 2), v_b], 1)
            tensors[f"blk.{layer}.attn_kv_b.weight"] = both.reshape(-1, both.shape[2]), "F32"

    _, path = make_converted(tmp_path, "deepseek_v3")
    assert_same_answers(load(rewritten(path, tmp_path / "old.gguf", unsplit)), load(path))
