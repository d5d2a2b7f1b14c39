"""What the router's gRPC services share: parsing, limits, and errors as statuses."""

import contextlib
import time
from collections.abc import AsyncIterator
from typing import TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from kvrelay_core import rpc
from kvrelay_core.errors import (
    DeadlineError,
    GenerationError,
    InvalidRequestError,
    OverloadedError,
    UnavailableError,
)
from router_service.request.monitor import Origin

M = TypeVar("M", bound=Message)

_STATUS_CODES: dict[type[Exception], grpc.StatusCode] = {
    InvalidRequestError: grpc.StatusCode.INVALID_ARGUMENT,
    UnavailableError: grpc.StatusCode.UNAVAILABLE,
    GenerationError: grpc.StatusCode.INTERNAL,
    OverloadedError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    DeadlineError: grpc.StatusCode.DEADLINE_EXCEEDED,
}


def parse(message_type: type[M], data: bytes) -> M:
    """Methods parse their own requests, because gRPC answers a malformed one with UNKNOWN."""
    try:
        return message_type.FromString(data)
    except DecodeError as error:
        raise InvalidRequestError(
            f"the request is malformed, or has text that is not UTF-8: {error}"
        ) from None


def origin_of(context: rpc.Context, api: str, client_id: str = "") -> Origin:
    remaining = context.time_remaining()
    client_id = client_id or metadata_value(context, "x-request-id") or ""
    return Origin(api, client_id, None if remaining is None else time.monotonic() + remaining)


def metadata_value(context: rpc.Context, key: str) -> str | None:
    value = dict(context.invocation_metadata() or ()).get(key)
    return None if value is None else str(value)


@contextlib.asynccontextmanager
async def errors_as_status(context: rpc.Context) -> AsyncIterator[None]:
    try:
        yield
    except tuple(_STATUS_CODES) as error:
        code = next(code for kind, code in _STATUS_CODES.items() if isinstance(error, kind))
        hint = (
            [("grpc-retry-pushback-ms", str(1000 * error.retry_after_s))]
            if isinstance(error, OverloadedError)
            else []
        )
        await rpc.abort(context, code, str(error)[:2000], tuple(hint))  # headers have a size limit
