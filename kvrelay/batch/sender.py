"""Sends a batch's requests over HTTP, and tells a request's own failure from the server's."""

import asyncio
import contextlib
import email.utils
import io
import json
import ssl
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any

import aiohttp

from kvrelay.batch.entries import Failure, Request
from kvrelay.batch.results import Response
from kvrelay.cli.login import authorization, split_login
from kvrelay_core.errors import SetupError

_CONNECT_TIMEOUT_S = 10
_RETRY_S = 1.0  # if the server doesn't say
_LEAST_RETRY_S = 0.05
_AWAY = (HTTPStatus.BAD_GATEWAY, HTTPStatus.SERVICE_UNAVAILABLE)

Outcome = tuple[Response | None, Failure | None]


@dataclass(frozen=True)
class Server:
    url: str
    api_key: str | None
    tls_ca: Path | None
    timeout_s: float
    retry_s: float


class Sender:
    def __init__(self, session: aiohttp.ClientSession, url: str, server: Server) -> None:
        self._session = session
        self._url = url
        self._server = server
        self.num_waiting = 0  # requests that will be tried again

    async def check(self) -> None:
        """Raise unless the server is there and takes the key."""
        try:
            async with asyncio.timeout(_CONNECT_TIMEOUT_S):
                response, _ = await self._call("GET", "/v1/models")
        except (aiohttp.ClientError, TimeoutError) as error:
            raise self._gone(_reason(error)) from None
        if response.status_code != HTTPStatus.OK:
            raise self._gone(f"/v1/models gave HTTP {response.status_code}")

    async def send(self, request: Request) -> Outcome:
        """Wait for a busy server as long as it takes. Raise if it stays away for --retry-seconds."""
        away_since = None
        while True:
            try:
                async with asyncio.timeout(self._server.timeout_s):
                    response, delay_s = await self._call("POST", request.route, request.body)
            except aiohttp.ClientError as error:
                away_since, delay_s = away_since or time.monotonic(), _RETRY_S
                if time.monotonic() - away_since >= self._server.retry_s:
                    await self.check()  # if the server is there, only this request fails
                    return None, Failure("connection_error", _reason(error))
            except TimeoutError:
                await self.check()
                return None, Failure(
                    "request_timeout", f"no answer in {self._server.timeout_s} s (--timeout)"
                )
            else:
                failure = _failure(response)
                if response.status_code == HTTPStatus.TOO_MANY_REQUESTS:
                    away_since = None
                elif failure and response.status_code in _AWAY:
                    away_since = away_since or time.monotonic()
                    if time.monotonic() - away_since >= self._server.retry_s:
                        raise self._gone(f"HTTP {response.status_code}: {failure.message}")
                else:
                    return response, failure
            self.num_waiting += 1
            await asyncio.sleep(delay_s)
            self.num_waiting -= 1

    async def _call(self, method: str, route: str, body: str | None = None) -> tuple[Response, float]:
        """The reply, and the seconds that it asks to wait before another try."""
        data = body and aiohttp.BytesIOPayload(io.BytesIO(body.encode()), content_type="application/json")
        async with self._session.request(
            method, self._url + route, data=data, allow_redirects=False
        ) as reply:
            text = await reply.text(errors="replace")
        if reply.status == HTTPStatus.UNAUTHORIZED:
            raise SetupError("the router's API key is missing or wrong (--api-key)")
        response = Response(reply.status, reply.headers.get("X-Request-Id", ""), _json_or_text(text))
        return response, max(_LEAST_RETRY_S, _retry_after_s(reply.headers.get("Retry-After", "")))

    def _gone(self, reason: str) -> SetupError:
        return SetupError(f"no answer from a router's HTTP port at {self._url} (--url): {reason}")


@contextlib.asynccontextmanager
async def connect(server: Server) -> AsyncIterator[Sender]:
    url, login = split_login(server.url)
    scheme = "" if "://" in url else "https://" if server.tls_ca else "http://"
    if server.tls_ca and url.startswith("http://"):
        raise SetupError(f"--tls-ca is for an https:// address, and --url is {url}")
    headers = authorization(login, server.api_key)
    try:
        tls: ssl.SSLContext | bool = (
            ssl.create_default_context(cafile=server.tls_ca) if server.tls_ca else True
        )
    except ssl.SSLError:
        raise SetupError(f"{server.tls_ca} (--tls-ca) has no certificate in PEM form") from None
    # A connection for each request: a server may close an idle one just as it is used again.
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=True, ssl=tls),
        timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT_S),
        headers=headers,
    ) as session:
        yield Sender(session, (scheme + url).rstrip("/").removesuffix("/v1"), server)


def _failure(response: Response) -> Failure | None:
    """OpenAI's and Anthropic's errors both have `error.message`. A proxy's may be any text."""
    match response.status_code, response.body:
        case HTTPStatus.OK, dict():
            return None
        case _, {"error": {"message": str(message)} as error}:
            return Failure(str(error.get("code") or error.get("type")), message, error.get("param"))
    return Failure("unexpected_reply", f"the reply is not the API's: {str(response.body)[:200]}")


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _retry_after_s(header: str) -> float:
    if header.isdecimal():
        return float(header)
    date = email.utils.parsedate_tz(header)
    return email.utils.mktime_tz(date) - time.time() if date else _RETRY_S


def _reason(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return f"nothing came in {_CONNECT_TIMEOUT_S} s"
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return f"its certificate is not trusted (--tls-ca): {error.certificate_error}"
    if isinstance(error, aiohttp.ClientConnectorError):
        if isinstance(error.os_error, ConnectionRefusedError):
            return "the connection was refused"
        return str(error.os_error)
    if isinstance(error, aiohttp.InvalidURL | aiohttp.NonHttpUrlClientError):
        return "that is not an HTTP address"
    if isinstance(error, aiohttp.ClientResponseError):
        return "the answer is not HTTP; this may be the gRPC port, or need https://"
    return f"the connection broke: {error}"
