"""Checkpoints as trainers and their wrappers save them give the clean one's tokens, or name what is wrong."""

import json
import os
import zipfile

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file, save_model
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from kvrelay_core.checkpoint import open_checkpoint
from kvrelay_core.errors import SetupError
from kvrelay_core.tensor_names import plain_name
from pod_engine.models.weights.shard import Part, TensorShard
from pod_engine.models.weights.source import Safetensors
from support.checkpoints import copy_with, make_tiny, random_prompt, with_tensors
from support.engine import Driver, load
from support.families import SHAPES

ATTENTION, NORM = "model.layers.0.self_attn", "model.norm.weight"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def answer(folder):
    driver = Driver.real(folder, dtype="float32")
    return driver.tokens(driver.run(random_prompt(9), temperature=0, max_tokens=4, logprobs=2))


def bare(folder, target, **changes):
    """A copy without its weights."""
    (copy_with(folder, target, **changes) / "model.safetensors").unlink()
    return target


def save_state(module, folder):
    save_file(
        {name: each.clone() for name, each in module.state_dict().items()}, folder / "model.safetensors"
    )


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return make_tiny(tmp_path_factory.mktemp("tied"), tie_word_embeddings=True)


@pytest.fixture(scope="module")
def expected(tied):
    return answer(tied)


def compiled_in_ddp(model, folder):
    model.model.layers[1] = torch.compile(model.model.layers[1], backend="eager")
    save_state(torch.nn.DataParallel(torch.compile(model, backend="eager")), folder)


def parameters_under_checkpointing(model, folder):
    """Unlike a state dict, they keep the wrappers' names."""
    model.model.layers[0] = checkpoint_wrapper(model.model.layers[0])
    save_file(dict(model.named_parameters()), folder / "model.safetensors")


def with_buffers(model, folder):
    save_file(dict([*model.named_parameters(), *model.named_buffers()]), folder / "model.safetensors")


def in_a_lightning_module(model, folder):
    save_state(torch.nn.ModuleDict({"model": model, "loss": torch.nn.BatchNorm1d(2)}), folder)


def with_a_value_head(model, folder):
    head = torch.nn.ModuleDict({"summary": torch.nn.Linear(72, 1)})
    save_state(torch.nn.ModuleDict({"pretrained_model": model, "v_head": head}), folder)


def without_its_head(model, folder):
    model.model.save_pretrained(folder)


def only_the_head(model, folder):
    save_model(model, folder / "model.safetensors")
    assert EMBEDDING not in load_file(folder / "model.safetensors")


def in_mixed_dtypes(model, folder):
    model.model.layers[0].self_attn.k_proj.double()
    model.model.norm.double()
    model.save_pretrained(folder)


def as_a_torch_file(model, folder):
    torch.save(model.state_dict() | {f"{ATTENTION}._extra_state": None}, folder / "pytorch_model.bin")


def as_views_in_torch_shards(model, folder):
    """FSDP and DeepSpeed keep all weights in one flat buffer, and a merge may leave a matrix transposed."""
    state = model.state_dict()
    flat = torch.cat([each.flatten() for each in state.values()]).split(
        [each.numel() for each in state.values()]
    )
    views = {name: part.view_as(each) for (name, each), part in zip(state.items(), flat, strict=True)}
    turned = {name: views.pop(name).T.contiguous().T for name in list(views) if "mlp" in name}
    shards = {"pytorch_model-00001-of-00002.bin": views, "pytorch_model-00002-of-00002.bin": turned}
    for file, tensors in shards.items():
        torch.save(tensors, folder / file)
    weight_map = {name: file for file, tensors in shards.items() for name in tensors}
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))


def among_a_trainers_files(model, folder):
    model.save_pretrained(folder)
    for name in (
        "optimizer.pt",
        "pytorch_model.bin",
        "consolidated.safetensors",
        "adapter_model.safetensors",
    ):
        (folder / name).write_text("not read")
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": {NORM: "gone.safetensors"}})
    )


def with_a_stale_copy_in_another_shard(model, folder):
    model.save_pretrained(folder, max_shard_size="100KB")
    own = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"][NORM]
    for shard in folder.glob("model-*.safetensors"):
        if shard.name != own:
            save_file(load_file(shard) | {NORM: torch.zeros(72)}, shard)


def under_the_name_in_the_config(model, folder):
    model.save_pretrained(folder)
    (folder / "model.safetensors").rename(folder / "best.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"transformers_weights": "best.safetensors"}
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    "save",
    [
        compiled_in_ddp,
        parameters_under_checkpointing,
        with_buffers,
        in_a_lightning_module,
        with_a_value_head,
        without_its_head,
        only_the_head,
        in_mixed_dtypes,
        as_a_torch_file,
        as_views_in_torch_shards,
        among_a_trainers_files,
        with_a_stale_copy_in_another_shard,
        under_the_name_in_the_config,
    ],
)
def test_a_model_gives_the_same_bits_however_it_was_saved(tied, expected, tmp_path, save, caplog):
    save(AutoModelForCausalLM.from_pretrained(tied), bare(tied, tmp_path))
    assert answer(tmp_path) == expected
    assert ("Passing over the tensor v_head.summary.bias and 1 more" in caplog.text) == (
        save is with_a_value_head
    )


@pytest.mark.parametrize("family", ["granitemoe", "qwen3_moe", "gemma3_text", "qwen3_5_text"])
def test_transformers_names_in_memory_are_read_like_those_that_it_saves(tmp_path, family):
    multimodal = family.endswith("_text")
    clean = make_tiny(tmp_path / "clean", family, **SHAPES[family][0] | {"multimodal": multimodal})
    model = (AutoModelForImageTextToText if multimodal else AutoModelForCausalLM).from_pretrained(clean)
    save_state(torch.nn.DataParallel(model), bare(clean, tmp_path / "state"))
    assert answer(tmp_path / "state") == answer(clean)


def test_stale_buffers_zero_biases_and_pefts_names_change_nothing(tied, expected, tmp_path):
    def change(tensors):
        buffers = [
            "rotary_emb.cos_cached",
            "rotary_emb._sin_cached",
            "rotary_emb.inv_freq",
            "masked_bias",
            "bias",
        ]
        tensors |= {f"{ATTENTION}.{name}": torch.ones(2) for name in buffers}
        tensors |= {f"model.{name}": torch.ones(2).bool() for name in ("causal_mask", "position_ids")}
        tensors[f"{ATTENTION}.o_proj._extra_state"] = torch.ones(0, dtype=torch.uint8)
        tensors[f"{ATTENTION}.o_proj.bias"] = torch.zeros(72)
        tensors[f"{ATTENTION}.q_proj.base_layer.weight"] = tensors.pop(f"{ATTENTION}.q_proj.weight")
        tensors["model.norm.modules_to_save.default.weight"] = tensors.pop(NORM)
        tensors["v_head.summary.weight"] = torch.ones(1, 72)
        tensors["model.norm.original_module.weight"] = torch.ones(72)
        for name in list(tensors):
            tensors[f"base_model.model.{name}"] = tensors.pop(name)

    assert answer(with_tensors(tied, tmp_path, change)) == expected
    assert load(tmp_path).identity == load(tied).identity


def test_a_config_may_have_older_keys_and_whole_numbers_with_a_point(tied, expected, tmp_path):
    older = {"rope_parameters": None, "rope_scaling": None, "rope_theta": 10000, "pretraining_tp": 1}
    edited = {"max_position_embeddings": 4096.0, "eos_token_id": 1.0, "pad_token_id": -1, "use_cache": False}
    assert answer(copy_with(tied, tmp_path, **older, **edited)) == expected


@given(st.data(), st.sampled_from([f"{ATTENTION}.q_proj.weight", EMBEDDING, HEAD]))
def test_wrappers_may_nest_in_any_order(data, name):
    outer = ["module", "_orig_mod", "base_model.model", "pretrained_model", "_forward_module", "model"]
    inner = st.lists(
        st.sampled_from(["_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"]), max_size=2
    )
    parts = data.draw(st.lists(st.sampled_from(outer), max_size=4))
    for part in name.split("."):
        parts += [*data.draw(inner), part]
    assert plain_name(".".join(parts)) == name


def test_an_embedding_that_was_resized_gives_transformers_tokens(tied, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tied)
    model.resize_token_embeddings(340, pad_to_multiple_of=64, mean_resizing=False)
    model.save_pretrained(bare(tied, tmp_path))
    theirs = model.generate(torch.tensor([random_prompt(9)]), max_new_tokens=4, do_sample=False)
    assert [token.token_id for token in answer(tmp_path)] == theirs[0, 9:].tolist()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (f"base_model.model.{ATTENTION}.q_proj.lora_A.default.weight", "an adapter's tensor, {}; merge it"),
        ("prompt_encoder.default.embedding.weight", "an adapter's tensor, {}; merge it"),
        (f"module.{ATTENTION}.q_proj.weight_scale", "the tensor {}, which config.json does not call for"),
        (f"{ATTENTION}.q_proj.bias", "the tensor {}, which"),
        ("lm_head.bias", "the tensor {}, which"),
        ("model.layers.2.input_layernorm.weight", "the tensor {}, which"),
        (f"_orig_mod.{NORM}", f"{NORM} twice, as .*{{}}"),
    ],
)
def test_a_tensor_that_may_change_the_answer_is_named(tied, tmp_path, name, message):
    with pytest.raises(SetupError, match=message.format(name)):
        load(with_tensors(tied, tmp_path, lambda tensors: tensors.update({name: torch.ones(72)})))


@pytest.mark.parametrize("name", [EMBEDDING, HEAD])
def test_an_untied_model_needs_both_its_ends(tiny, tmp_path, name):
    with pytest.raises(SetupError, match=f"lack the tensor {name}"):
        load(with_tensors(tiny, tmp_path, lambda tensors: tensors.pop(name)))


def test_a_rank_reads_its_shard_of_a_transposed_view(tied, tmp_path):
    view = torch.arange(60.0).view(6, 10)[1:, 2:].T
    torch.save({"view": view}, bare(tied, tmp_path) / "pytorch_model.bin")
    weights = Safetensors(open_checkpoint(str(tmp_path), weights=True))
    assert torch.equal(weights.take("view", TensorShard(8, (Part(4, 8),)), 5), view[4:])


def test_a_torch_file_that_cannot_be_read_in_place_is_named_and_runs_no_code(tied, tmp_path):
    class Code:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    def refused(message):
        with pytest.raises(SetupError, match=rf"pytorch_model\.bin {message}"):
            load(tmp_path)

    file = bare(tied, tmp_path) / "pytorch_model.bin"
    torch.save({NORM: Code()}, file)
    refused("holds more than tensors")
    assert not (tmp_path / "ran").exists()
    torch.save([torch.ones(1)], file)
    refused("must hold a state dict, not a list")
    os.truncate(file, 100)
    refused("is truncated or damaged")
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("data.pkl", "x")
    refused(".* compressed")
