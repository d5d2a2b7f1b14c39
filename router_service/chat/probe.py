"""Learns what a chat template needs, by rendering small chats and looking at what comes out."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from kvrelay_core.errors import InvalidRequestError
from router_service.chat import history, tool_prompts
from router_service.chat.formats import table
from router_service.chat.formats.calls import Call, CallFormat
from router_service.chat.formats.reasoning import NO_REASONING, ReasoningFormat
from router_service.chat.history import Rewrite
from router_service.chat.omissions import find_omissions
from router_service.chat.prompt import Prompter
from router_service.chat.template import ChatTemplate
from router_service.chat.tool_prompts import ToolSpec
from router_service.chat.turns import Turn

T = TypeVar("T")

# Each text is one that no template has of its own, so finding it in a prompt shows that it was rendered.
_SYSTEM = {"role": "system", "content": "probe-system"}
_QUESTION = {"role": "user", "content": "probe-question"}
_ANSWER = {"role": "assistant", "content": "probe-answer"}
_THOUGHT, _REMARK, _RESULT = "probe-thought", "probe-remark", "probe-result"
_STRAY = {"role": "tool", "content": _RESULT}
_CALL = Call("probe_function", {"key": "probe-value"}, id="abcdefghi")
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_BARE_TOOL: ToolSpec = {"type": "function", "function": {"name": _CALL.name, "parameters": _SCHEMA}}
_TOOL = _BARE_TOOL | {"function": _BARE_TOOL["function"] | {"description": "A probe."}}
_PARAMETERS_WITH_DEFAULTS = {
    "enum": {"type": "integer", "enum": [1, 2], "default": 1},
    "oneOf": {"oneOf": [{"type": "integer"}, {"type": "string"}], "default": 1},
}

_REASONING_REWRITES: tuple[Rewrite, ...] = (
    functools.partial(history.rename_reasoning, "thinking"),
    functools.partial(history.rename_reasoning, "reasoning"),
    history.give_reasoning_as_block,
)


class Probe:
    """The results are `prompter`, `calls` (None if the template's format is unknown) and `reasoning`.

    Each step builds on the rewrites that earlier ones adopted, and its own run before theirs unless
    they are adopted as `last`.
    """

    def __init__(self, template: ChatTemplate) -> None:
        self._source = template.source
        self.prompter = Prompter(template, tool_prompts.NATIVE[0])
        self._fit_roles()
        shows_tools = self._fit_tools()
        self._fit_defaults()
        self.calls = self._fit_calls() if shows_tools else self._prompt_for_calls()
        self._fit_results()
        self.reasoning = self._fit_reasoning()
        self._fit_remarks()
        self._fit_stray_results()
        self._fit_system_messages()
        self._fit_first_question()
        self._fit_empty_messages()
        lone = _render(self.prompter, [_QUESTION], None)
        self.drops_a_lone_question = bool(lone) and _QUESTION["content"] not in lone

    def _fit_roles(self) -> None:
        self._need(history.alternate_roles, [_QUESTION, _QUESTION], bool)
        self._need(history.give_system_as_user, [_SYSTEM, _QUESTION], _has(_SYSTEM["content"]))

    def _fit_tools(self) -> bool:
        """Whether the template has a place for tools."""
        for place in tool_prompts.NATIVE:
            prompter = self.prompter.showing_tools(place)
            if _CALL.name in _render(prompter, [_QUESTION]):
                if not _render(prompter, [_QUESTION], _BARE_TOOL):
                    prompter = prompter.showing_tools(tool_prompts.with_descriptions(place))
                self.prompter = prompter
                return True
        return False

    def _fit_defaults(self) -> None:
        for keyword, parameter in _PARAMETERS_WITH_DEFAULTS.items():
            schema = _SCHEMA | {"properties": {"key": parameter}}
            tool = _TOOL | {"function": _TOOL["function"] | {"parameters": schema}}
            changed = self.prompter.showing_tools(
                tool_prompts.with_text_defaults(keyword, self.prompter.tool_prompt)
            )
            if not _render(self.prompter, [_QUESTION], tool) and _render(changed, [_QUESTION], tool):
                self.prompter = changed

    def _prompt_for_calls(self) -> CallFormat:
        rows = table.PROMPTED_BY_SIGNS.items()
        own = next((row for signs, row in rows if all(sign in self._source for sign in signs)), None)
        prompted = own or table.Prompted(table.PROMPTED_CALL_FORMAT)
        self.prompter = self.prompter.showing_tools(tool_prompts.in_system_text(prompted))
        if not own:
            return self._write_calls(prompted.calls)
        # Such a template may refuse arguments that are objects, or write only a chat's first calls properly.
        rounds, sample = _exchange(_CALL, content=_REMARK) * 2, _REMARK + own.calls.write([_CALL])
        as_text = functools.partial(history.write_calls_as_text, own.calls, gap="")
        self._need(history.give_arguments_as_text, rounds, lambda text: text.count(sample) == 2, last=True)
        self._need(as_text, rounds, lambda text: text.count(sample) == 2)
        return own.calls

    def _fit_calls(self) -> CallFormat | None:
        self._need(history.give_arguments_as_text, _exchange(_CALL), _has(_CALL.arguments["key"]), last=True)
        self._need(history.shorten_ids, _exchange(_CALL._replace(id="call_with_a_long_id")), bool)
        text = _render(self.prompter, _exchange(_CALL)) or _render(self.prompter, _exchange(_CALL)[:-1])
        if _CALL.arguments["key"] not in text and (signed := self._by_sign(table.CALL_FORMAT_BY_SIGN)):
            return self._write_calls(signed)
        second = Call(_CALL.name, {"key": "probe-second"}, id="jklmnopqr")
        self._need(history.separate_calls, _exchange(_CALL, second), _has(second.arguments["key"]))
        call_format = _recognize(text)
        write = functools.partial(history.write_calls_as_text, call_format or table.PROMPTED_CALL_FORMAT)
        self._need_to_show(write, [_QUESTION, _exchange(_CALL)[1]], _exchange(_CALL))
        return call_format

    def _write_calls(self, call_format: CallFormat) -> CallFormat:
        self.prompter = self.prompter.first(functools.partial(history.write_calls_as_text, call_format))
        return call_format

    def _fit_results(self) -> None:
        """A model takes a result that looks like the user's words for a new question, and calls again."""
        *called, result = exchange = _exchange(_CALL)
        self._need_to_show(history.give_results_as_user, exchange)
        as_user = _render(self.prompter, [*called, {"role": "user", "content": result["content"]}])
        if as_user and as_user == _render(self.prompter, exchange):
            self.prompter = self.prompter.first(history.give_results_as_user)

    def _fit_stray_results(self) -> None:
        strays = [_QUESTION, _STRAY], [_QUESTION, _ANSWER, _STRAY], [*_exchange(_CALL), _STRAY]
        self._need_to_show(history.give_stray_results_as_user, *strays)

    def _fit_system_messages(self) -> None:
        is_shown = _has(_SYSTEM["content"])
        self._need(history.move_system_to_last_question, [_SYSTEM, *_exchange(_CALL)], is_shown)
        later = [_QUESTION, _ANSWER, _SYSTEM, _QUESTION]
        self._need_to_show(history.fold_extra_system_messages, [_SYSTEM, *later])
        self._need_to_show(history.keep_one_system_message, later)
        self._need_to_show(history.join_leading_system_messages, [_SYSTEM, _SYSTEM, _QUESTION])

    def _fit_first_question(self) -> None:
        """A template may need a question only as the place for tools. Other chats then stay as they are."""
        unasked = _exchange(_CALL)[1:]
        for rewrite, chats in (
            (history.add_missing_question, ([_SYSTEM], [_ANSWER], unasked)),
            (history.start_with_question, ([_ANSWER, _QUESTION], [*unasked, _QUESTION])),
        ):
            with_tools = tool_prompts.with_rewrite(rewrite, self.prompter.tool_prompt)
            self._adopt_if_it_shows_more(self.prompter.showing_tools(with_tools), *chats)
            self._need_to_show(rewrite, *chats)

    def _fit_reasoning(self) -> ReasoningFormat:
        thoughtful = _exchange(_CALL, reasoning_content=_THOUGHT)
        for rewrite in _REASONING_REWRITES:
            self._need(rewrite, thoughtful, _shows_thought, last=True)
        answered = [_QUESTION, _ANSWER | {"reasoning_content": _THOUGHT}]
        sample = _render(self.prompter, answered, enable_thinking=False)
        reasoning = self._by_sign(table.REASONING_FORMAT_BY_SIGN) or NO_REASONING
        return reasoning.spaced_like(sample, _THOUGHT, _ANSWER["content"])

    def _fit_remarks(self) -> None:
        # A template may refuse a remark beside a thought, or end the turn by writing it after the result.
        remarking = _exchange(_CALL, reasoning_content=_THOUGHT, content=_REMARK)
        self._need(
            history.move_remarks_to_reasoning,
            remarking,
            lambda text: bool(text) and _REMARK not in text.partition(_RESULT)[2],
        )
        self._need_to_show(history.separate_remarks, remarking)
        for turn in (_ANSWER, _QUESTION):
            self._need_to_show(functools.partial(history.postpone_remarks, turn["role"]), [*remarking, turn])

    def _fit_empty_messages(self) -> None:
        """These rewrites run last, since others may give a message content by merging or moving text."""
        turns = [_SYSTEM, *_exchange(_CALL), _ANSWER, _QUESTION]
        for role in ("system", "user", "assistant", "tool"):
            emptied = [turn | {"content": ""} if turn["role"] == role else turn for turn in turns]
            changed = self.prompter.last(functools.partial(history.fill_empty_messages, role))
            # With no tool, since a list of tools may itself fill the system message.
            if not _render(self.prompter, emptied, None) and _render(changed, emptied, None):
                self.prompter = changed

    def _need(
        self, rewrite: Rewrite, turns: list[Turn], is_right: Callable[[str], bool], *, last: bool = False
    ) -> None:
        """Adopt the rewrite if the prompt for `turns` is wrong without it and right with it."""
        changed = self.prompter.last(rewrite) if last else self.prompter.first(rewrite)
        if not is_right(_render(self.prompter, turns)) and is_right(_render(changed, turns)):
            self.prompter = changed

    def _need_to_show(self, rewrite: Rewrite, *chats: list[Turn]) -> None:
        self._adopt_if_it_shows_more(self.prompter.first(rewrite), *chats)

    def _adopt_if_it_shows_more(self, changed: Prompter, *chats: list[Turn]) -> None:
        if (count := _count_omissions(self.prompter, chats)) and _count_omissions(changed, chats) < count:
            self.prompter = changed

    def _by_sign(self, formats: dict[str, T]) -> T | None:
        return next((each for sign, each in formats.items() if sign in self._source), None)


def _recognize(text: str) -> CallFormat | None:
    """A template writes earlier calls the way that its model writes new ones. Spacing only breaks ties."""
    samples = [(each, each.write([_CALL])) for each in table.CALL_FORMATS.values()]
    exact = [each for each, sample in samples if sample in text]
    loose = [each for each, sample in samples if "".join(sample.split()) in "".join(text.split())]
    return next(iter(exact + loose), None)


def _exchange(*calls: Call, **fields: str) -> list[Turn]:
    """A question, a message with the calls, and their results."""
    written = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in calls
    ]
    results = [{"role": "tool", "content": _RESULT, "tool_call_id": call.id} for call in calls]
    return [_QUESTION, {"role": "assistant", "content": "", "tool_calls": written, **fields}, *results]


def _has(part: str) -> Callable[[str], bool]:
    return lambda text: part in text


def _shows_thought(text: str) -> bool:
    """A template that expects text may print a list of blocks whole, quotes and all, which doesn't count."""
    return _THOUGHT in text and f"'{_THOUGHT}'" not in text and f'"{_THOUGHT}"' not in text


def _count_omissions(prompter: Prompter, chats: Sequence[list[Turn]]) -> int:
    """With tools and without. A template that refuses a chat omits all of it."""

    def render(turns: list[Turn], tools: list[ToolSpec]) -> str:
        return _render(prompter, turns, tools[0] if tools else None)

    return sum(
        len(find_omissions(render, turns, with_tools=each)) for turns in chats for each in (False, True)
    )


def _render(prompter: Prompter, turns: list[Turn], tool: ToolSpec | None = _TOOL, **variables: Any) -> str:
    """Empty if the template refuses."""
    try:
        return prompter.render(turns, [tool] if tool else [], variables)
    except InvalidRequestError:
        return ""
