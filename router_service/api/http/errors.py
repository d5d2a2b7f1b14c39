"""Gives every error its status, and the shape that the caller's API has for one."""

from collections.abc import Callable
from dataclasses import dataclass, field

import pydantic_core
from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from kvrelay_core.errors import GenerationError, InvalidRequestError, OverloadedError, UnavailableError
from router_service.api.http.objects import BodyError, JsonObject

ERRORS = (InvalidRequestError, UnavailableError, GenerationError, OverloadedError)


@dataclass(frozen=True)
class Problem:
    status: int
    message: str
    param: str | None = None
    code: str | None = None
    headers: dict[str, str] = field(default_factory=dict)


def describe(error: Exception) -> Problem:
    match error:
        case web.HTTPClientError():
            headers = {
                name: error.headers[name] for name in ("Allow", "WWW-Authenticate") if name in error.headers
            }
            code = "invalid_api_key" if error.status == 401 else None
            return Problem(error.status, str(error.text), code=code, headers=headers)
        case OverloadedError():
            headers = {"Retry-After": str(error.retry_after_s)}
            return Problem(429, str(error), code="rate_limit_exceeded", headers=headers)
        case BodyError():
            return Problem(error.status, str(error), error.param or None, error.code)
        case InvalidRequestError():
            return Problem(400, str(error))
    return Problem(503 if isinstance(error, UnavailableError) else 500, str(error))


def shape_errors(write: Callable[[web.Request, Problem], JsonObject]) -> Middleware:
    """It covers aiohttp's own errors too."""

    @web.middleware
    async def shape(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            return await handler(request)
        except (*ERRORS, web.HTTPClientError) as error:
            problem = describe(error)
            response = json_response(write(request, problem), problem.status)
            response.headers.update(problem.headers)
            return response

    return shape


def json_response(value: JsonObject, status: int = 200) -> web.Response:
    return web.Response(body=pydantic_core.to_json(value), status=status, content_type="application/json")
