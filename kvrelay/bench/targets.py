"""The servers that can be driven: any OpenAI-compatible URL, or a kvrelay router over gRPC."""

import contextlib
import json
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import aiohttp
from aiohttp.http import HttpProcessingError

from kvrelay.cli.login import authorization, split_login
from kvrelay.client import AsyncClient, RequestError
from kvrelay_core.api import Sampling
from kvrelay_core.errors import SetupError

TIMEOUT_S = 3600  # for one request
_MAX_EVENT_BYTES = 1 << 28  # a last event may have the routed experts of a long prompt
_LOOKUP_TIMEOUT_S = 10
_HTTP_ERRORS = (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError, AttributeError)


@dataclass
class Record:
    """One request, filled in as it runs. Times are from time.perf_counter."""

    sent: float = field(default_factory=time.perf_counter)
    arrivals: list[float] = field(default_factory=list)  # of each message that brought tokens
    prompt_tokens: int = 0  # these two are the server's own counts
    output_tokens: int = 0
    text: str = ""
    error: str | None = None


class Target(Protocol):
    async def model(self) -> str: ...

    async def complete(self, prompt: str, max_tokens: int, record: Record) -> None:
        """Greedily, and past any EOS. A failure goes into the record."""


class Http:
    def __init__(
        self, session: aiohttp.ClientSession, url: str, model: str | None, extra: dict[str, Any]
    ) -> None:
        self._session = session
        self._url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1") + "/v1"
        self._model = model
        self._extra = extra

    async def model(self) -> str:
        if self._model is None:
            url, timeout = f"{self._url}/models", aiohttp.ClientTimeout(total=_LOOKUP_TIMEOUT_S)
            try:
                async with self._session.get(url, raise_for_status=True, timeout=timeout) as response:
                    self._model = str((await response.json())["data"][0]["id"])
            except _HTTP_ERRORS as error:
                reason = _reason(error, f"no answer in {_LOOKUP_TIMEOUT_S} s")
                raise SetupError(f"no list of models from {url} (--url): {reason}") from None
        return self._model

    async def complete(self, prompt: str, max_tokens: int, record: Record) -> None:
        body: dict[str, Any] = {
            "model": self._model,
            "prompt": prompt,
            "max_tokens": max_tokens,
            "temperature": 0,
        }
        body |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}} | self._extra
        body = {name: value for name, value in body.items() if value is not None}
        try:
            async with self._session.post(f"{self._url}/completions", json=body) as response:
                if response.status != 200:
                    record.error = f"HTTP {response.status}: {(await response.text(errors='replace'))[:300]}"
                else:
                    await _read_events(response, record)
        except _HTTP_ERRORS as error:
            record.error = _reason(error, f"not finished in {self._session.timeout.total} s (--timeout)")


def _reason(error: Exception, if_late: str) -> str:
    if isinstance(error, TimeoutError) and not isinstance(error, aiohttp.ClientError):
        return if_late
    if isinstance(error, aiohttp.ClientResponseError) and isinstance(error.__cause__, HttpProcessingError):
        return "the answer isn't HTTP/1; if this is a router's gRPC port, give it as --address"
    return f"{type(error).__name__}: {error}"


async def _read_events(response: aiohttp.ClientResponse, record: Record) -> None:
    finished, usage = False, None
    has_text: list[bool] = []  # for each arrival
    while line := await response.content.readline(max_line_length=_MAX_EVENT_BYTES):
        if not line.startswith(b"data:") or (data := line[5:].strip()) == b"[DONE]":
            continue
        now, event = time.perf_counter(), json.loads(data)
        if event.get("error"):
            record.error = json.dumps(event["error"])[:300]
            return
        usage = event.get("usage") or usage
        for choice in event.get("choices") or ():
            finished = bool(choice.get("finish_reason"))
            has_text.append(bool(choice.get("text")))
            record.text += choice.get("text") or ""
            record.arrivals.append(now)
    if not finished:
        record.error = "the stream ended with no finish reason"
    elif usage is None:
        record.error = "the stream had no usage, so its tokens can't be counted"
    elif any(type(usage.get(name)) is not int for name in ("prompt_tokens", "completion_tokens")):
        record.error = f"the stream's usage lacks a token count: {json.dumps(usage)[:300]}"
    else:
        record.prompt_tokens, record.output_tokens = usage["prompt_tokens"], usage["completion_tokens"]
        # Some servers open, or give the finish reason, in a message with no token. But a token too may
        # have no text, as half of a character has none, so only the count can tell them apart.
        if not has_text[-1] and 1 < len(record.arrivals) != record.output_tokens:
            record.arrivals.pop()
        while len(record.arrivals) > max(1, record.output_tokens) and not has_text.pop(0):
            record.arrivals.pop(0)


class Grpc:
    def __init__(self, client: AsyncClient, address: str, timeout_s: float) -> None:
        self._client = client
        self._address = address
        self._timeout_s = timeout_s

    async def model(self) -> str:
        try:
            return (await self._client.model_info(timeout=_LOOKUP_TIMEOUT_S)).name
        except RequestError as error:
            raise SetupError(f"no answer from a router at {self._address} (--address): {error}") from None

    async def complete(self, prompt: str, max_tokens: int, record: Record) -> None:
        sampling = Sampling(max_tokens=max_tokens, temperature=0, ignore_eos=True)
        try:
            async with contextlib.aclosing(
                self._client.stream(prompt, sampling, timeout=self._timeout_s)
            ) as deltas:
                async for delta in deltas:
                    record.arrivals.append(time.perf_counter())
                    record.text += delta.text
                    if usage := delta.usage:
                        record.prompt_tokens, record.output_tokens = (
                            usage.prompt_tokens,
                            usage.completion_tokens,
                        )
        except RequestError as error:
            record.error = f"{error.code.name}: {error}"


@contextlib.asynccontextmanager
async def over_http(
    url: str,
    model: str | None = None,
    api_key: str | None = None,
    extra: dict[str, Any] | None = None,
    timeout_s: float = TIMEOUT_S,
) -> AsyncIterator[Target]:
    url, login = split_login(url)
    headers = authorization(login, api_key)
    # A connection for each request: a server may close an idle one just as it is used again.
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(total=timeout_s, sock_connect=10),
        headers=headers,
    ) as session:
        yield Http(session, url, model, extra or {})


@contextlib.asynccontextmanager
async def over_grpc(
    address: str, timeout_s: float = TIMEOUT_S, api_key: str | None = None
) -> AsyncIterator[Target]:
    async with AsyncClient(address, api_key=api_key) as client:
        yield Grpc(client, address, timeout_s)
