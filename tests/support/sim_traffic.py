"""Seeded workloads on simulated pods whose steps take time, judged as `kvrelay bench` judges goodput."""

import asyncio
import contextlib
import random
from dataclasses import dataclass

from kvrelay.bench.results import Targets, summarize
from kvrelay.bench.targets import Record
from kvrelay_core.request import SamplingParams
from pod_engine.scheduler.plan import Span, SpanResult
from router_service.chat.reply_format import ReplyFormat
from router_service.fleet.survey import Reading, desired_pods
from router_service.request.answer import Answer
from router_service.request.origin import Origin
from router_service.request.served_model import Request
from support.sim_world import SimPod, World, simulate

GAP_MS = 200  # for each request's p99
ITL_TARGET_MS = 160  # for the router, which aims a typical step at it


class TimedPod(SimPod):
    """Its times are like a CPU's, with noise and a cost of attention that the router's model lacks.

    Rows are dear, so that few and short answers fill a pod, and a run takes seconds.
    """

    def __init__(self, world, role, address):
        super().__init__(world, role, address)
        self._noise = random.Random(world.random.random())
        for num_prefill in (0, 32):  # the engine's warm-up
            self._record(self._time([Span(None, 0, num_prefill, decodes=True)]), 1, num_prefill)

    def compute(self, plan):
        return self._time(plan.spans), [SpanResult([(0, None)] * span.decodes) for span in plan.spans]

    def _time(self, spans):
        work_ms = sum(
            (0.5 * span.num_prefill + 12 * span.decodes) * (1 + (span.start + span.end) / 16000)
            for span in spans
        )
        return (20 + work_ms) * self._noise.uniform(0.95, 1.05)


class TimedWorld(World):
    pod_type, rows = TimedPod, 64

    def __init__(self, tasks, seed):
        super().__init__(tasks, seed, pool_tokens=65536, page_size=64)
        self.network.slowest = dict.fromkeys(self.network.slowest, 0.004)
        self.network.frame_byte_s = 0.03e-3 / 8  # a token is 8 bytes here, and takes 0.03 ms


@dataclass(frozen=True)
class Turn:
    at_s: float
    prompt: tuple[int, ...]
    answer_tokens: int


def _text(draws, low, high):
    """Its length is log-uniform. The stand-in has three tokens, of which 24 tell one text from another."""
    return (*draws.choices(range(3), k=24), *(1,) * (round(low * (high / low) ** draws.random()) - 24))


def _times(draws, rate, seconds):
    return sorted(draws.uniform(0, seconds) for _ in range(round(rate * seconds)))


def chats(draws, rate, seconds):
    """A shared system prompt, and then turns that each add to a history, of which some paste a text."""
    system, histories, turns = _text(draws, 256, 256), [], []
    for at_s in _times(draws, rate, seconds):
        goes_on = histories and histories[0][0] < at_s - 5 and draws.random() < 0.75
        message = _text(draws, 300, 1500) if draws.random() < 0.2 else _text(draws, 30, 200)
        prompt, answer_tokens = (histories.pop(0)[1] if goes_on else system) + message, draws.randint(8, 24)
        turns.append(Turn(at_s, prompt, answer_tokens))
        if len(prompt) < 2500:
            histories.append((at_s, prompt + (0,) * answer_tokens))
    return turns


def documents(draws, rate, seconds):
    return [
        Turn(at_s, _text(draws, 500, 4000), draws.randint(6, 14)) for at_s in _times(draws, rate, seconds)
    ]


def bursts(draws, rate, seconds):
    """All of each ten seconds' prompts come within the first three."""
    return [
        Turn(at_s - at_s % 10 * 0.7, _text(draws, 40, 1500), draws.randint(6, 14))
        for at_s in _times(draws, rate, seconds)
    ]


@dataclass(frozen=True)
class Workload:
    make_turns: object
    rate: float  # requests a second, which about fill a prefill and a decode pod
    first_token_ms: float

    def turns(self, scale, seconds, seed=0):
        return self.make_turns(random.Random(seed), self.rate * scale, seconds)


WORKLOADS = {
    "chats": Workload(chats, 4.0, 1500),
    "documents": Workload(documents, 1.1, 4000),
    "bursts": Workload(bursts, 2.4, 2000),
}


@dataclass(frozen=True)
class Outcome:
    on_target: float  # the share of requests that met both targets
    desired: tuple[int, int]  # prefill and decode pods, as the last request arrived


def serve(workload, turns, num_prefill, num_decode, local_prefill_tokens=None):
    settings = {
        "itl_target_ms": ITL_TARGET_MS,
        "ttft_target_ms": workload.first_token_ms,
        "local_prefill_tokens": local_prefill_tokens,
    }
    records, desired = simulate(_scenario, turns, {"prefill": num_prefill, "decode": num_decode}, settings)
    result = summarize("", None, records, Targets(workload.first_token_ms, GAP_MS))
    num_on_target = round(result.goodput_per_s * result.seconds)
    return Outcome(num_on_target / len(turns), (desired["prefill"], desired["decode"]))


async def _scenario(tasks, turns, counts, settings):
    world = TimedWorld(tasks, 0)
    for role, count in counts.items():
        for index in range(count):
            world.start_pod(role, f"{role}-{index}")
    router = await world.start_router("router", **settings)
    requests = [tasks.create_task(_send(router, turn)) for turn in turns]
    await asyncio.sleep(max(turn.at_s for turn in turns) + 0.01)
    readings = [
        Reading(view, world.pods[view.address].pod.load_with_counters(with_traffic=True), None)
        for view in router.registry.pods
    ]
    desired = desired_pods(router.dispatcher.settings, readings)
    return await asyncio.gather(*requests), desired


async def _send(router, turn):
    await asyncio.sleep(turn.at_s)
    clock = asyncio.get_running_loop().time
    request = Request(turn.prompt, SamplingParams(max_tokens=turn.answer_tokens), (), ReplyFormat())
    answer, record = Answer(router.registry.mint_request_id(), request, lambda _: b"a"), Record(sent=clock())
    async with contextlib.aclosing(router.generate(answer, Origin("grpc"))) as stream:
        async for delta in stream:
            record.arrivals += [clock()] * len(delta.token_ids)
    return record
