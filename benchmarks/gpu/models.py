"""Has transformers make a model and run it, then serves the same weights from a prefill and a decode pod."""

import asyncio
import gc
import random
import statistics
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import uvloop
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks import servers
from benchmarks.gpu.shapes import Sizes
from benchmarks.tiny import save_byte_tokenizer
from kvrelay import AsyncClient, Sampling


@dataclass(frozen=True)
class Baseline:
    step_bytes: int  # of the weights that a dense model's step reads
    long_prompt: list[int]
    logprobs: list[float]  # of that prompt
    tokens_per_s: list[float]  # for each length of prompt, if it was measured


@dataclass(frozen=True)
class Served:
    ready_s: float
    logprob_error: float  # the mean distance from transformers', as a share of their own spread
    prompt_tokens_per_s: float
    step_s: float  # of one stream
    tokens_per_s: list[float]  # of many, for each length of prompt


def make_model(settings: dict[str, Any], sizes: Sizes, folder: Path, *, generates: bool) -> Baseline:
    torch.manual_seed(0)
    with torch.device(sizes.device):
        model = AutoModelForCausalLM.from_config(  # type: ignore[no-untyped-call]
            AutoConfig.for_model(**settings), dtype=getattr(torch, sizes.dtype)
        ).eval()
    model.save_pretrained(folder, max_shard_size="5GB")
    save_byte_tokenizer(folder)
    step_bytes = sum(each.nbytes for each in model.parameters()) - model.get_input_embeddings().weight.nbytes

    tokens = torch.randint(settings["vocab_size"], (1, sizes.long_prompt), device=sizes.device)
    with torch.no_grad():
        logprobs = model(tokens).logits[0, :-1].float().log_softmax(1).gather(1, tokens[0, 1:, None])
    rates = [_generate(model, sizes, length) for length in sizes.prompts if generates]
    del model
    gc.collect()
    torch.cuda.empty_cache()  # the pods need the card
    return Baseline(step_bytes, tokens[0].tolist(), logprobs.flatten().tolist(), rates)


def serve_model(settings: dict[str, Any], sizes: Sizes, folder: Path, baseline: Baseline) -> Served:
    def prompt(length: int) -> list[int]:
        return random.choices(range(settings["vocab_size"]), k=length)

    async def arrivals(client: AsyncClient, length: int, answer: int) -> list[float]:
        """Seconds from the send to each token."""
        sampling, started = Sampling(temperature=0, max_tokens=answer, ignore_eos=True), time.perf_counter()
        return [time.perf_counter() - started async for _ in client.stream(prompt(length), sampling)]

    async def measure(server: servers.Server) -> Served:
        async with AsyncClient(server.address) as client:
            scored = await client.generate(baseline.long_prompt, Sampling(max_tokens=1, prompt_logprobs=0))
            if scored.trace.placement != "remote":
                raise RuntimeError("the prompt's pages did not come from the prefill pod")
            pairs = zip(scored.prompt_logprobs, baseline.logprobs, strict=True)
            error = statistics.mean(abs(ours.logprob - theirs) for ours, theirs in pairs)
            (first_token,) = await arrivals(client, sizes.long_prompt, 1)
            one, rates = await arrivals(client, sizes.prompts[1], sizes.answer), []
            for length in sizes.prompts:
                many = await asyncio.gather(
                    *(arrivals(client, length, sizes.answer) for _ in range(sizes.streams))
                )
                rates.append(sizes.streams * sizes.answer / max(times[-1] for times in many))
        return Served(
            ready_s=server.start_seconds,
            logprob_error=error / statistics.stdev(baseline.logprobs),
            prompt_tokens_per_s=sizes.long_prompt / first_token,
            step_s=(one[-1] - one[0]) / (len(one) - 1),
            tokens_per_s=rates,
        )

    flags = [f"--device={sizes.device}", "--kernels=triton", f"--local-prefill-tokens={sizes.prompts[0]}"]
    with servers.kvrelay("serve", str(folder), *flags) as server:
        return uvloop.run(measure(server))


def _generate(model: Any, sizes: Sizes, prompt_length: int) -> float:
    prompts = torch.randint(model.config.vocab_size, (sizes.streams, prompt_length), device=sizes.device)
    model.generation_config.eos_token_id = None
    for length in (2, sizes.answer):  # the first warms up
        started = time.perf_counter()
        model.generate(
            prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=length, do_sample=False
        ).cpu()
    return sizes.streams * sizes.answer / (time.perf_counter() - started)
