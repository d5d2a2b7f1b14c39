"""What the routes that take a body share: admit the request, read it, run it, and send JSON or events."""

import asyncio
import base64
import contextlib
import functools
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import pydantic_core
from aiohttp import web
from aiohttp.typedefs import Handler

from kvrelay_core.api import Chat, Delta, Sampling
from kvrelay_core.errors import InvalidRequestError
from router_service.api.http.drain import IS_STRAGGLER
from router_service.api.http.errors import ERRORS, Problem, describe, json_response
from router_service.api.http.headers import REQUEST_ID
from router_service.api.http.objects import BodyError, JsonObject, Object, named_as
from router_service.api.http.options import GenerationBody
from router_service.request.answer import Answer
from router_service.request.origin import Origin, Refusal
from router_service.request.routed_experts import check_repeats
from router_service.request.served_model import Prompt
from router_service.router import Router

_MAX_QUEUED_BATCHES = 16
_MAX_LOGGED_NAMES = 1000
_BODY_TIMEOUT_S = 60
_MANY_DELTAS = 2000
# The last header stops nginx from collecting the events into larger pieces.
STREAM_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}

# In ASCII, because some clients would take U+2028 or U+0085 for the end of a line.
encode_event = functools.partial(pydantic_core.to_json, ensure_ascii=True)

# Deltas that arrived together, with the number of their prompt in the body's list.
_Batches = AsyncGenerator[tuple[int, list[Delta]], None]
Respond = Callable[[web.Request, Sequence[Answer], Origin], Awaitable[web.StreamResponse]]
B = TypeVar("B", bound=Object)
G = TypeVar("G", bound=GenerationBody)
T = TypeVar("T")

log = logging.getLogger(__name__)


class Writer(Protocol):
    """Writes one request's answers in an API's form, either whole or as events."""

    def whole(self, deltas: Sequence[Sequence[Delta]]) -> JsonObject:
        """`deltas` has one list for each prompt."""

    def event(self, number: int, delta: Delta) -> bytes:
        """The events for a delta of the prompt of that number. There may be none."""

    def last_events(self, problem: Problem | None) -> bytes: ...


@dataclass(frozen=True)
class Translation:
    """A body in the router's terms."""

    body: GenerationBody
    prompts: Sequence[Prompt]
    sampling: Sampling
    names: Mapping[str, str]  # the body's own names for the router's fields, where they differ
    writer: Callable[[Sequence[Answer]], Writer]
    cuts_max_tokens: bool = False


class Endpoints:
    """Makes handlers. `api` labels their requests in the metrics and the log."""

    def __init__(self, router: Router) -> None:
        self.router = router
        self._logged_names: set[str] = set()

    def model_name(self, asked: str | None) -> str:
        """The name that a reply gives the model: the one that was asked for."""
        names = self.router.model.names
        if asked and asked not in names:
            message = f"model {asked[:200]!r} is not served here; {names[0]!r} is"
            raise BodyError("model", message, "model_not_found", 404)
        return asked or names[0]

    def answering(
        self, api: str, kind: type[B], convert: Callable[[B], T], answer: Callable[[T], Awaitable[JsonObject]]
    ) -> Handler:
        """For a route that needs no pod. `convert` may run on another thread."""

        async def handle(request: web.Request) -> web.StreamResponse:
            with self.router.admit(_origin(api, request), is_straggler=request[IS_STRAGGLER]):
                return await _send(request, await answer(await self._read(request, kind, convert)))

        return handle

    def counting(
        self, api: str, kind: type[G], translate: Callable[[G], Translation], head: JsonObject
    ) -> Handler:
        """For a route that counts the tokens of a generating route's prompt."""

        async def count(asked: Translation) -> JsonObject:
            (prompt,) = asked.prompts
            assert isinstance(prompt, Chat)
            with named_as(asked.names, kind.model_fields):
                tokens = await self.router.tokenize(prompt, asked.body.add_special_tokens)
            return head | {"input_tokens": len(tokens)}

        return self.answering(api, kind, translate, count)

    def generating(
        self, api: str, kind: type[G], translate: Callable[[G], Translation], respond: Respond | None = None
    ) -> Handler:
        """`translate` may run on another thread. `respond` takes the place of the translation's writer."""
        router = self.router

        async def handle(request: web.Request) -> web.StreamResponse:
            origin = _origin(api, request)
            with router.admit(origin, is_straggler=request[IS_STRAGGLER]):
                asked = await self._read(request, kind, translate)
                origin.client_id = asked.body.request_id or origin.client_id
                with (
                    router.admission.hold_more(len(asked.prompts) - 1),
                    named_as(asked.names, kind.model_fields),
                ):
                    answers = await _accept(router, asked)
                    request[REQUEST_ID] = answers[0].id
                    if respond:
                        return await respond(request, answers, origin)
                    return await _generate(router, asked, answers, origin, request)

        return handle

    async def _read(self, request: web.Request, kind: type[B], convert: Callable[[B], T]) -> T:
        data, names = await _read_body(request), set[str]()
        result = await self.router.workers.read(data, lambda data: convert(kind.parse(data, names)))
        room = _MAX_LOGGED_NAMES - len(self._logged_names)
        for name in sorted(names - self._logged_names)[:room]:
            self._logged_names.add(name)
            log.info("Passing over a field", extra={"fields": {"name": name, "route": request.path}})
        return result


def routed_experts_field(npy: bytes) -> JsonObject:
    """In vLLM's form, if there are any."""
    return {"routed_experts": base64.b64encode(npy).decode()} if npy else {}


def _origin(api: str, request: web.Request) -> Origin:
    resource = request.match_info.route.resource
    return Origin(
        api,
        request.headers.get("X-Request-Id", ""),
        request_id=request[REQUEST_ID],
        route=f"{request.method} {resource.canonical if resource else ''}",
        headers=request.headers,
        as_refusal=_as_refusal,
    )


def _as_refusal(error: Exception) -> Refusal | None:
    if not isinstance(error, (*ERRORS, web.HTTPClientError)):
        return None
    problem = describe(error)
    return Refusal(problem.status, problem.param)


async def _read_body(request: web.Request) -> bytes:
    """A request counts against --max-requests while its body arrives, so reading has a time limit."""
    try:
        async with asyncio.timeout(_BODY_TIMEOUT_S):
            return await request.read()
    except TimeoutError:
        raise web.HTTPRequestTimeout(text=f"the body did not arrive within {_BODY_TIMEOUT_S} s") from None
    except web.RequestPayloadError as error:
        raise InvalidRequestError(f"the body is not valid JSON: {error}") from None


async def _accept(router: Router, asked: Translation) -> list[Answer]:
    answers = [
        await router.accept(prompt, asked.sampling, cuts_max_tokens=asked.cuts_max_tokens)
        for prompt in asked.prompts
    ]
    check_repeats([len(answer.request.token_ids) for answer in answers], answers[0].request.params)
    for answer in answers:
        answer.batch_id = answers[0].id
    return answers


async def _generate(
    router: Router, asked: Translation, answers: Sequence[Answer], origin: Origin, request: web.Request
) -> web.StreamResponse:
    sampling, writer = asked.sampling, asked.writer(answers)
    async with contextlib.aclosing(_generate_all(router, answers, origin)) as batches:
        if asked.body.stream:
            # In a task of its own, or every token would resume each middleware's coroutine too.
            return await asyncio.create_task(_stream(request, writer, batches))
        deltas: list[list[Delta]] = [[] for _ in answers]
        async for number, batch in batches:
            deltas[number] += batch
    # A reply can be so large that building it here would hold up every stream.
    has_scores = sampling.logprobs is not None or sampling.prompt_logprobs is not None
    has_routes = answers[0].request.params.routed_experts_prompt_start is not None
    is_large = has_scores or has_routes or sum(map(len, deltas)) > _MANY_DELTAS
    return await _send(
        request, await asyncio.to_thread(writer.whole, deltas) if is_large else writer.whole(deltas)
    )


async def _send(request: web.Request, reply: JsonObject) -> web.Response:
    """Writes it at once, so that a drain waits for it."""
    response = json_response(reply)
    with contextlib.suppress(ConnectionError):
        await response.prepare(request)
        await response.write_eof()
    return response


async def _stream(request: web.Request, writer: Writer, batches: _Batches) -> web.StreamResponse:
    """Nothing goes out before the first token, so until then an error still has its status."""
    response, problem = web.StreamResponse(headers=STREAM_HEADERS), None
    with contextlib.suppress(ConnectionError):
        try:
            async for number, deltas in batches:
                if events := b"".join([writer.event(number, delta) for delta in deltas]):
                    if not response.prepared:
                        await response.prepare(request)
                    await response.write(events)
        except ERRORS as error:
            if not response.prepared:
                raise
            problem = describe(error)
        await response.write_eof(writer.last_events(problem))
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
