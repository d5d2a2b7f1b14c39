"""Whatever comes from outside ends in a result or a clear error, and what follows it still works."""

import json
from types import SimpleNamespace

import aiohttp
import numpy as np
import pytest
import torch
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrelay_core.wire import to_proto
from kvrelay_kernels.lane import Lane, LaneError, RowFormat
from kvrelay_protos.v1 import pod_pb2
from kvtransfer.inline import InlineTransport
from kvtransfer.messages import Frame, LeaseStart
from kvtransfer.receiver import Transfer
from kvtransfer.shard import Shard, Shards
from kvtransfer.transport import TransferError
from pod_engine.cache.group import Region
from pod_engine.scheduler.plan import Reserved
from support.chats import CHAT, TEXT
from support.cluster import Cluster
from support.engine import load
from support.tables import ask, random_rows, row_ids, write_table

SLOTS = np.arange(16, 22, dtype=np.int32)


def mutated(data, edits):
    for at, length, new in edits:
        at %= len(data) + 1
        data = data[:at] + new + data[at + length :]
    return data


EDITS = st.lists(st.tuples(st.integers(0, 10**6), st.integers(0, 3), st.binary(max_size=3)), max_size=3)


@pytest.fixture(scope="module")
def model(hybrid):
    return load(hybrid, kv_cache_tokens=64, state_cache_mib=1)


@settings(max_examples=400)
@given(data=st.data())
async def test_frames_write_only_their_own_slots_and_only_what_was_sealed(model, data):
    context, pool = model.runner.context, model.runner.context.pools[0]
    size, state = pool.shape.slot_bytes, b"\x01" * context.states[1].nbytes
    sound = [Frame(0, data=b"\x01" * 4 * size), Frame(4, data=b"\x01" * 2 * size), Frame(0, 1, data=state)]
    odd = st.builds(
        Frame,
        start=st.integers(-1, 7),
        group=st.integers(-1, 2),
        offset=st.sampled_from([0, 0, -1, 5]),
        data=st.sampled_from([0, 5, size, 3 * size, 7 * size, len(state), len(state) + 1]).map(
            b"\x01".__mul__
        ),
    )
    frames = [data.draw(st.just(frame) | odd) for frame in sound] + data.draw(st.lists(odd, max_size=1))
    messages = [
        mutated(to_proto(pod_pb2.Frame, frame.sealed()).SerializeToString(), data.draw(st.just([]) | EDITS))
        for frame in frames
    ]

    class Call(SimpleNamespace):
        async def __aiter__(self):
            for message in messages:
                try:
                    yield pod_pb2.Frame.FromString(message)
                except DecodeError:
                    yield None

    for buffer in (pool.storage, pool.entries, context.states):
        buffer.zero_()
    transfer = Transfer(
        InlineTransport(Shards(Shard(model.stores, context.device))),
        Reserved((Region(0, 0, SLOTS), Region(1, 0, np.ones(1, np.int32))), 0),
        LeaseStart("id", None, tuple(range(7)), (0, 0), 0),
        lookback=1,
    )
    try:
        await transfer.run(lambda *_, **__: Call(cancel=list), print)
    except TransferError:
        assert not transfer.is_whole
    else:
        assert context.states[1].numpy().tobytes() == state
    written = pool.read(np.arange(80, dtype=np.int32)).view(torch.uint8)
    expected = torch.zeros_like(written)
    expected[SLOTS[: transfer.num_received]] = 1
    assert torch.equal(written, expected)
    assert not context.states[[0, 2]].any()


@pytest.fixture(scope="module")
def lane(tmp_path_factory):
    rows = random_rows(RowFormat.FLOAT16, 128, 8)
    table = write_table(
        tmp_path_factory.mktemp("table"), RowFormat.FLOAT16, rows, 8, 50, [3, -5, 7], [61, 67]
    )
    lane = Lane([table], eos=1, vocab_size=50, max_tokens=8, max_sequences=3, cache_bytes=4096)
    lane.rows = rows
    return lane


NUMBERS = st.integers(-1, 9) | st.integers(-(2**31), 2**31 - 1)


@settings(max_examples=500)
@given(data=st.data())
def test_any_bytes_in_the_lanes_request_buffer_get_an_answer(lane, data):
    parts = {name: lane.shared_memory()[start:end] for name, (start, end) in lane.layout(0).items()}
    sound = {"sizes": [8, 3], "token_ids": [2] * 8, "query_starts": [0, 1, 5, 8], "context": [1] * 6}
    for name, values in sound.items():
        parts[name].view(np.int32)[:] = [
            data.draw(st.just(value) | st.just(value) | NUMBERS) for value in values
        ]
    lane.expect()
    parts["requested"].view(np.int64)[0] += 1  # as a GPU does
    try:
        lane.wait(0)
    except LaneError as error:
        refusal = str(error)
    else:
        refusal = "malformed"
        assert all(0 <= token < 8 for token in lane.faults(0))
    assert "malformed" in refusal
    assert (ask(lane, [([4, 5, 6], 0, 3)]) == lane.rows[row_ids(lane.tables[0], [4, 5, 6], 1)]).all()


@pytest.fixture(scope="module")
async def server(tiny):
    async with Cluster(tiny) as cluster, aiohttp.ClientSession() as session:
        router = await cluster.router(await cluster.pod("decode", kv_cache_tokens=512))
        yield session, f"http://{router.addresses.http}"
        await cluster.idle()


SCHEMA = {"type": "object", "properties": {"a": {"type": "integer", "minimum": 1}}, "required": ["a"]}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
COMMON = {
    "max_tokens": 2,
    "temperature": 1,
    "top_k": 5,
    "n": 1,
    "seed": 1,
    "stop": ["a"],
    "logit_bias": {"5": 1},
}
BODIES = [
    (
        TEXT,
        COMMON | {"prompt": [[5, 6]], "echo": True, "logprobs": 1, "guided_regex": "a+", "cache_salt": "s"},
    ),
    (
        CHAT,
        COMMON | {"messages": [{"role": "user", "content": [{"type": "text", "text": "a"}]}], "stream": True},
    ),
    (
        CHAT,
        {
            "messages": [{"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "content": "a"}],
            "tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA, "strict": True}}],
            "response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}},
            "chat_template_kwargs": {"a": 1},
            "max_tokens": 2,
        },
    ),
]
WORDS = st.sampled_from(
    ["type", "$ref", "#", "anyOf", "enum", "pattern", "items", "role", "\ud800", "\0", ""]
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=5,
)


def with_one_part_replaced(value, data):
    if not isinstance(value, dict | list) or not value or not data.draw(st.integers(0, 6)):
        return data.draw(JSON)
    copy, key = (
        value.copy(),
        data.draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value)))),
    )
    copy[key] = with_one_part_replaced(value[key], data)
    return copy


@settings(max_examples=1200)
@given(data=st.data())
async def test_any_http_body_gets_an_answer_or_a_clear_refusal(server, data):
    (session, url), (path, body) = server, data.draw(st.sampled_from(BODIES))
    text = mutated(
        json.dumps(with_one_part_replaced(body, data)).encode(), data.draw(st.just([]) | st.just([]) | EDITS)
    )
    async with session.post(url + path, data=text) as reply:
        answer = await reply.text()
    assert reply.status in (200, 400, 404), answer
    assert reply.status == 200 or json.loads(answer)["error"]["message"]

    assert "server_error" not in answer
