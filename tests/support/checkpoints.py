"""Tiny checkpoints with random weights, written by transformers, and text to feed them."""

import json
import random
import shutil

import tokenizers
import torch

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


def make_tiny(folder, family="llama", *, dtype="float32", shard_size="1GB", seed=0, **overrides):
    from transformers import AutoConfig, AutoModelForCausalLM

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
    }
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings | overrides))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # norms start as ones and biases as zeros, which would hide a mix-up
                parameter += 0.2 * torch.randn_like(parameter)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard_size)
    _save_tokenizer(folder)
    return folder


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


def random_prompt(length, seed=0):
    return tuple(random.Random(seed).choices(range(2, VOCAB_SIZE), k=length))
