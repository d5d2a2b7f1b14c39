"""Tiny checkpoints with random weights, written by transformers, and text to feed them."""

import copy
import json
import random
import shutil

import tokenizers
import torch
from safetensors.torch import load_file, save_file

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB_SIZE = 331  # more than the tokenizer has, as in many real checkpoints
EOS = 1
CONTEXT = 32768

TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)

ENGLISH = (
    "The ferry left the harbour a little after six, while the fog still lay on the water. Most of the "
    "passengers were on their way to work on the mainland, and they sat in the same seats every morning. "
    "A woman near the window was marking school essays with a red pen. Behind her, two brothers argued "
    "about whether the old bridge could be repaired or would have to be pulled down. The captain had made "
    "the crossing so many times that he could tell where he was from the sound of the engine against the "
    "cliffs. In winter the trip took almost an hour, because the current ran hard from the north and the "
    "boat had to steer a long curve around the sandbank. Nobody on the island remembered a day when it had "
    "not sailed. When the council proposed a tunnel, the meeting lasted until midnight, and in the end "
    "they voted to buy a second boat instead. It arrived the following spring, painted blue and white, and "
    "the children were given the afternoon off to watch it come in."
)


_DELTA_NET = {
    "num_hidden_layers": 4,
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25},
}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 20}
_FAMILIES = {
    "qwen3_moe": _EXPERTS,
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5_moe_text": _DELTA_NET | _EXPERTS | {"shared_expert_intermediate_size": 16},
    "qwen3_next": _DELTA_NET | _EXPERTS | {"shared_expert_intermediate_size": 16},
    "qwen4_exp_text": _DELTA_NET
    | _EXPERTS
    | {
        "hidden_size": 32,
        "output_gate_type": "sigmoid",
        "shared_expert_intermediate_size": 16,
        "hc_lowrank": 8,
        "indexer_n_heads": 16,  # with few heads, scores tie at 0, and transformers breaks ties at random
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 24,
        "indexer_compress_ratio": 4,
        "ple_layer_ids": [2],
        "ple_embed_dim": 512,
        "ngram_vocab_size_base": 101,
        "split_ngram_parts": 12,  # so that shard_10 sorts before shard_2 as a string
    },
}
_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
_VISION = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
_WRAPPERS = {
    **{f"{name}_text": (name, _QWEN_VISION) for name in ("qwen3_5", "qwen3_5_moe", "qwen4_exp")},
    **dict.fromkeys(
        ("mistral", "ministral3"), ("mistral3", _VISION | {"model_type": "pixtral", "head_dim": 8})
    ),
    "gemma3_text": ("gemma3", _VISION),
    "gemma4_unified_text": (
        "gemma4_unified",
        {"mm_embed_dim": 16, "output_proj_dims": 16, "patch_size": 2, "mm_posemb_size": 8},
    ),
    "gemma4_text": (
        "gemma4",
        _VISION | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 8},
    ),
}


def make_tiny(
    folder, family="llama", *, dtype="float32", shard_size="1GB", seed=0, multimodal=False, **overrides
):
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    settings = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 72,
        "intermediate_size": 100,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "max_position_embeddings": CONTEXT,
        "initializer_range": 0.2,
        "eos_token_id": EOS,
        "bos_token_id": None,
        "pad_token_id": None,
    }
    settings |= copy.deepcopy(_FAMILIES.get(family, {}) | overrides)
    if family == "deepseek_v4":  # there it is another name for moe_intermediate_size
        del settings["intermediate_size"]
    torch.manual_seed(seed)
    if multimodal:
        wrapper, vision = _WRAPPERS[family]
        text = AutoConfig.for_model(family, **settings)
        config = AutoConfig.for_model(
            wrapper,
            text_config=text,
            vision_config=dict(vision),
            tie_word_embeddings=text.tie_word_embeddings,
        )
        model = AutoModelForImageTextToText.from_config(config)
    else:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings))
    # Fresh norms, biases and convolutions would hide a mix-up, and a fresh delta net forgets at once.
    with torch.no_grad():
        stored = model.state_dict()
        for name, parameter in [
            *model.named_parameters(),
            *(each for each in model.named_buffers() if each[0] in stored),
        ]:
            if name.endswith("tid2eid"):  # it may list an expert twice
                parameter.random_(settings["n_routed_experts"])
            if not parameter.is_floating_point():
                continue
            if name.endswith("A_log"):
                parameter.uniform_(0.01, 0.3).log_()
            elif parameter.ndim == 1 or "conv1d" in name or not parameter.any():
                parameter += 0.2 * torch.randn_like(parameter)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard_size)
    _save_tokenizer(folder)
    return folder


def make_small(folder, family, **overrides):
    """Smaller still, for Triton's interpreter, whose time goes by the number of layers and heads."""
    sizes = {"num_attention_heads": 2, "num_key_value_heads": 1, "hidden_size": 32, "num_hidden_layers": 2}
    if family == "qwen4_exp_text":
        sizes |= {"layer_types": ["linear_attention", "full_attention"], "ple_layer_ids": [1]}
        sizes |= {
            "linear_num_key_heads": 1,
            "linear_num_value_heads": 2,
            "num_experts": 3,
            "indexer_budget": 8,
        }
    return make_tiny(folder, family, **sizes | overrides)


def _save_tokenizer(folder):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=320,
        special_tokens=["<|start|>", "<|end|>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([ENGLISH], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"eos_token": "<|end|>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def copy_with(folder, target, file="config.json", **changes):
    """A copy of a checkpoint with some keys of one JSON file changed."""
    shutil.copytree(folder, target, dirs_exist_ok=True)
    (target / file).write_text(json.dumps(json.loads((target / file).read_text()) | changes))
    return target


def with_tensors(folder, target, change):
    """A copy of a checkpoint, after `change` has had its dict of tensors."""
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, copy_with(folder, target) / "model.safetensors", {"format": "pt"})
    return target


def random_prompt(length, seed=0):
    return tuple(random.Random(seed).choices(range(2, VOCAB_SIZE), k=length))
