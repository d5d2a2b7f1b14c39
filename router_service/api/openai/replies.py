"""Writes answers as OpenAI's objects: one for the whole reply, or a chunk for each delta."""

import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from kvrelay_core.api import Delta, TokenLogprobs, ToolCall
from kvrelay_core.completion import Choice, join_deltas
from kvrelay_core.tokenizer import Tokenizer
from router_service.api.http.endpoints import encode_event, routed_experts_field
from router_service.api.http.errors import Problem
from router_service.api.http.objects import JsonObject
from router_service.api.openai import logprobs
from router_service.api.openai.bodies import ChatBody, CompletionBody
from router_service.request.answer import Answer

Piece = Delta | Choice  # a part of a choice, or all of it

_BLANK = "\0"  # marks the place of the text in an event. No id or model name can be this
_DONE = b"data: [DONE]\n\n"


@dataclass(frozen=True)
class _Prompt:
    answer: Answer
    number: int  # in the body's list
    scores: list[TokenLogprobs]


class Replies:
    def __init__(
        self, body: ChatBody | CompletionBody, answers: Sequence[Answer], model: str, tokenizer: Tokenizer
    ) -> None:
        self._body = body
        self._tokenizer = tokenizer
        self._prompts = [_Prompt(answer, number, []) for number, answer in enumerate(answers)]
        self._is_chat = isinstance(body, ChatBody)
        self._has_functions = isinstance(body, ChatBody) and bool(body.functions)  # tools in their older form
        self._head = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{answers[0].id}",
            "object": ("chat.completion" + ".chunk" * body.stream) if self._is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        # By the index of each choice that has begun.
        self._num_calls: dict[int, int] = {}
        self._logprobs: dict[int, logprobs.CompletionLogprobs] = {}
        # Events cut at their text, by prompt, choice and kind of text. These options make every event differ.
        self._patterns: dict[tuple[int, int, bool, bool], list[bytes]] = {}
        self._has_patterns = not (body.return_token_ids or body.stream_options.continuous_usage_stats)

    def whole(self, deltas: Sequence[Sequence[Delta]]) -> JsonObject:
        choices = []
        for prompt, own in zip(self._prompts, deltas, strict=True):
            completion = join_deltas(own)
            prompt.scores.extend(completion.prompt_logprobs)
            choices += [self._choice(prompt, *numbered) for numbered in enumerate(completion.choices)]
        about_prompt = self._about_prompt(self._prompts[0]) if self._is_chat else {}
        return self._head | {
            "choices": choices,
            "usage": self._usage(),
            **about_prompt,
            **self._trace(self._prompts[0]),
        }

    def event(self, number: int, delta: Delta) -> bytes:
        """Every token gets a chunk, even if it adds no text yet, so that a client can time them."""
        prompt = self._prompts[number]
        if not (delta.token_ids or delta.finish_reason):
            prompt.scores.extend(delta.prompt_logprobs)
            return b""
        text, reasoning = delta.text, delta.reasoning
        if delta.finish_reason or delta.logprobs or delta.tool_calls or (text and reasoning):
            return _as_event(self._chunk(prompt, delta))
        # After a choice's first event, the others differ only in their text, so the rest is encoded once.
        key = number, delta.index, bool(text), bool(reasoning)
        if key not in self._patterns:
            if not self._has_patterns or self._index(prompt, delta.index) not in self._num_calls:
                return _as_event(self._chunk(prompt, delta))
            blank = replace(delta, text=text and _BLANK, reasoning=reasoning and _BLANK)
            self._patterns[key] = _as_event(self._chunk(prompt, blank)).split(encode_event(_BLANK))
        return encode_event(text or reasoning).join(self._patterns[key])

    def last_events(self, problem: Problem | None) -> bytes:
        if problem:
            return _as_event(error_body(problem)) + _DONE
        if self._body.stream_options.include_usage:
            return _as_event(self._head | {"choices": [], "usage": self._usage()}) + _DONE
        return _DONE

    def _chunk(self, prompt: _Prompt, delta: Delta) -> JsonObject:
        options = self._body.stream_options
        chunk = self._head | (self._about_prompt(prompt) if self._is_chat and not self._num_calls else {})
        chunk["choices"] = [self._choice(prompt, delta.index, delta)]
        if options.include_usage:
            chunk["usage"] = self._usage() if options.continuous_usage_stats else None
        return chunk | self._trace(prompt) if delta.trace else chunk

    def _index(self, prompt: _Prompt, choice: int) -> int:
        return prompt.number * prompt.answer.request.params.n + choice

    def _choice(self, prompt: _Prompt, choice: int, piece: Piece) -> JsonObject:
        index, body = self._index(prompt, choice), self._body
        is_first = index not in self._num_calls
        self._num_calls.setdefault(index, 0)
        result: JsonObject = {"index": index}
        if isinstance(body, ChatBody):
            result["delta" if body.stream else "message"] = self._message(index, piece, is_first=is_first)
            result["logprobs"] = logprobs.for_chat(self._tokenizer, piece.logprobs) if body.logprobs else None
        else:
            result |= self._text(body, prompt, index, piece, is_first=is_first)
        is_function_call = self._has_functions and piece.finish_reason == "tool_calls"
        result["finish_reason"] = "function_call" if is_function_call else piece.finish_reason
        if piece.matched_stop:
            result["stop_reason"] = piece.matched_stop
        if body.return_token_ids:
            result["token_ids"] = piece.token_ids
        result |= routed_experts_field(
            piece.routed_experts if isinstance(piece, Delta) else piece.routed_experts_npy
        )
        if len(self._prompts) > 1 and not body.stream:
            result |= self._trace(prompt)
        return result

    def _message(self, index: int, piece: Piece, *, is_first: bool) -> JsonObject:
        message: JsonObject = {"role": "assistant", "content": ""} if is_first else {}
        if piece.text:
            message["content"] = piece.text
        elif piece.tool_calls and not self._body.stream:
            message["content"] = None
        if piece.reasoning:  # clients know it by either name
            message["reasoning"] = message["reasoning_content"] = piece.reasoning
        calls = [self._call(index, call) for call in piece.tool_calls]
        if calls and self._has_functions:
            message["function_call"] = calls[0]["function"]
        elif calls:
            message["tool_calls"] = calls
        return message

    def _call(self, index: int, call: ToolCall) -> JsonObject:
        self._num_calls[index] += bool(call.id)
        result: JsonObject = {"index": self._num_calls[index] - 1} if self._body.stream else {}
        if not call.id:
            return result | {"function": {"arguments": call.arguments}}
        return result | {
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": call.arguments},
        }

    def _text(
        self, body: CompletionBody, prompt: _Prompt, index: int, piece: Piece, *, is_first: bool
    ) -> JsonObject:
        token_ids, echo = prompt.answer.request.token_ids, ""
        if is_first and body.echo:
            echo = body.prompt[prompt.number]
            if not isinstance(echo, str) or body.truncate_prompt_tokens is not None:
                echo = b"".join(map(self._tokenizer.token_bytes, token_ids)).decode(errors="replace")
        result: JsonObject = {"text": echo + piece.text, "logprobs": None}
        if body.logprobs is not None:
            if is_first:
                self._logprobs[index] = logprobs.CompletionLogprobs(self._tokenizer, body.logprobs)
            if is_first and body.echo:
                self._logprobs[index].echo(echo, token_ids, prompt.scores)
            self._logprobs[index].add(piece.logprobs)
            result["logprobs"] = self._logprobs[index].take()
        return result | (self._about_prompt(prompt) if is_first else {})

    def _about_prompt(self, prompt: _Prompt) -> JsonObject:
        """vLLM's extras. They stand at the top of a chat, and in each choice of a completion."""
        result: JsonObject = {}
        if self._body.return_token_ids:
            result["prompt_token_ids"] = prompt.answer.request.token_ids
        if self._body.prompt_logprobs is not None:
            result["prompt_logprobs"] = logprobs.for_prompt(
                self._tokenizer, prompt.scores, self._body.prompt_logprobs
            )
        return result

    def _trace(self, prompt: _Prompt) -> dict[str, Any]:
        return {"kvrelay": asdict(prompt.answer.trace())}

    def _usage(self) -> JsonObject:
        usages = [prompt.answer.usage() for prompt in self._prompts]
        num_prompt = sum(usage.prompt_tokens for usage in usages)
        num_generated = sum(usage.completion_tokens for usage in usages)
        return {
            "prompt_tokens": num_prompt,
            "completion_tokens": num_generated,
            "total_tokens": num_prompt + num_generated,
            "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in usages)},
        }


def _as_event(chunk: JsonObject) -> bytes:
    return b"data: %b\n\n" % encode_event(chunk)


def error_body(problem: Problem) -> JsonObject:
    kind = "invalid_request_error" if problem.status < 500 else "server_error"
    kind = "rate_limit_error" if problem.status == 429 else kind
    return {"error": {"message": problem.message, "type": kind, "param": problem.param, "code": problem.code}}
