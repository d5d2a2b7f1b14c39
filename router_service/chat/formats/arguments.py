"""How a call's arguments are written. Whatever their syntax, the user gets them as a JSON object."""

import json
from dataclasses import dataclass
from typing import Any, Protocol

from router_service.chat import lark
from router_service.chat.markers import Markers
from router_service.chat.reply import Reply
from router_service.chat.scanner import Step
from router_service.chat.tools import Function


class ArgumentFormat(Protocol):
    def write(self, arguments: dict[str, Any]) -> str: ...

    def rules(self, rule: str, function: Function, markers: Markers) -> list[str]:
        """Define `rule`. Other rules that it needs have names that start with it."""

    def unenforced(self, function: Function) -> list[str]:
        """The places of the keywords that `rules` passes over."""

    def parse(self, reply: Reply, function: Function) -> Step[None]:
        """Read one call's arguments, and give them to the reply as JSON."""


@dataclass(frozen=True)
class JsonArguments:
    compact: bool = False  # whether the model may leave out the spaces after commas and colons

    def write(self, arguments: dict[str, Any]) -> str:
        return dump(arguments)

    def rules(self, rule: str, function: Function, markers: Markers) -> list[str]:
        value = lark.json_value("tools", function.enforced_schema(), compact=self.compact)
        return [f"{rule}: {value}"]

    def unenforced(self, function: Function) -> list[str]:
        return []

    def parse(self, reply: Reply, function: Function) -> Step[None]:
        yield from reply.pass_json(reply.add_arguments)


def pass_string(reply: Reply, end: str) -> Step[None]:
    """Stream the bare text before `end` as a JSON string."""
    reply.add_arguments('"')
    if (yield from reply.pass_on(lambda text: reply.add_arguments(dump(text)[1:-1]), end)):
        reply.add_arguments('"')


def dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
