"""A request's priority, from each kind of client to the schedulers of both pods."""

import asyncio
import itertools

import grpc
import openai
import pytest
from smg_grpc_proto.generated import vllm_engine_pb2, vllm_engine_pb2_grpc
from typer.testing import CliRunner

from kvrelay import AsyncClient, RequestError, Sampling
from kvrelay.cli.commands import app
from kvrelay_core import rpc
from support.cluster import until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI calls its completions route so

LOWEST, HIGHEST = -(2**31), 2**31 - 1
REFUSALS = (RequestError, openai.BadRequestError, grpc.aio.AioRpcError)


async def python_client(addresses, text, priority):
    async with AsyncClient(addresses.grpc) as client:
        await client.generate(text, Sampling(max_tokens=2, priority=priority))


async def openai_completions(addresses, text, priority):
    async with openai.AsyncOpenAI(base_url=f"http://{addresses.http}/v1", api_key="unused") as client:
        await client.completions.create(
            model="", prompt=text, max_tokens=2, extra_body={"priority": priority}
        )


async def openai_chat(addresses, text, priority):
    async with openai.AsyncOpenAI(base_url=f"http://{addresses.http}/v1", api_key="unused") as client:
        await client.chat.completions.create(
            model="",
            messages=[{"role": "user", "content": text}],
            max_tokens=2,
            extra_body={"priority": priority},
        )


async def vllm(addresses, text, priority):
    request = vllm_engine_pb2.GenerateRequest(text=text, sampling_params={"max_tokens": 2})
    metadata = [] if priority is None else [("x-vllm-priority", str(priority))]
    async with rpc.Dialer().open(addresses.grpc) as channel:
        async for _ in vllm_engine_pb2_grpc.VllmEngineStub(channel).Generate(request, metadata=metadata):
            pass


async def generate_command(addresses, text, priority):
    await run_command(addresses, priority, "generate", text)


async def chat_command(addresses, text, priority):
    await run_command(addresses, priority, "chat", input=text)


async def run_command(addresses, priority, *words, **how):
    flags = [f"--address={addresses.grpc}", "--max-tokens=2"]
    flags += [] if priority is None else [f"--priority={priority}"]
    result = await asyncio.to_thread(CliRunner().invoke, app, [*words, *flags], catch_exceptions=False, **how)
    assert result.exit_code == 0, result.output


def priorities_run_by(pod):
    """A set that gains the priority of every sequence in each of the pod's steps."""
    seen = set()
    pod.before_step = lambda plan: seen.update(span.sequence.priority for span in plan.spans)
    return seen


@pytest.mark.parametrize(
    "ask", [python_client, openai_completions, openai_chat, vllm, generate_command, chat_command]
)
async def test_a_priority_reaches_both_pods_unless_it_is_out_of_range(cluster, ask):
    prefill, decode, router = await cluster.pair(local_prefill_tokens=0)
    for letter, priority in zip("abc", [None, LOWEST, HIGHEST], strict=True):
        seen = [priorities_run_by(prefill), priorities_run_by(decode)]
        await ask(router.addresses, letter * 100, priority)
        await cluster.idle()
        assert seen == [{priority or 0}] * 2
    for priority in (LOWEST - 1, HIGHEST + 1):
        with pytest.raises(REFUSALS, match=f"priority .*{priority}"):
            await ask(router.addresses, "a", priority)


@pytest.mark.parametrize("ask", [python_client, openai_completions, vllm])
async def test_a_priority_that_is_no_whole_number_is_named(cluster, ask):
    router = await cluster.router(await cluster.pod("decode"))
    for priority in ("high", 1.5, ""):
        with pytest.raises(REFUSALS, match=r"priority (is not valid|must be|should be)"):
            await ask(router.addresses, "a", priority)


@pytest.mark.parametrize("ask", [python_client, openai_completions, openai_chat, vllm, generate_command])
async def test_only_a_lower_priority_takes_the_pages_of_a_running_request(cluster, ask):
    decode = await cluster.pod("decode", kv_cache_tokens=256, draft_tokens=0)
    router, sampling = await cluster.router(decode), Sampling(max_tokens=8, temperature=0, ignore_eos=True)
    answers = []
    for letter, priority, expected in [("a", 1, [0, 1]), ("b", -1, [-1, 0])]:
        gate, steps = decode.hold_at(2), []
        running = asyncio.create_task(router.client.generate([5] * 200, sampling))
        await until(lambda: decode.is_held)
        decode.before_step = lambda plan, steps=steps: steps.extend(s.sequence.priority for s in plan.spans)
        newcomer = asyncio.create_task(ask(router.addresses, letter * 100, priority))
        await until(lambda: len(decode.pod._listeners) == 2)
        gate.set()
        answers.append((await asyncio.gather(running, newcomer))[0].token_ids)
        await cluster.idle()
        assert [value for value, _ in itertools.groupby(steps)] == expected
    assert answers[0] == answers[1]
