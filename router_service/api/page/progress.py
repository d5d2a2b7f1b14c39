"""Streams an answer to the live page with its timeline, from before it has a pod.

So the page has a request's trace however the request ends, and a proxy never sees the stream idle.
"""

import asyncio
import contextlib
import time
from collections.abc import Sequence
from dataclasses import asdict

from aiohttp import web

from kvrelay_core.api import Delta
from kvrelay_core.errors import InvalidRequestError
from kvrelay_core.request import Phase
from router_service.api.http.endpoints import STREAM_HEADERS, encode_event
from router_service.api.http.errors import ERRORS
from router_service.api.http.objects import JsonObject
from router_service.request.answer import Answer
from router_service.request.origin import Origin
from router_service.router import Router

_PERIOD_S = 0.05


async def stream_progress(
    router: Router, request: web.Request, answers: Sequence[Answer], origin: Origin
) -> web.StreamResponse:
    answer, unsent, num_sent_phases = answers[0], list[Delta](), 0
    if len(answers) > 1 or answer.request.params.n > 1:
        raise InvalidRequestError("prompt must be one prompt with one choice on the live page")
    origin.wants_timeline = True

    async def run() -> str | None:
        try:
            async with contextlib.aclosing(router.generate_batches(answer, origin)) as batches:
                async for deltas in batches:
                    unsent.extend(deltas)
        except ERRORS as error:
            return str(error)
        return None

    response, running, is_last = web.StreamResponse(headers=STREAM_HEADERS), asyncio.create_task(run()), False
    try:
        with contextlib.suppress(ConnectionError):
            await response.prepare(request)
            while not is_last:
                await asyncio.wait([running], timeout=_PERIOD_S)
                event = _event(answer, origin, unsent, answer.timeline.ended[num_sent_phases:])
                unsent.clear()
                num_sent_phases = len(answer.timeline.ended)
                if is_last := running.done():
                    event |= {"error": running.result(), "finish_reason": answer.finish_reasons.get(0)}
                await response.write(b"data: %b\n\n" % encode_event(event))
            await response.write_eof()
    finally:
        running.cancel()
    return response


def _event(answer: Answer, origin: Origin, deltas: list[Delta], ended: list[Phase]) -> JsonObject:
    """The text and the ended phases are those since the last event. Times are since the arrival."""
    return {
        "text": "".join(delta.text for delta in deltas),
        "reasoning": "".join(delta.reasoning for delta in deltas),
        "ended": [asdict(phase.shifted(-origin.arrival)) for phase in ended],
        "open": [asdict(phase.shifted(-origin.arrival)) for phase in answer.timeline.open()],
        "now_s": time.monotonic() - origin.arrival,
        "first_token_s": origin.first_token_s,
        "trace_id": origin.trace_id,
        **asdict(answer.usage()),
        **asdict(answer.trace()),
    }
