"""Turns a decode pod's outputs for one request into the user's stream, and remembers enough to resume it."""

from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from kvrelay_core.api import Delta, Trace, Usage
from kvrelay_core.request import ChunkPolicy, Output, PromptReport, ResumedChoice, Start, Token
from kvrelay_core.wire import assemble
from router_service.chat.reply import Reply
from router_service.request.routed_experts import RouteLog
from router_service.request.served_model import Request
from router_service.request.text_stream import TextStream
from router_service.request.timeline import Timeline


@dataclass
class _Choice:
    text: TextStream
    reply: Reply | None  # None if all of the text is answer
    token_ids: "array[int]" = field(default_factory=lambda: array("i"))


class Answer:
    def __init__(
        self,
        request_id: str,
        request: Request,
        token_bytes: Callable[[int], bytes],
        shown_bytes: Callable[[int], bytes] | None = None,
    ) -> None:
        """`token_bytes` has none for a special token. `shown_bytes` is for a text that spells those out."""
        self.id = request_id
        self.request = request
        self.batch_id = request_id  # the prompts of one list get the id of its first
        self.migrations = 0
        self.timeline = Timeline()
        self.finish_reasons: dict[int, str] = {}  # by choice
        self._decode_pod = self._placement_reason = ""
        self._token_bytes = token_bytes
        self._shown_bytes = shown_bytes or token_bytes
        self._open_choices = {
            index: _Choice(
                TextStream(request.stop, includes_stop=request.includes_stop),
                request.reply_format.new_reply(),
            )
            for index in range(request.params.n)
        }
        self._routes: RouteLog | None = None
        if (routes_start := request.params.routed_experts_prompt_start) is not None:
            self._routes = RouteLog(skips_whole_prompt=routes_start == len(request.token_ids))
        self._prompt: PromptReport | None = None  # from the first attempt that computed the prompt
        self._expected_cached: int | None = None  # the cached tokens expected at the first placement
        self._num_scores = self._num_repeated_scores = 0
        self._num_tokens = self._num_drafted = self._num_accepted = 0

    @property
    def finished(self) -> bool:
        return not self._open_choices

    @property
    def has_begun(self) -> bool:
        return bool(self._num_tokens or self._num_scores)

    def remainder(self) -> Start:
        """The work that is left, as a command for a pod. The caller fills in the placement."""
        params, resumed = self.request.params, tuple[ResumedChoice, ...]()
        if self._prompt:
            params = replace(params, prompt_logprobs=None)
        if self._num_tokens and self._routes:  # the prompt's have come
            params = replace(params, routed_experts_prompt_start=len(self.request.token_ids))
        if self._num_tokens:
            resumed = tuple(
                ResumedChoice(index, tuple(choice.token_ids)) for index, choice in self._open_choices.items()
            )
        return Start(
            self.request.token_ids, params, ChunkPolicy(0, 0), resumed=resumed, batch_id=self.batch_id
        )

    def runs_on(self, decode_pod: str, num_cached: int, reason: str) -> None:
        """Note a new attempt. It scores the prompt from the start, so scores already sent are skipped."""
        self._decode_pod, self._num_repeated_scores = decode_pod, self._num_scores
        if not self._prompt:
            self._placement_reason = reason
        if self._routes and not self._num_tokens:
            self._routes.forget_prompt()
        if self._expected_cached is None:
            self._expected_cached = num_cached

    def add_all(self, outputs: Iterable[Output]) -> list[Delta]:
        deltas = list(filter(None, map(self.add, outputs)))
        if self._prompt and not self.request.params.max_tokens:
            deltas += (
                Delta(index=index, finish_reason="length", routed_experts=self._take_routes(index))
                for index in self._open_choices
            )
            deltas[-1] = replace(deltas[-1], usage=self.usage(), trace=self.trace())
            self.finish_reasons = dict.fromkeys(self._open_choices, "length")
            self._open_choices.clear()
        return deltas

    def add(self, output: Output) -> Delta | None:
        if token := output.token:
            # A pod runs on for a step or two before it hears of a stop string. Those tokens are dropped.
            if token.choice not in self._open_choices:
                return None
            delta = self._add_token(token)
            return delta if self._open_choices else replace(delta, usage=self.usage(), trace=self.trace())
        if output.prompt and not self._prompt:
            self._prompt = prompt = output.prompt
            if self.migrations:  # pages cached by this request's own lost attempts don't count as hits
                self._prompt = replace(
                    prompt, cached_tokens=min(prompt.cached_tokens, self._expected_cached or 0)
                )
        if output.routes and self._routes:
            self._routes.add_prompt(output.routes)
        if output.scores:
            new = output.scores.logprobs[self._num_repeated_scores :]
            self._num_repeated_scores -= len(output.scores.logprobs) - len(new)
            self._num_scores += len(new)
            return Delta(prompt_logprobs=new) if new else None
        return None

    def usage(self) -> Usage:
        """The tokens counted so far."""
        return Usage(
            prompt_tokens=len(self.request.token_ids),
            completion_tokens=self._num_tokens,
            cached_tokens=self._prompt.cached_tokens if self._prompt else 0,
        )

    def trace(self) -> Trace:
        prompt = self._prompt or PromptReport(0, ())
        return Trace(
            placement="remote" if prompt.remote else "local",
            prefill_pod=prompt.prefill_pod,
            decode_pod=self._decode_pod,
            chunks=prompt.chunks,
            transferred_tokens=prompt.transferred_tokens,
            drafted_tokens=self._num_drafted,
            accepted_tokens=self._num_accepted,
            migrations=self.migrations,
            request_id=self.id,
            placement_reason=self._placement_reason,
            unenforced_keywords=self.request.reply_format.unenforced_keywords,
            cache_tier=prompt.cache_tier if prompt.cached_tokens else "",
        )

    def _take_routes(self, choice: int) -> bytes:
        return self._routes.take(choice) if self._routes else b""

    def _add_token(self, token: Token) -> Delta:
        choice = self._open_choices[token.choice]
        choice.token_ids.append(token.token_id)
        self._num_tokens += 1
        self._num_drafted += token.drafted
        self._num_accepted += token.accepted
        if self._routes:
            self._routes.add_token(token)
        marker = self.request.reply_format.body.markers.stand_in(token.token_id) if choice.reply else ""
        is_hidden = marker or (token.finish_reason == "stop" and not self.request.includes_stop)
        text = choice.text.push(
            b"" if is_hidden else self._shown_bytes(token.token_id),
            may_stop=len(choice.token_ids) > self.request.params.min_tokens,
            last=token.finish_reason is not None or bool(marker),  # held text must come out before a marker
        )
        reason = "stop" if choice.text.matched else token.finish_reason
        if reason:
            del self._open_choices[token.choice]
        text, reasoning, calls = (
            choice.reply.push(text + marker, last=bool(reason)) if choice.reply else (text, "", ())
        )
        # A stop token that is text or a marker may cut a call short. The grammar allows others only after it.
        ended_itself = token.finish_reason == "stop" and not (marker or self._token_bytes(token.token_id))
        if ended_itself and choice.reply and choice.reply.has_calls and not choice.text.matched:
            reason = "tool_calls"
        if not (reason or reasoning or calls or token.logprobs):  # nearly every token
            return assemble(Delta, {"index": token.choice, "text": text, "token_ids": (token.token_id,)})
        if reason:
            self.finish_reasons[token.choice] = reason
        return Delta(
            index=token.choice,
            text=text,
            reasoning=reasoning,
            tool_calls=calls,
            token_ids=(token.token_id,),
            logprobs=(token.logprobs,) if token.logprobs else (),
            finish_reason=reason,
            matched_stop=choice.text.matched,
            routed_experts=self._take_routes(token.choice) if reason else b"",
        )
