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
from router_service.request.routed_experts import check_repeats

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
    includes_stop: bool = False  # the text ends after the stop string or token, not before it
    is_chat: bool = False

    def with_format(self, reply_format: ReplyFormat) -> "Request":
        return replace(
            self, reply_format=reply_format, params=replace(self.params, grammar=reply_format.grammar())
        )


class ServedModel:
    """Safe to use from any thread."""

    def __init__(self, checkpoint: Checkpoint, names: Sequence[str] = ()) -> None:
        self.checkpoint = checkpoint
        self.tokenizer = Tokenizer(checkpoint)
        if checkpoint.tokenizer and self.tokenizer.num_tokens > checkpoint.vocab_size:
            raise SetupError(
                f"--tokenizer is another model's: {checkpoint.tokenizer} has {self.tokenizer.num_tokens} "
                f"tokens, and {checkpoint.name} has {checkpoint.vocab_size}"
            )
        self.template = ChatTemplate(checkpoint)
        if checkpoint.chat_template is not None and "messages" not in self.template.variables:
            file = checkpoint.template_files.locate("chat_template.jinja")
            raise SetupError(f"{file} is no chat template: it never reads messages")
        self.dialect = Dialect(self.template, self.tokenizer)
        self.names = tuple(names) or (checkpoint.name,)  # a request may call the model by any of them
        info = read_model_info(checkpoint, self.tokenizer, self.template, self.dialect)
        self.info = replace(info, name=self.names[0])

    def tokenize(self, prompt: str | Chat, add_special_tokens: bool | None = None) -> list[int]:
        """It need not fit the context, since a client may want to know how much to cut."""
        return self._read(prompt, add_special_tokens)[0]

    def prepare(
        self, prompt: Prompt, sampling: Sampling, context_length: int, *, cuts_max_tokens: bool = False
    ) -> Request:
        """Fill in every default, and raise InvalidRequestError if the request is wrong."""
        stop, num_kept = _stop_strings(sampling.stop), _num_kept(sampling, context_length)
        token_ids, reply_format = (
            self._read(prompt, sampling.add_special_tokens, context_length, num_kept)
            if isinstance(prompt, str | Chat)
            else (prompt, ReplyFormat())
        )
        if num_kept:
            token_ids = token_ids[-num_kept:]
        reply_format = reply_format.with_structure(read_structure(sampling))
        stop_ids = {*sampling.stop_token_ids, *(() if sampling.ignore_eos else self.info.eos_token_ids)}
        room = max(1, context_length - len(token_ids))
        params = SamplingParams(
            max_tokens=room, seed=secrets.randbits(63), has_fresh_seed=sampling.seed is None
        )
        params = replace(params, **(_params_in(self.info.defaults) | _params_in(sampling)))
        params = replace(
            params,
            max_tokens=min(params.max_tokens, room) if cuts_max_tokens else params.max_tokens,
            stop_token_ids=tuple(stop_ids),
            grammar=reply_format.grammar(),
        )
        check_request(token_ids, params, self.info.vocab_size, context_length)
        check_repeats([len(token_ids)], params)
        if params.grammar and not stop_ids:
            lack = "ignore_eos is set" if sampling.ignore_eos else "the model has no EOS token"
            raise InvalidRequestError(
                f"{reply_format.field} needs a token to end on, but {lack}; set stop_token_ids"
            )
        includes_stop = bool(sampling.include_stop_str_in_output)
        return Request(tuple(token_ids), params, stop, reply_format, includes_stop, isinstance(prompt, Chat))

    def _read(
        self,
        prompt: str | Chat,
        add_special_tokens: bool | None,
        limit: int | None = None,
        num_kept: int | None = None,
    ) -> tuple[list[int], ReplyFormat]:
        """With `num_kept`, tokens before the last so many may be missing."""
        text, reply_format = (
            self.dialect.render(prompt) if isinstance(prompt, Chat) else (prompt, ReplyFormat())
        )
        if num_kept:
            text = self.tokenizer.ending(text, num_kept)
        else:
            self._check_length(text, limit)
        if add_special_tokens is None:
            add_special_tokens = isinstance(prompt, str)  # a template writes its own
        return self.tokenizer.encode(
            text, add_special_tokens=add_special_tokens
        ) if text else [], reply_format

    def _check_length(self, text: str, limit: int | None) -> None:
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


def _num_kept(sampling: Sampling, context_length: int) -> int | None:
    """How many of the prompt's last tokens to keep. None if it stays whole."""
    count = sampling.truncate_prompt_tokens
    if count == -1:
        count = context_length - (1 if sampling.max_tokens is None else sampling.max_tokens)
    elif count is not None and count < 1:
        raise InvalidRequestError(f"truncate_prompt_tokens must be at least 1, or -1, not {count}")
    # With any other count, the request fits the context either whole or not at all.
    return count if count and 0 < count <= context_length else None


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


def _stop_strings(stop: Sequence[str]) -> tuple[str, ...]:
    """An empty string stops nothing."""
    if len(stop) > _MAX_STOP_STRINGS:
        raise InvalidRequestError(f"stop has {len(stop)} strings; the limit is {_MAX_STOP_STRINGS}")
    for index, string in enumerate(stop):
        if len(string) > _MAX_STOP_LENGTH:
            raise InvalidRequestError(
                f"stop[{index}] has {len(string)} characters; the limit is {_MAX_STOP_LENGTH}"
            )
    return tuple(filter(None, stop))
