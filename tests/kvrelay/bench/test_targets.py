import itertools
import json
import socket
from types import SimpleNamespace

import grpc
import pytest
from aiohttp import web

from kvrelay.bench import targets
from kvrelay.bench.targets import Record, over_grpc, over_http
from kvrelay_core import http
from kvrelay_core.errors import SetupError


@pytest.mark.parametrize(
    ("texts", "num_tokens", "arrivals"),
    [
        (["", "a", "b"], 2, [1, 2]),
        (["", "a", "b", ""], 2, [1, 2]),
        (["", "", "é"], 2, [1, 2]),
        (["", "é"], 2, [0, 1]),
        (["", "é", ""], 2, [0, 1]),
        (["", ""], 0, [0]),
    ],
)
async def test_an_empty_opening_message_is_a_token_only_if_the_count_has_room(
    monkeypatch, texts, num_tokens, arrivals
):
    events = [{"choices": [{"text": text}]} for text in texts]
    events[-1]["choices"][0]["finish_reason"] = "length"
    events.append({"usage": {"prompt_tokens": 7, "completion_tokens": num_tokens}})

    async def complete(request):
        return web.Response(text="".join(f"data: {json.dumps(event)}\n\n" for event in events))

    monkeypatch.setattr(targets, "time", SimpleNamespace(perf_counter=itertools.count().__next__))
    app = web.Application()
    app.add_routes([web.post("/v1/completions", complete)])
    async with http.listen(app, "127.0.0.1", 0) as address, over_http(address, "m") as target:
        await target.complete("A", 2, record := Record())
    assert (record.error, record.arrivals) == (None, arrivals)


@pytest.mark.parametrize(
    ("connect", "lookup_error", "request_error"),
    [(over_http, "no answer in 0.01 s", "(--timeout)"), (over_grpc, "no answer from", "DEADLINE_EXCEEDED")],
)
async def test_a_server_that_never_answers_is_given_up_on(monkeypatch, connect, lookup_error, request_error):
    monkeypatch.setattr(targets, "_LOOKUP_TIMEOUT_S", 0.01)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        async with connect(address) as target:
            with pytest.raises(SetupError, match=lookup_error):
                await target.model()
        async with connect(address, timeout_s=0.01) as target:
            await target.complete("A", 1, record := Record())
    assert request_error in record.error


async def test_a_password_is_sent_but_is_in_no_error():
    seen = []

    async def models(request):
        seen.append(request.headers["Authorization"])
        raise web.HTTPUnauthorized

    app = web.Application()
    app.add_routes([web.get("/v1/models", models)])
    async with http.listen(app, "127.0.0.1", 0) as address, over_http(f"me:secret%21@{address}") as target:
        with pytest.raises(SetupError, match="401") as caught:
            await target.model()
    assert seen == ["Basic bWU6c2VjcmV0IQ=="]
    assert "secret" not in str(caught.value)


async def test_a_url_that_is_a_grpc_port_points_to_address():
    server = grpc.aio.server()
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    try:
        async with over_http(f"127.0.0.1:{port}") as target:
            with pytest.raises(SetupError, match="--address"):
                await target.model()
            await target.complete("A", 1, record := Record())
    finally:
        await server.stop(None)
    assert "--address" in record.error
