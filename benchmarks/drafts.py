"""Times one stream's decode with drafts on and off, on tasks that copy from the prompt and on open ones."""

import argparse
import statistics
import time

from benchmarks import engine
from kvrelay_core.api import Chat, Message, Sampling
from kvrelay_core.checkpoint import open_checkpoint
from kvrelay_core.request import ChunkPolicy, Token
from kvrelay_core.settings import PodSettings
from pod_engine.loading.loader import LoadedModel, load_model
from pod_engine.scheduler.sequence import Job, SharedPolicy
from router_service.request.served_model import ServedModel

_CODE = """def summarize(orders):
    total = 0
    late = []
    for order in orders:
        if order.status == "cancelled":
            continue
        total += order.price * order.quantity
        if order.delivered_at > order.promised_at:
            late.append(order.number)
    average = total / len(orders) if orders else 0
    return {"total": total, "average": average, "late": late}"""
_PASSAGE = (
    "The ferry left the harbour a little after six, while the fog still lay on the water. Most of the "
    "passengers were on their way to work on the mainland, and they sat in the same seats every morning. "
    "In winter the trip took almost an hour, because the current ran hard from the north and the boat had "
    "to steer a long curve around the sandbank. Nobody on the island remembered a day when it had not sailed."
)
# Each is a prompt and a temperature.
COPYING = {
    "edit code": (f"Rename the variable `late` to `delayed` in this code:\n\n```python\n{_CODE}\n```", 0.0),
    "quote a passage": (f'Repeat this passage word for word:\n\n"{_PASSAGE}"', 0.0),
}
OPEN_ENDED = {
    "story, greedy": ("Write a short story about a lighthouse keeper.", 0.0),
    "story, sampled": ("Write a short story about a lighthouse keeper.", 0.8),
    "explanation, greedy": ("Explain why the sky is blue.", 0.0),
    "advice, sampled": ("How should I prepare for a job interview?", 0.8),
}
_MAX_TOKENS = 160


def run(args: argparse.Namespace) -> None:
    checkpoint = open_checkpoint(args.model, weights=True)
    served = ServedModel(checkpoint)
    off, on = (load_model(checkpoint, PodSettings(threads=args.threads, draft_tokens=n)) for n in (0, 4))
    print(f"Drafts, {args.model}: {on.description}; medians of {args.rounds} rounds")
    for tasks, target in ((COPYING, 1.8), (OPEN_ENDED, 0.97)):
        for name, (text, temperature) in tasks.items():
            prompt = tuple(served.tokenize(Chat(messages=[Message(role="user", content=text)])))
            sampling = Sampling(temperature=temperature, seed=1, max_tokens=_MAX_TOKENS)
            job = Job(name, prompt, served.prepare(prompt, sampling, on.max_tokens).params)
            rounds = [_race(job, off, on) for _ in range(args.rounds)]
            tokens = rounds[0][2]
            seconds = ([slow for slow, _, _ in rounds], [fast for _, fast, _ in rounds])
            rates = [(len(tokens) - 1) / statistics.median(own) for own in seconds]
            print(
                f"  {name}: {rates[0]:.0f} tokens/s without, {rates[1]:.0f} with, "
                f"{statistics.median(slow / fast for slow, fast, _ in rounds):.2f}x (target {target}x); "
                f"{sum(t.accepted for t in tokens)} of {sum(t.drafted for t in tokens)} drafts accepted "
                f"in {len(tokens)} tokens"
            )


def _race(job: Job, *models: LoadedModel) -> tuple[float, float, list[Token]]:
    """Seconds from the first token to the last. The two take turns, so that noise hits both alike."""
    seconds, tokens = [0.0, 0.0], (list[Token](), list[Token]())
    for model in models:
        model.scheduler.submit(job, SharedPolicy(ChunkPolicy(0, 0)))
    while sides := [side for side in (0, 1) if not (tokens[side] and tokens[side][-1].finish_reason)]:
        side = min(sides, key=lambda side: len(tokens[side]))
        started = time.perf_counter()
        events = engine.step(models[side])
        seconds[side] += (time.perf_counter() - started) * bool(tokens[side])
        tokens[side].extend(event for event in events or () if isinstance(event, Token))
    assert tokens[0] == tokens[1]
    return seconds[0], seconds[1], tokens[1]
