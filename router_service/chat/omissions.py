"""Finds the parts of a chat that its prompt would leave out.

Templates trim, quote and escape text, and a short text may be anywhere in a prompt by chance. So this renders
a chat of the same shape, in which each text is a numbered tag, and looks for the tags.
"""

import re
from collections.abc import Callable
from typing import Any

from router_service.chat.tool_prompts import ToolSpec
from router_service.chat.turns import Turn

_TAG = re.compile(r"kvrelay_(\d+)_tag")
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}


def find_omissions(
    render: Callable[[list[Turn], list[ToolSpec]], str], turns: list[Turn], *, with_tools: bool
) -> list[str]:
    """The request's fields that are not shown. Reasoning doesn't count, as templates drop it on purpose."""
    fields: list[str] = []

    def tag(field: str) -> str:
        fields.append(field)
        return f"kvrelay_{len(fields) - 1}_tag"

    def tag_call(field: str, call: dict[str, Any]) -> dict[str, Any]:
        return call | {"function": call["function"] | {"arguments": {"key": tag(field)}}}

    tagged = [dict(turn) for turn in turns]
    for index, turn in enumerate(tagged):
        if turn["content"].strip():
            turn["content"] = tag(f"messages[{index}].content")
        if calls := turn.get("tool_calls"):
            turn["tool_calls"] = [
                tag_call(f"messages[{index}].tool_calls[{place}]", call) for place, call in enumerate(calls)
            ]
    functions = [{"name": tag("tools"), "description": "A tag.", "parameters": _SCHEMA}] if with_tools else []
    text = render(tagged, [{"type": "function", "function": function} for function in functions])
    shown = set(_TAG.findall(text))
    return [field for number, field in enumerate(fields) if str(number) not in shown]
