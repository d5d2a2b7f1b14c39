"""The /v1 routes: reads a body, runs its prompts through the router, and sends JSON or server-sent events."""

import asyncio
import contextlib
import functools
import time
from collections.abc import AsyncGenerator, Sequence
from dataclasses import replace

import pydantic_core
from aiohttp import web
from aiohttp.typedefs import Handler

from kvrelay_core.api import Delta
from kvrelay_core.errors import (
    ContextLengthError,
    GenerationError,
    InvalidRequestError,
    OverloadedError,
    UnavailableError,
)
from router_service.api.http.drain import IS_STRAGGLER
from router_service.api.openai import requests
from router_service.api.openai.bodies import BodyError, ChatBody, CompletionBody, JsonObject
from router_service.api.openai.replies import Replies, as_event
from router_service.request.answer import Answer
from router_service.request.monitor import Origin
from router_service.router import Router

_ERRORS = (InvalidRequestError, UnavailableError, GenerationError, OverloadedError)
_MAX_QUEUED_BATCHES = 16
_BODY_TIMEOUT_S = 60
# The last header stops nginx from collecting the events into larger pieces.
_STREAM_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}

# Deltas that arrived together, with the number of their prompt in the body's list.
_Batches = AsyncGenerator[tuple[int, list[Delta]], None]


class _UnknownModelError(BodyError):
    pass


def routes(router: Router) -> list[web.RouteDef]:
    started = int(time.time())

    def card() -> JsonObject:
        info = router.model_info()
        return {
            "id": info.name,
            "object": "model",
            "created": started,
            "owned_by": "kvrelay",
            "max_model_len": info.context_length,
        }

    async def models(request: web.Request) -> web.Response:
        return _json({"object": "list", "data": [card()]})

    async def model(request: web.Request) -> web.Response:
        _check_model(router, request.match_info["name"])
        return _json(card())

    return [
        web.get("/v1/models", models),
        web.get("/v1/models/{name:.+}", model),
        web.post("/v1/completions", functools.partial(_complete, router, CompletionBody)),
        web.post("/v1/chat/completions", functools.partial(_complete, router, ChatBody)),
    ]


@web.middleware
async def shape_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Gives every error OpenAI's shape, aiohttp's own included."""
    try:
        return await handler(request)
    except (*_ERRORS, web.HTTPClientError) as error:
        status, body = _describe(error)
        response = _json(body, status)
        if isinstance(error, OverloadedError):
            response.headers["Retry-After"] = str(error.retry_after_s)
        for name in ("Allow", "WWW-Authenticate"):
            if isinstance(error, web.HTTPClientError) and name in error.headers:
                response.headers[name] = error.headers[name]
        return response


async def _complete(
    router: Router, kind: type[ChatBody | CompletionBody], request: web.Request
) -> web.StreamResponse:
    origin = Origin("openai", request.headers.get("X-Request-Id", ""))
    with router.admit(origin, is_straggler=request[IS_STRAGGLER]), contextlib.ExitStack() as places:
        with router.monitor.refusals(origin):
            body: ChatBody | CompletionBody = await router.workers.read(await _read_body(request), kind.parse)
            if isinstance(body, CompletionBody):
                places.enter_context(router.admission.hold_more(requests.num_prompts(body) - 1))
        return await _answer(
            router, body, replace(origin, client_id=body.request_id or origin.client_id), request
        )


async def _answer(
    router: Router, body: ChatBody | CompletionBody, origin: Origin, request: web.Request
) -> web.StreamResponse:
    with router.monitor.refusals(origin):
        _check_model(router, body.model)
        sampling = requests.sampling(body)
        with requests.in_its_words(body):
            answers = [
                await router.accept(prompt, sampling) for prompt in requests.prompts(body, router.model)
            ]
    for answer in answers:
        answer.batch_id = answers[0].id
    replies = Replies(body, answers, router.model_info().name, router.model.tokenizer)
    headers = {"X-Request-Id": answers[0].id}

    async with contextlib.aclosing(_generate_all(router, answers, origin)) as batches:
        if body.stream:
            # In a task of its own, or every token would resume each middleware's coroutine too.
            return await asyncio.create_task(_stream(request, headers, replies, batches))
        deltas: list[list[Delta]] = [[] for _ in answers]
        async for number, batch in batches:
            deltas[number] += batch
    # Log-probabilities can make a reply so large that building it here would hold up every stream.
    is_large = sampling.logprobs is not None or sampling.prompt_logprobs is not None
    response = _json(await asyncio.to_thread(replies.whole, deltas) if is_large else replies.whole(deltas))
    response.headers.update(headers)
    with contextlib.suppress(ConnectionError):  # written here, so that a drain waits for it
        await response.prepare(request)
        await response.write_eof()
    return response


async def _stream(
    request: web.Request,
    headers: dict[str, str],
    replies: Replies,
    batches: _Batches,
) -> web.StreamResponse:
    """Nothing goes out before the first token, so until then an error still has its status."""
    response = web.StreamResponse(headers=_STREAM_HEADERS | headers)
    with contextlib.suppress(ConnectionError):
        try:
            async for number, deltas in batches:
                if events := b"".join([replies.event(number, delta) for delta in deltas]):
                    if not response.prepared:
                        await response.prepare(request)
                    await response.write(events)
            closing = replies.closing_chunks()
        except _ERRORS as error:
            if not response.prepared:
                raise
            closing = [_describe(error)[1]]
        await response.write_eof(b"".join(map(as_event, closing)) + b"data: [DONE]\n\n")
    return response


async def _generate_all(router: Router, answers: Sequence[Answer], origin: Origin) -> _Batches:
    """One prompt's error ends them all."""
    if len(answers) == 1:  # the usual case is spared a task and a queue
        async with contextlib.aclosing(router.generate_batches(answers[0], origin)) as batches:
            async for deltas in batches:
                yield 0, deltas
        return
    arrived: asyncio.Queue[tuple[int, list[Delta]] | Exception] = asyncio.Queue(_MAX_QUEUED_BATCHES)

    async def run(number: int, answer: Answer) -> None:
        try:
            async with contextlib.aclosing(router.generate_batches(answer, origin)) as batches:
                async for deltas in batches:
                    await arrived.put((number, deltas))
        except Exception as error:
            await arrived.put(error)

    tasks, num_open = [asyncio.create_task(run(*each)) for each in enumerate(answers)], len(answers)
    try:
        while num_open:
            if isinstance(item := await arrived.get(), Exception):
                raise item
            number, deltas = item
            num_open -= deltas[-1].usage is not None
            yield number, deltas
    finally:
        for task in tasks:
            task.cancel()


async def _read_body(request: web.Request) -> bytes:
    """A request counts against --max-requests while its body arrives, so reading has a time limit."""
    try:
        async with asyncio.timeout(_BODY_TIMEOUT_S):
            return await request.read()
    except TimeoutError:
        raise web.HTTPRequestTimeout(text=f"the body did not arrive within {_BODY_TIMEOUT_S} s") from None
    except web.RequestPayloadError as error:
        raise InvalidRequestError(f"the body is not valid JSON: {error}") from None


def _check_model(router: Router, name: str | None) -> None:
    if name not in (None, "", served := router.model.info.name):
        raise _UnknownModelError("model", f"model {str(name)[:200]!r} is not served here; {served!r} is")


def _describe(error: Exception) -> tuple[int, JsonObject]:
    message, code = str(error), None
    if isinstance(error, web.HTTPClientError):
        status, message = error.status, str(error.text)
        code = "invalid_api_key" if status == 401 else None
    elif isinstance(error, OverloadedError):
        status, code = 429, "rate_limit_exceeded"
    elif isinstance(error, _UnknownModelError):
        status, code = 404, "model_not_found"
    elif isinstance(error, InvalidRequestError):
        status = 400
        code = "context_length_exceeded" if isinstance(error.__cause__, ContextLengthError) else None
    else:
        status = 503 if isinstance(error, UnavailableError) else 500
    kind = (
        "rate_limit_error" if status == 429 else "invalid_request_error" if status < 500 else "server_error"
    )
    param = getattr(error, "param", None) or None
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


def _json(value: JsonObject, status: int = 200) -> web.Response:
    return web.Response(body=pydantic_core.to_json(value), status=status, content_type="application/json")
