"""transformers' side of the check: it makes each model with random weights, loads it again, and generates."""

import gc
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.gpu.shapes import Sizes
from benchmarks.tiny import save_byte_tokenizer


def make_model(settings: dict[str, Any], sizes: Sizes, folder: Path) -> int:
    """Return the bytes of the weights that a dense model's step reads. The card is left free for pods."""
    torch.manual_seed(0)
    with torch.device(sizes.device):
        model = AutoModelForCausalLM.from_config(  # type: ignore[no-untyped-call]
            AutoConfig.for_model(**settings), dtype=getattr(torch, sizes.dtype)
        )
    _make_every_cache_matter(model)
    model.save_pretrained(folder, max_shard_size="5GB")
    save_byte_tokenizer(folder)
    step_bytes = sum(each.nbytes for each in model.parameters()) - model.get_input_embeddings().weight.nbytes
    del model
    gc.collect()
    torch.cuda.empty_cache()
    return int(step_bytes)


def _make_every_cache_matter(model: Any) -> None:
    """As transformers initializes a hybrid model, it would give the same answers with its caches lost.

    Its delta rule forgets within a token, its n-gram convolution is zeros, and its attention adds little.
    """
    parameters = dict(model.named_parameters())
    if not any(name.endswith("A_log") for name in parameters):
        return
    with torch.no_grad():
        for name, parameter in parameters.items():
            if name.endswith("A_log"):
                parameter -= 6
            elif name.endswith("ple.conv1d.weight"):
                parameter.normal_(std=0.3)
            elif name.endswith("self_attn.o_proj.weight"):
                parameter *= 8


def load_model(folder: Path, sizes: Sizes) -> Any:
    """Its experts run one by one, because torch's grouped product doesn't take every dtype and width."""
    model: Any = AutoModelForCausalLM.from_pretrained(
        folder, dtype=getattr(torch, sizes.dtype), experts_implementation="eager"
    )
    return model.to(sizes.device)


def generation_rate(model: Any, sizes: Sizes, prompt_length: int) -> float:
    """Tokens a second, over all streams."""
    prompts = torch.randint(model.config.vocab_size, (sizes.streams, prompt_length), device=sizes.device)
    model.generation_config.eos_token_id = None
    for length in (2, sizes.answer):  # the first warms up
        started = time.perf_counter()
        model.generate(
            prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=length, do_sample=False
        ).cpu()
    return sizes.streams * sizes.answer / (time.perf_counter() - started)
