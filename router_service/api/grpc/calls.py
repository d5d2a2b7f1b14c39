"""What the router's gRPC services share: parsing, limits, and errors as statuses."""

import contextlib
import re
import time
from collections.abc import AsyncIterator
from typing import TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from kvrelay_core import rpc
from kvrelay_core.api import Chat, Sampling
from kvrelay_core.errors import (
    DeadlineError,
    GenerationError,
    InvalidRequestError,
    OverloadedError,
    UnavailableError,
)
from router_service.request.origin import Origin, Refusal

M = TypeVar("M", bound=Message)

_STATUS_CODES: dict[type[Exception], grpc.StatusCode] = {
    InvalidRequestError: grpc.StatusCode.INVALID_ARGUMENT,
    UnavailableError: grpc.StatusCode.UNAVAILABLE,
    GenerationError: grpc.StatusCode.INTERNAL,
    OverloadedError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    DeadlineError: grpc.StatusCode.DEADLINE_EXCEEDED,
}
_FIELDS = {"prompt", *Chat.__annotations__, *Sampling.__annotations__}


def parse(message_type: type[M], data: bytes) -> M:
    """Methods parse their own requests, because gRPC answers a malformed one with UNKNOWN."""
    try:
        return message_type.FromString(data)
    except DecodeError as error:
        raise InvalidRequestError(
            f"the request is malformed, or has text that is not UTF-8: {error}"
        ) from None


def origin_of(context: rpc.Context, api: str, method: str, client_id: str = "") -> Origin:
    remaining = context.time_remaining()
    headers = {key: str(value) for key, value in context.invocation_metadata() or ()}
    return Origin(
        api,
        client_id or headers.get("x-request-id", ""),
        deadline=None if remaining is None else time.monotonic() + remaining,
        route=method,
        headers=headers,
        as_refusal=_as_refusal,
    )


def _as_refusal(error: Exception) -> Refusal | None:
    if not isinstance(error, tuple(_STATUS_CODES)):
        return None
    word = re.split(r"\W", str(error), maxsplit=1)[0]
    return Refusal(_status_code(error).name, word if word in _FIELDS else None)


def _status_code(error: Exception) -> grpc.StatusCode:
    return next(code for kind, code in _STATUS_CODES.items() if isinstance(error, kind))


def metadata_value(context: rpc.Context, key: str) -> str | None:
    value = dict(context.invocation_metadata() or ()).get(key)
    return None if value is None else str(value)


@contextlib.asynccontextmanager
async def errors_as_status(context: rpc.Context) -> AsyncIterator[None]:
    try:
        yield
    except tuple(_STATUS_CODES) as error:
        hint = (
            [("grpc-retry-pushback-ms", str(1000 * error.retry_after_s))]
            if isinstance(error, OverloadedError)
            else []
        )
        await rpc.abort(context, _status_code(error), str(error)[:2000], tuple(hint))  # headers have a limit
