"""A prefill and a decode process on the one card, and the requests that the check sends them."""

import asyncio
import contextlib
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks import servers
from benchmarks.gpu.logprobs import Scored
from benchmarks.gpu.shapes import Sizes
from kvrelay import AsyncClient, Completion, Sampling

_NUM_ALTERNATIVES = 4
_PLACED = {"remote": "transferred", "local": "local"}

_TIMING_DEADLINE_S = 60  # a timing that hangs must leave time to judge the answers


@dataclass(frozen=True)
class Pods:
    folder: Path
    sizes: Sizes
    log_path: Path
    vocab_size: int
    flags: tuple[str, ...] = ()  # for both roles
    _random: random.Random = field(default_factory=lambda: random.Random(0))

    def start(self, role: str, *flags: str) -> contextlib.AbstractContextManager[servers.Server]:
        own = [f"--device={self.sizes.device}", "--kernels=triton", f"--page-size={self.sizes.page_size}"]
        own += [*self.sizes.pod_flags, *self.flags]
        return servers.kvrelay(role, str(self.folder), *own, *flags, log_path=self.log_path)

    @contextlib.contextmanager
    def route(self, prefill: servers.Server, decode: servers.Server) -> Iterator[str]:
        """Yield the address of a router that can use both."""
        flags = [f"--prefill={prefill.address}", f"--decode={decode.address}"]
        flags.append(f"--local-prefill-tokens={self.sizes.prompts[0]}")
        with servers.kvrelay("router", str(self.folder), *flags, log_path=self.log_path) as router:
            while router.num_ready_pods() < 2:  # the stage's deadline bounds this
                time.sleep(0.05)
            yield router.address

    def prompt(self, length: int) -> list[int]:
        """One that no pod has cached."""
        return self._random.choices(range(self.vocab_size), k=length)

    async def sample(self, address: str) -> dict[str, list[Scored]]:
        """Log-probabilities, by what they depend on. Requests overlap, so steps are mixed and padded."""
        sizes, (short, longer) = self.sizes, self.sizes.prompts
        # The longest is first, and its answer reads keys beyond one round of decode attention's splits.
        prompts = [self.prompt(length) for length in (sizes.long_prompt, longer, short)]
        async with AsyncClient(address) as client:
            answers = await asyncio.gather(
                *(
                    # Sampled, because a random model's greedy answer is one token again and again.
                    client.generate(
                        prompt,
                        Sampling(
                            temperature=1,
                            seed=index,
                            max_tokens=sizes.scored_answer,
                            ignore_eos=True,
                            logprobs=_NUM_ALTERNATIVES,
                            prompt_logprobs=None if index else _NUM_ALTERNATIVES,
                        ),
                    )
                    for index, prompt in enumerate(prompts)
                )
            )
        groups = {"a prompt": [Scored(prompts[0][:1], answers[0].prompt_logprobs)]}
        for prompt, answer in zip(prompts, answers, strict=True):
            self.require_placement(prompt, answer)
            if (count := len(entries := answer.choices[0].logprobs)) != sizes.scored_answer:
                raise RuntimeError(f"an answer has {count} log-probabilities, not {sizes.scored_answer}")
            name = f"answers to {_PLACED[answer.trace.placement]} prompts"
            groups.setdefault(name, []).append(Scored(prompt, entries))
        return groups

    def require_placement(self, prompt: list[int], answer: Completion) -> None:
        """A decode pod computes what a failed transfer lacks, and the right answer would hide that."""
        expected = len(prompt) - 1 if len(prompt) > self.sizes.prompts[0] else 0
        if (count := answer.trace.transferred_tokens) != expected:
            raise RuntimeError(
                f"{count} tokens of a prompt of {len(prompt)} were transferred, not {expected}"
            )

    async def arrivals(self, address: str, streams: int, length: int, answer: int) -> list[list[float]]:
        """For each stream, the seconds from the first send to each of its tokens."""
        sampling = Sampling(temperature=0, max_tokens=answer, ignore_eos=True)
        prompts = [self.prompt(length) for _ in range(streams)]

        async def follow(prompt: list[int]) -> list[float]:
            stream = client.stream(prompt, sampling)
            return [time.perf_counter() - started async for delta in stream for _ in delta.token_ids]

        async with asyncio.timeout(_TIMING_DEADLINE_S), AsyncClient(address) as client:
            started = time.perf_counter()
            return await asyncio.gather(*map(follow, prompts))
