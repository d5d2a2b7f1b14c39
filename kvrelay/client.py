"""Blocking and asyncio clients of a router's gRPC API."""

import contextlib
from collections.abc import AsyncGenerator, Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeAlias, cast

import grpc

from kvrelay_core import rpc
from kvrelay_core.access import bearer
from kvrelay_core.api import Chat, Delta, Message, ModelInfo, Sampling
from kvrelay_core.completion import Completion, join_deltas
from kvrelay_core.wire import from_proto, to_proto
from kvrelay_protos.v1 import inference_pb2 as pb
from kvrelay_protos.v1.inference_pb2_grpc import InferenceStub

DEFAULT_ADDRESS = "127.0.0.1:50051"

Messages: TypeAlias = Sequence[Mapping[str, str] | Message] | Chat
Prompt: TypeAlias = str | Sequence[int] | Messages
Trust: TypeAlias = bool | str | Path


class RequestError(Exception):
    """A call failed. `code` is its gRPC status. An overloaded router gives `retry_after`, in seconds."""

    def __init__(self, code: grpc.StatusCode, message: str, retry_after: float | None = None) -> None:
        super().__init__(code, message, retry_after)
        self.code = code
        self.retry_after = retry_after

    def __str__(self) -> str:
        return str(self.args[1])


class Client:
    """A prompt is raw text, a list of token ids, a list of {"role": ..., "content": ...} messages, or a Chat.

    A timeout is in seconds, for the whole call. Threads may share a client. `tls` is True to trust the
    usual authorities, or the path of a PEM file to trust.
    """

    def __init__(
        self, address: str = DEFAULT_ADDRESS, *, api_key: str | None = None, tls: Trust = False
    ) -> None:
        self._channel = (
            grpc.secure_channel(address, _credentials(tls), rpc.CHANNEL_OPTIONS)
            if tls
            else grpc.insecure_channel(address, rpc.CHANNEL_OPTIONS)
        )
        self._metadata = bearer(api_key)
        self._stub = InferenceStub(self._channel)

    def generate(
        self, prompt: Prompt, sampling: Sampling | None = None, *, timeout: float | None = None
    ) -> Completion:
        return join_deltas(list(self.stream(prompt, sampling, timeout=timeout)))

    def stream(
        self, prompt: Prompt, sampling: Sampling | None = None, *, timeout: float | None = None
    ) -> Generator[Delta, None, None]:
        """Closing the generator cancels the request."""
        call = self._stub.Generate(
            _generate_request(prompt, sampling), timeout=timeout, metadata=self._metadata
        )
        try:
            with _request_errors():
                for response in call:
                    yield from _deltas(response)
        finally:
            call.cancel()

    def tokenize(
        self, prompt: str | Messages, *, add_special_tokens: bool | None = None, timeout: float | None = None
    ) -> list[int]:
        with _request_errors():
            return list(
                self._stub.Tokenize(
                    _tokenize_request(prompt, add_special_tokens), timeout=timeout, metadata=self._metadata
                ).token_ids
            )

    def model_info(self, *, timeout: float | None = None) -> ModelInfo:
        with _request_errors():
            return from_proto(
                ModelInfo,
                self._stub.GetModelInfo(pb.GetModelInfoRequest(), timeout=timeout, metadata=self._metadata),
            )

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient:
    """`Client` for asyncio. Make it inside the event loop that will use it."""

    def __init__(
        self, address: str = DEFAULT_ADDRESS, *, api_key: str | None = None, tls: Trust = False
    ) -> None:
        self._channel = (
            grpc.aio.secure_channel(address, _credentials(tls), rpc.CHANNEL_OPTIONS)
            if tls
            else grpc.aio.insecure_channel(address, rpc.CHANNEL_OPTIONS)
        )
        self._metadata = bearer(api_key)
        self._stub = InferenceStub(self._channel)

    async def generate(
        self, prompt: Prompt, sampling: Sampling | None = None, *, timeout: float | None = None
    ) -> Completion:
        return join_deltas([delta async for delta in self.stream(prompt, sampling, timeout=timeout)])

    async def stream(
        self, prompt: Prompt, sampling: Sampling | None = None, *, timeout: float | None = None
    ) -> AsyncGenerator[Delta, None]:
        """Closing the generator, or cancelling the task that reads it, cancels the request."""
        call = self._stub.Generate(
            _generate_request(prompt, sampling), timeout=timeout, metadata=self._metadata
        )
        try:
            with _request_errors():
                async for response in call:
                    for delta in _deltas(response):
                        yield delta
        finally:
            call.cancel()

    async def tokenize(
        self, prompt: str | Messages, *, add_special_tokens: bool | None = None, timeout: float | None = None
    ) -> list[int]:
        with _request_errors():
            return list(
                (
                    await self._stub.Tokenize(
                        _tokenize_request(prompt, add_special_tokens),
                        timeout=timeout,
                        metadata=self._metadata,
                    )
                ).token_ids
            )

    async def model_info(self, *, timeout: float | None = None) -> ModelInfo:
        with _request_errors():
            info = await self._stub.GetModelInfo(
                pb.GetModelInfoRequest(), timeout=timeout, metadata=self._metadata
            )
        return from_proto(ModelInfo, info)

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _credentials(tls: Trust) -> grpc.ChannelCredentials:
    return grpc.ssl_channel_credentials(None if isinstance(tls, bool) else Path(tls).read_bytes())


def _generate_request(prompt: Prompt, sampling: Sampling | None) -> pb.GenerateRequest:
    if not isinstance(sampling, Sampling | None):
        raise TypeError(f"sampling must be a kvrelay.Sampling, not a {type(sampling).__name__}")
    with _encoding("prompt"):
        request = pb.GenerateRequest(**_prompt_field(prompt), accepts_batches=True)
    for name, value in vars(sampling or Sampling()).items():
        with _encoding(name):
            request.sampling.MergeFrom(pb.Sampling(**{name: value}))
    return request


def _deltas(response: pb.GenerateResponse) -> list[Delta]:
    return [from_proto(Delta, each) for each in (response, *response.following)]


def _tokenize_request(prompt: str | Messages, add_special_tokens: bool | None) -> pb.TokenizeRequest:
    with _encoding("prompt"):
        field = _prompt_field(prompt)
        if "token_ids" in field:
            raise TypeError("tokenize takes text or a list of messages")
        return pb.TokenizeRequest(**field, add_special_tokens=add_special_tokens)


def _prompt_field(prompt: Prompt) -> dict[str, Any]:
    if isinstance(prompt, str):
        return {"text": prompt}
    if isinstance(prompt, bytes | Mapping):
        raise TypeError("it must be text, a list of token ids or a list of messages")
    if isinstance(prompt, Chat):
        return {"chat": to_proto(pb.Chat, prompt)}
    if len(prompt) and isinstance(prompt[0], Mapping | Message):
        return _prompt_field(Chat(messages=cast(Sequence[Message], list(prompt))))
    return {"token_ids": {"ids": prompt}}


@contextlib.contextmanager
def _encoding(name: str) -> Iterator[None]:
    """A value that protobuf can't carry fails as it would have on the server."""
    try:
        yield
    except (TypeError, ValueError, OverflowError) as error:
        raise RequestError(grpc.StatusCode.INVALID_ARGUMENT, f"{name} is not valid: {error}") from None


@contextlib.contextmanager
def _request_errors() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        hint = dict(cast(Any, error.trailing_metadata()) or ()).get("grpc-retry-pushback-ms")
        retry_after = int(hint) / 1000 if hint else None
        raise RequestError(error.code(), error.details() or error.code().name, retry_after) from None
