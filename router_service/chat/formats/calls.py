"""How tool calls are written.

A grammar holds every call to its format, so a parser meets only well-formed calls, or one that was cut off.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from router_service.chat import lark
from router_service.chat.formats.arguments import ArgumentFormat, JsonArguments
from router_service.chat.markers import Markers
from router_service.chat.reply import Reply
from router_service.chat.scanner import Step
from router_service.chat.tools import NAME_CHARACTERS, Function, Tools

ID = "{id}"  # in a format's text, where the model may write an id of its own. The router drops it
_AFTER_NAME = re.compile(f"[^{NAME_CHARACTERS}]")
_JSON = JsonArguments()


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]
    id: str = ""


class CallFormat(Protocol):
    @property
    def arguments(self) -> ArgumentFormat: ...

    @property
    def markers(self) -> tuple[str, ...]:
        """The parts of its text that a tokenizer may have as special tokens."""

    @property
    def follows_text(self) -> bool:
        """If not, calls can't come after text of the answer."""

    def write(self, calls: Sequence[Call]) -> str: ...

    def openers(self, functions: Sequence[Function]) -> list[str]:
        """Texts that commit a reply to a call."""

    def call_rules(self, tools: Tools, markers: Markers) -> list[str]:
        """Define `calls` from `arguments_0` and so on.

        If `follows_text`, also define what comes after each opener, as `opened_calls_0` and so on.
        """

    def parse(self, reply: Reply, opener: str, tools: Tools) -> Step[None]:
        """Read the calls after their opener."""


@dataclass(frozen=True, kw_only=True)
class DelimitedCalls:
    """Each call is a name and arguments between fixed texts. The fields are in the order of writing.

    Where a field has alternatives, the model may write any of them, and `write` takes the first.
    """

    starts: Mapping[str, str]  # each opener, and the text between it and the first call
    before_name: str = ""
    name_suffixes: tuple[str, ...] = ("",)
    after_name: str = ""
    arguments: ArgumentFormat = _JSON
    argument_suffixes: tuple[str, ...] = ("",)
    after_arguments: str = ""
    separator: str = ""  # between calls. Without one, a reply has a single call
    other_separators: tuple[str, ...] = ()
    end: str = ""
    markers: tuple[str, ...] = ()
    follows_text: bool = True

    def write(self, calls: Sequence[Call]) -> str:
        opener, start = next(iter(self.starts.items()))
        return opener + start + self.separator.join(map(self._write_one, calls)) + self.end

    def openers(self, functions: Sequence[Function]) -> list[str]:
        return list(self.starts)

    def call_rules(self, tools: Tools, markers: Markers) -> list[str]:
        literal, starts = markers.literal, list(enumerate(self.starts.items()))
        separator = markers.one_of([self.separator, *self.other_separators])
        more = f"({separator} call)*" if tools.parallel and self.separator else ""
        calls = (
            f"{literal(self.before_name + function.name)} after_name arguments_{index}"
            for index, function in enumerate(tools.callable)
        )
        return [
            "calls: "
            + " | ".join(f"{literal(opener)} opened_calls_{index}" for index, (opener, _) in starts),
            *(f"opened_calls_{index}: {literal(start)} all_calls" for index, (_, start) in starts),
            f"all_calls: call {more} {literal(self.end)}",
            f"call: ({' | '.join(calls)}) after_arguments",
            f"after_name: {_any_suffix(self.name_suffixes, self.after_name, markers)}",
            f"after_arguments: {_any_suffix(self.argument_suffixes, self.after_arguments, markers)}",
        ]

    def parse(self, reply: Reply, opener: str, tools: Tools) -> Step[None]:
        functions = {function.name: function for function in tools.callable}
        before_call = [self.starts[opener]]
        while (yield from reply.accept(*(each + self.before_name for each in before_call))) is not None:
            name = yield from reply.collect_before(_AFTER_NAME)
            if name not in functions or (yield from reply.collect(self.after_name)) is None:
                return
            reply.start_call(name)
            yield from self.arguments.parse(reply, functions[name])
            yield from reply.collect(self.after_arguments)
            before_call = [self.separator, *self.other_separators]

    def _write_one(self, call: Call) -> str:
        head = self.before_name + call.name + self.name_suffixes[0].replace(ID, call.id) + self.after_name
        tail = self.argument_suffixes[0].replace(ID, call.id) + self.after_arguments
        return head + self.arguments.write(call.arguments) + tail


def _any_suffix(suffixes: Sequence[str], then: str, markers: Markers) -> str:
    parts = (map(markers.literal, (suffix + then).split(ID)) for suffix in suffixes)
    return " | ".join(" /[A-Za-z0-9]{9}/ ".join(each) or '""' for each in parts)


class BareJsonCall:
    """One JSON object, as the whole reply. Only a tool's name tells it from an answer in JSON."""

    arguments = _JSON
    follows_text = False
    _TAG = "<|python_tag|>"
    markers = (_TAG,)
    _HEADS = (
        '{"name": "%s", "parameters": ',
        '{"name":"%s","parameters":',
        '{"type": "function", "name": "%s", "parameters": ',
    )

    def write(self, calls: Sequence[Call]) -> str:
        return "\n".join(self._HEADS[0] % call.name + _JSON.write(call.arguments) + "}" for call in calls)

    def openers(self, functions: Sequence[Function]) -> list[str]:
        return [self._TAG, *self._heads(functions)]

    def call_rules(self, tools: Tools, markers: Markers) -> list[str]:
        heads = (lark.one_of(self._heads([function])) for function in tools.callable)
        calls = " | ".join(f"{head} arguments_{index}" for index, head in enumerate(heads))
        return [f'calls: {markers.literal(self._TAG)}? ({calls}) "}}"']

    def parse(self, reply: Reply, opener: str, tools: Tools) -> Step[None]:
        heads = self._heads(tools.callable)
        if head := opener if opener in heads else (yield from reply.accept(*heads)):
            reply.start_call(heads[head].name)
            yield from _JSON.parse(reply, heads[head])

    def _heads(self, functions: Sequence[Function]) -> dict[str, Function]:
        return {head % function.name: function for function in functions for head in self._HEADS}
