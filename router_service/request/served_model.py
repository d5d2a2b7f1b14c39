"""The model as the router knows it: turns a user's request into token ids and sampling parameters."""

import secrets
from collections.abc import Sequence, Sized
from dataclasses import dataclass, fields, replace
from typing import Any, TypeAlias

from kvrelay_core.api import Chat, Sampling
from kvrelay_core.checkpoint import Checkpoint
from kvrelay_core.errors import ContextLengthError, InvalidRequestError, SetupError
from kvrelay_core.request import SamplingParams, check_request
from kvrelay_core.tokenizer import Tokenizer
from router_service.chat.body import read_structure
from router_service.chat.dialect import Dialect
from router_service.chat.reply_format import ReplyFormat
from router_service.chat.template import ChatTemplate
from router_service.request.model_info import read_model_info

Prompt: TypeAlias = str | Chat | Sequence[int]

# More entries than any vocabulary has. Copying a much longer list would hold up every stream.
_MAX_ENTRIES = 1 << 18
_MAX_MESSAGES = 10_000
_MAX_STOP_STRINGS = 32
_MAX_STOP_LENGTH = 256
# A longer text is tokenized only once a count in pieces has shown that it may fit the context.
_UNCOUNTED_PROMPT_BYTES = 1 << 17


@dataclass(frozen=True)
class Request:
    token_ids: tuple[int, ...]
    params: SamplingParams  # for the decode pod. The router applies the rest
    stop: Sequence[str]
    reply_format: ReplyFormat


class ServedModel:
    """Safe to use from any thread."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.tokenizer = Tokenizer(checkpoint)
        if checkpoint.tokenizer and self.tokenizer.num_tokens > checkpoint.vocab_size:
            raise SetupError(
                f"--tokenizer is another model's: {checkpoint.tokenizer} has {self.tokenizer.num_tokens} "
                f"tokens, and {checkpoint.name} has {checkpoint.vocab_size}"
            )
        self.template = ChatTemplate(checkpoint)
        self.dialect = Dialect(self.template, self.tokenizer)
        self.info = read_model_info(checkpoint, self.tokenizer, self.template)
        self.names = (self.info.name,)  # a request may call the model by any of them

    def tokenize(self, prompt: str | Chat) -> list[int]:
        """It need not fit the context, since a client may want to know how much to cut."""
        return self._read(prompt, None)[0]

    def prepare(self, prompt: Prompt, sampling: Sampling, context_length: int) -> Request:
        """Fill in every default, and raise InvalidRequestError if the request is wrong."""
        _check_stop_strings(sampling.stop)
        token_ids, reply_format = (
            self._read(prompt, context_length) if isinstance(prompt, str | Chat) else (prompt, ReplyFormat())
        )
        reply_format = reply_format.with_structure(read_structure(sampling))
        stop_ids = {*sampling.stop_token_ids, *(() if sampling.ignore_eos else self.info.eos_token_ids)}
        params = SamplingParams(max_tokens=context_length - len(token_ids), seed=secrets.randbits(63))
        params = replace(params, **(_params_in(self.info.defaults) | _params_in(sampling)))
        params = replace(params, stop_token_ids=tuple(stop_ids), grammar=reply_format.grammar())
        check_request(token_ids, params, self.info.vocab_size, context_length)
        if params.grammar and not stop_ids:
            lack = "ignore_eos is set" if sampling.ignore_eos else "the model has no EOS token"
            raise InvalidRequestError(
                f"{reply_format.field} needs a token to end on, but {lack}; set stop_token_ids"
            )
        return Request(tuple(token_ids), params, sampling.stop, reply_format)

    def _read(self, prompt: str | Chat, limit: int | None) -> tuple[list[int], ReplyFormat]:
        text, reply_format = (
            self.dialect.render(prompt) if isinstance(prompt, Chat) else (prompt, ReplyFormat())
        )
        own = self.info.context_length
        if len(text) > own * self.tokenizer.longest_token:  # spares the memory and time to count them
            raise ContextLengthError(
                f"prompt has {len(text)} characters, which is more than a context of {own} tokens can hold"
            )
        if limit and len(text.encode()) > _UNCOUNTED_PROMPT_BYTES and self.tokenizer.is_far_over(text, limit):
            raise ContextLengthError(
                f"prompt has {len(text)} characters, which come to more than the limit of {limit} tokens"
                + (f" (the model's own context is {own} tokens)" if own != limit else "")
            )
        # A template writes its own special tokens.
        return self.tokenizer.encode(
            text, add_special_tokens=isinstance(prompt, str)
        ) if text else [], reply_format


def _params_in(sampling: Sampling) -> dict[str, Any]:
    values = {field.name: getattr(sampling, field.name, None) for field in fields(SamplingParams)}
    return {name: value for name, value in values.items() if value is not None}


def check_lengths(**lists: Sized) -> None:
    for name, entries in lists.items():
        if len(entries) > _MAX_ENTRIES:
            raise InvalidRequestError(
                f"{name} has {len(entries)} entries; no list may have over {_MAX_ENTRIES}"
            )


def check_messages(messages: Sized) -> None:
    """Each API calls this before it copies a request's messages, which would be slow for too many."""
    if len(messages) > _MAX_MESSAGES:
        raise InvalidRequestError(f"messages has {len(messages)} entries; the limit is {_MAX_MESSAGES}")


def _check_stop_strings(stop: Sequence[str]) -> None:
    if len(stop) > _MAX_STOP_STRINGS:
        raise InvalidRequestError(f"stop has {len(stop)} strings; the limit is {_MAX_STOP_STRINGS}")
    for index, string in enumerate(stop):
        if not 1 <= len(string) <= _MAX_STOP_LENGTH:
            raise InvalidRequestError(
                f"stop[{index}] must have from 1 to {_MAX_STOP_LENGTH} characters, not {len(string)}"
            )
