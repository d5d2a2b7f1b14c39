"""Times a draft model: one stream against no drafts and against llama.cpp, and its cost under load."""

import argparse
import json
import time
from collections.abc import Mapping
from dataclasses import dataclass

from benchmarks import engine, servers
from benchmarks.llama_cpp import LlamaCpp
from benchmarks.race import print_table
from benchmarks.serving import llama_server
from kvrelay_core.checkpoint import open_checkpoint
from kvrelay_core.settings import PodSettings
from pod_engine.loading.loader import load_model

PROMPTS = [
    "Write a short story about a lighthouse keeper.",
    "Explain why the sky is blue.",
    "How should I prepare for a job interview?",
    "Write a poem about the first snow of winter.",
    "What caused the fall of the Roman Empire?",
    "Give me ideas for a child's birthday party.",
    "Write a Python function that merges two sorted lists.",
    "Compare trains and planes for a long journey.",
    "Write an email that asks my landlord to fix the heating.",
    "How does a vaccine work?",
    "Plan a weekend in Lisbon for two people.",
    "What is the difference between a stock and a bond?",
    "How do I bake a simple loaf of bread?",
    "Is it ever right to tell a lie? Argue both sides.",
    "Describe a city of the year 2200.",
    "My laptop has become slow. What can I do?",
    "Explain the rules of chess to a beginner.",
    "Why do prime numbers matter in cryptography?",
    "Write a dialogue between a cat and a postman.",
    "I can't sleep at night. What do you suggest?",
]
_ANSWER_TOKENS = 48
_PLAIN_TOKENS = 12  # without drafts every token takes the same time
_DRAWS: dict[str, dict[str, float]] = {"Greedy": {"temperature": 0}, "Temperature 0.7": {"temperature": 0.7}}
_SEEDED = {"The same, with a seed": {"temperature": 0.7, "seed": 1}}
_NO_FILTERS = {"top_k": 0, "top_p": 1, "min_p": 0}
# Streams, and the tokens of each one's prompt and answer.
_LOADS = [(16, 16, 32), (64, 4, 12)]


@dataclass
class _Rate:
    """Of the tokens after each answer's first."""

    tokens: int = 0
    seconds: float = 0.0

    @property
    def value(self) -> float:
        return self.tokens / self.seconds

    def ask(self, server: servers.Server, prompt: str, max_tokens: int, draw: Mapping[str, float]) -> None:
        body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": max_tokens, "stream": True}
        body |= {"stream_options": {"include_usage": True}} | _NO_FILTERS | dict(draw)
        times = []
        for line in server.post("/v1/chat/completions", body):
            if line.startswith(b"data: {"):
                event = json.loads(line.removeprefix(b"data: "))
                if any(choice["delta"].get("content") for choice in event["choices"]):
                    times.append(time.perf_counter())
                if usage := event.get("usage"):
                    self.tokens += usage["completion_tokens"] - 1
        self.seconds += times[-1] - times[0]


def run(args: argparse.Namespace) -> None:
    _one_stream(args, "bf16")


def run_q4(args: argparse.Namespace) -> None:
    _one_stream(args, "q4_0")


def _one_stream(args: argparse.Namespace, kind: str) -> None:
    """The servers take turns, prompt by prompt. Both draft models have 8-bit weights."""
    target, draft = (open_checkpoint(name, weights=True) for name in (args.four_bit_model, args.model))
    peer = LlamaCpp(args.llama_cpp)
    model = target.name if kind == "bf16" else str(peer.weights(target, kind))
    peer_flags = ["-md", peer.weights(draft, "q8_0"), "--spec-type", "draft-simple"]
    drafts = ["--draft-tokens=4", f"--draft-model={draft.name}", "--draft-quantize=int8"]
    pool = "--kv-cache-tokens=4096"
    plain, ours = _Rate(), {name: _Rate() for name in _DRAWS | _SEEDED}
    theirs = {name: _Rate() for name in _DRAWS}
    with (
        servers.kvrelay("serve", model, pool) as off,
        servers.kvrelay("serve", model, pool, *drafts) as on,
        llama_server(args, target, *peer_flags, kind=kind, slots=1, context=4096) as other,
    ):
        for server in (off, on, other):
            _Rate().ask(server, "Tell me about yourself.", _PLAIN_TOKENS, {})
        for prompt in PROMPTS:
            plain.ask(off, prompt, _PLAIN_TOKENS, _DRAWS["Greedy"])
            for name, draw in (_DRAWS | _SEEDED).items():
                ours[name].ask(on, prompt, _ANSWER_TOKENS, draw)
                if name in theirs:
                    theirs[name].ask(other, prompt, _ANSWER_TOKENS, draw)
        counts = {
            source: [
                on.metric(f"kvrelay_pod_draft_{name}_total", source=source) for name in ("accepted", "tokens")
            ]
            for source in ("model", "ngram")
        }
    print(f"{draft.name} drafts for {target.name}, {kind}; {len(PROMPTS)} prompts, tokens/s after the first")
    rows = [
        [name, plain.value, rate.value, f"{rate.value / plain.value:.2f}"]
        + ([theirs[name].value, f"{rate.value / theirs[name].value:.2f}"] if name in theirs else ["", ""])
        for name, rate in ours.items()
    ]
    print_table(["Draw", "No drafts", "Drafts", "Ratio", "llama.cpp with drafts", "Ratio"], rows)
    for source, (accepted, drafted) in counts.items():
        print(f"{source}: {accepted:.0f} of {drafted:.0f} drafts accepted")


def run_load(args: argparse.Namespace) -> None:
    """Two pods in this process take turns, step by step, so that noise hits both alike."""
    checkpoint, rows = open_checkpoint(args.four_bit_model, weights=True), []
    models = [
        load_model(checkpoint, PodSettings(threads=args.threads, kv_cache_tokens=4096, **drafts))
        for drafts in ({"draft_tokens": 0}, {"draft_model": args.model, "draft_quantize": "int8"})
    ]
    for streams, prompt, answer in [(8, 4, 2), *_LOADS]:  # the first warms them up
        seconds, busy = [0.0, 0.0], [0, 1]
        for model in models:
            for number in range(streams):
                engine.submit(model, str(number), prompt, answer)
        while busy:
            for side in (busy := busy[::-1]).copy():
                started = time.perf_counter()
                if engine.step(models[side]) is None:
                    busy.remove(side)
                seconds[side] += time.perf_counter() - started
        rates = [streams * answer / each for each in seconds]
        rows.append([streams, *rates, f"{rates[0] / rates[1] - 1:+.1%}"])
    print_table(["Streams", "No drafts, tokens/s", "With a draft model", "Its cost"], rows[1:])
