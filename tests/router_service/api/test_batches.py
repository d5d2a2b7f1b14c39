"""Tokens that arrive together are written together, and every client still reads them one by one."""

import itertools
import json

import pytest

from kvrelay import Sampling
from kvrelay_core import rpc
from kvrelay_core.api import Delta, ToolCall
from kvrelay_core.wire import from_proto
from kvrelay_protos.v1 import inference_pb2, inference_pb2_grpc
from router_service.api.openai.bodies import ChatBody, CompletionBody
from router_service.api.openai.replies import Replies
from router_service.request.answer import Answer
from support.chats import HELLO, served

OPTIONS = {"max_tokens": 12, "n": 4, "seed": 1, "ignore_eos": True}  # a step brings a token of each choice


async def test_only_a_caller_that_accepts_batches_gets_them(cluster):
    router = await cluster.router(await cluster.pod("decode"))
    async with rpc.Dialer().open(router.addresses.grpc) as channel:

        async def responses(**fields):
            request = inference_pb2.GenerateRequest(text="A", sampling=OPTIONS, **fields)
            return [each async for each in inference_pb2_grpc.InferenceStub(channel).Generate(request)]

        singles, batches = await responses(), await responses(accepts_batches=True)
    assert [(len(each.token_ids), len(each.following)) for each in singles] == [(1, 0)] * 48
    assert len(batches) < 24

    def by_choice(deltas):
        assert deltas[-1].usage.completion_tokens == 48
        return [(each.index, each.token_ids, each.text) for each in sorted(deltas, key=lambda d: d.index)]

    expected = by_choice([from_proto(Delta, each) for each in singles])
    unpacked = [from_proto(Delta, each) for batch in batches for each in (batch, *batch.following)]
    assert by_choice(unpacked) == expected
    assert by_choice([delta async for delta in router.client.stream("A", Sampling(**OPTIONS))]) == expected


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        (ChatBody, {"messages": HELLO}),
        (ChatBody, {"messages": HELLO, "stream_options": {"include_usage": True}}),
        (ChatBody, {"messages": HELLO, "return_token_ids": True}),
        (CompletionBody, {"prompt": ["A", "B"], "echo": True}),
    ],
)
def test_an_event_from_a_pattern_is_the_one_that_is_built_in_full(tiny, kind, fields):
    model, body = served(tiny), kind.parse(json.dumps(fields | {"stream": True, "n": 2}).encode())
    request = model.prepare("A", Sampling(n=2), 100)
    answers = [Answer("id", request, model.tokenizer.token_bytes) for _ in fields.get("prompt", "A")]
    quick, full = (Replies(body, answers, "model", model.tokenizer) for _ in range(2))
    full._head, full._has_patterns = quick._head, False
    texts = ["a", "", "\0", '"\\\n', "\u2028é😀"]
    calls = [(), (ToolCall(id="call", name="f"),)]
    cases = itertools.product(calls, texts, texts, range(len(answers)), range(2))
    for token_id, (tool_calls, text, reasoning, number, index) in enumerate(cases):
        delta = Delta(
            index=index, text=text, reasoning=reasoning, tool_calls=tool_calls, token_ids=(token_id,)
        )
        assert quick.event(number, delta) == full.event(number, delta)
    assert bool(quick._patterns) != body.return_token_ids
