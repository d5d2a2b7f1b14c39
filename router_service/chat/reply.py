"""Splits one choice's text, as it comes, into reasoning, answer and tool calls."""

import secrets
from collections.abc import Callable
from dataclasses import replace

from kvrelay_core.api import ToolCall
from router_service.chat.markers import Markers, printable
from router_service.chat.scanner import Scanner, Step


class Reply(Scanner):
    """`parse` reads from the reply, and gives it the parts that it finds."""

    def __init__(self, parse: Callable[["Reply"], Step[None]], markers: Markers) -> None:
        super().__init__(markers)
        self.has_calls = False
        self._text = self._reasoning = ""
        self._calls: list[ToolCall] = []
        self._parser = parse(self)

    def push(self, text: str, *, last: bool) -> tuple[str, str, tuple[ToolCall, ...]]:
        """Return the answer, the reasoning and the pieces of calls that are now certain."""
        self._text, self._reasoning, self._calls = "", "", []
        self.feed(text, last=last)
        next(self._parser, None)
        return printable(self._text), printable(self._reasoning), tuple(self._calls)

    def add_text(self, text: str) -> None:
        self._text += text

    def add_reasoning(self, text: str) -> None:
        self._reasoning += text

    def start_call(self, name: str) -> None:
        self.has_calls = True
        self._calls.append(ToolCall(id=f"call_{secrets.token_hex(12)}", name=name))

    def add_arguments(self, text: str) -> None:
        if text:
            call = self._calls.pop() if self._calls else ToolCall()
            self._calls.append(replace(call, arguments=call.arguments + text))
