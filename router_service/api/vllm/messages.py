"""Translates the messages of VllmEngine.Generate to and from the router's."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from smg_grpc_proto.generated import vllm_engine_pb2 as pb

from kvrelay_core.api import Delta, Sampling, TokenLogprobs
from kvrelay_core.errors import InvalidRequestError
from router_service.request.answer import Answer
from router_service.request.served_model import Prompt, check_lengths

# The contract has no field for a priority. This is the header in which vLLM's HTTP server takes one.
PRIORITY_KEY = "x-vllm-priority"

_REQUEST_FIELDS = {"request_id", "tokenized", "text", "sampling_params", "stream"}
_SAME_NAME = {
    "min_tokens",
    "max_tokens",
    "ignore_eos",
    "n",
    "logprobs",
    "prompt_logprobs",
    "seed",
    "json_schema",
    "json_object",
    "regex",
    "truncate_prompt_tokens",
    "skip_special_tokens",
    "include_stop_str_in_output",
}
_FLOATS = {"temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"}
# Ignored: the first only affects text, and replies have none. A grammar always starts at once.
_HARMLESS = {"spaces_between_special_tokens", "grammar_from_first_token"}


def read_request(request: pb.GenerateRequest, priority: str | None) -> tuple[Prompt, Sampling]:
    """`priority` is the call's metadata under PRIORITY_KEY."""
    for descriptor, value in request.ListFields():
        if descriptor.name not in _REQUEST_FIELDS and (descriptor.name, value) != ("data_parallel_rank", 0):
            raise InvalidRequestError(f"{descriptor.name} is not supported")
    prompt = request.tokenized.input_ids if request.HasField("tokenized") else request.text
    return prompt, replace(_sampling(request.sampling_params), priority=_priority(priority))


def _priority(text: str | None) -> int | None:
    try:
        return None if text is None else int(text)
    except ValueError:
        raise InvalidRequestError(f"{PRIORITY_KEY} must be a whole number, not {text!r:.40}") from None


def _sampling(params: pb.SamplingParams) -> Sampling:
    """A plain proto3 field at 0 isn't listed, so it is unset. But those listed here are then off."""
    check_lengths(
        logit_bias=params.logit_bias,
        stop_token_ids=params.stop_token_ids,
        stop=params.stop,
        choice=params.choice.choices,
    )
    values: dict[str, Any] = {"top_k": params.top_k, "min_p": 0.0, "skip_special_tokens": False}
    for descriptor, value in params.ListFields():
        match name := descriptor.name:
            case _ if name in _FLOATS:
                values[name] = _decimal(value)
            case _ if name in _SAME_NAME:
                values[name] = value
            case "stop" | "stop_token_ids":
                values[name] = tuple(value)
            case "logit_bias":
                values[name] = {token_id: _decimal(bias) for token_id, bias in value.items()}
            case "choice" if value.choices:
                values[name] = tuple(value.choices)
            case "choice":
                raise InvalidRequestError("choice is empty; it needs at least 1 string")
            case _ if name not in _HARMLESS and name not in values:
                raise InvalidRequestError(f"sampling_params.{name} is not supported")
    return Sampling(**values, return_routed_experts=False)  # the contract has no field for them


def _decimal(value: float) -> float:
    """0.7 comes as a float32, and must give the tokens that 0.7 gives on the other APIs."""
    return float(f"{value:.7g}")


@dataclass
class _Choice:
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprobs] = field(default_factory=list)


class Responses:
    def __init__(self, answer: Answer, eos_ids: Sequence[int], *, stream: bool) -> None:
        self._answer = answer
        self._eos_ids = eos_ids
        self._stream = stream
        self._scores: list[TokenLogprobs] = []
        self._open_choices = {index: _Choice() for index in range(answer.request.params.n)}

    def add(self, delta: Delta) -> list[pb.GenerateResponse]:
        self._scores += delta.prompt_logprobs
        if not delta.token_ids and not delta.finish_reason:
            return []
        choice, responses = self._open_choices[delta.index], []
        if self._stream and delta.token_ids:
            fields = self._fields(
                delta.index, delta.token_ids, delta.logprobs, with_prompt=not choice.token_ids
            )
            responses.append(pb.GenerateResponse(chunk={"token_ids": delta.token_ids, **fields}))
        choice.token_ids += delta.token_ids
        choice.logprobs += delta.logprobs
        if delta.finish_reason:
            responses.append(self._complete(delta.index, delta.finish_reason, delta.matched_stop))
        return responses

    def abort(self) -> list[pb.GenerateResponse]:
        return [self._complete(index, "abort", None) for index in list(self._open_choices)]

    def _complete(self, index: int, reason: str, matched_stop: str | None) -> pb.GenerateResponse:
        choice = self._open_choices.pop(index)
        is_scored = bool(choice.token_ids) or reason != "abort"
        fields = self._fields(index, choice.token_ids, choice.logprobs, with_prompt=is_scored)
        if matched_stop:
            fields["matched_stop_str"] = matched_stop
        elif reason == "stop" and choice.token_ids[-1] not in self._eos_ids:
            fields["matched_token_id"] = choice.token_ids[-1]
        if not self._open_choices:  # drafts are counted by request, so its last choice has them all
            trace = self._answer.trace()
            fields |= {
                "spec_draft_tokens": trace.drafted_tokens,
                "spec_accepted_tokens": trace.accepted_tokens,
            }
        return pb.GenerateResponse(
            complete={"output_ids": choice.token_ids, "finish_reason": reason, **fields}
        )

    def _fields(
        self, index: int, token_ids: Sequence[int], logprobs: Sequence[TokenLogprobs], *, with_prompt: bool
    ) -> dict[str, Any]:
        usage, request = self._answer.usage(), self._answer.request
        fields: dict[str, Any] = {
            "index": index,
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": len(token_ids),
            "cached_tokens": usage.cached_tokens,
        }
        if logprobs:
            fields["output_logprobs"] = {
                "token_ids": token_ids,
                "token_logprobs": [entry.logprob for entry in logprobs],
                "top_logprobs": _top(logprobs) if request.params.logprobs else [],
            }
        if with_prompt and request.params.prompt_logprobs is not None:
            fields["input_logprobs"] = {  # the first token has an empty entry
                "token_ids": request.token_ids,
                "token_logprobs": [{}, *({"value": entry.logprob} for entry in self._scores)],
                "top_logprobs": [{}, *_top(self._scores)] if request.params.prompt_logprobs else [],
            }
        return fields


def _top(entries: Sequence[TokenLogprobs]) -> list[dict[str, Any]]:
    return [{"token_ids": entry.top_token_ids, "values": entry.top_logprobs} for entry in entries]
