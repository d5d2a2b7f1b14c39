"""DeepSeek's formats of calls. Their bars are U+FF5C, and their low lines U+2581."""

# ruff: noqa: RUF001

from dataclasses import replace
from typing import Any

from router_service.chat.formats.arguments import JsonArguments, dump
from router_service.chat.formats.calls import DelimitedCalls
from router_service.chat.formats.tagged_arguments import TaggedArguments

CALLS_BEGIN, _CALLS_END = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
_CALL_BEGIN, _CALL_END = "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"
_SEPARATOR = "<｜tool▁sep｜>"
_DSML = "｜DSML｜"

V3_1 = DelimitedCalls(
    starts={CALLS_BEGIN: _CALL_BEGIN},
    after_name=_SEPARATOR,
    arguments=JsonArguments(compact=True),
    after_arguments=_CALL_END,
    separator=_CALL_BEGIN,
    # The separator and the end start with the same long text. With no third choice, llguidance would dictate
    # that text in small tokens, and so forbid the one token that the model has for each.
    other_separators=(f"\n{_CALL_BEGIN}",),
    end=_CALLS_END,
    markers=(CALLS_BEGIN, _CALLS_END, _CALL_BEGIN, _CALL_END, _SEPARATOR),
)
V3 = replace(
    V3_1,
    before_name=f"function{_SEPARATOR}",
    after_name="\n```json\n",
    after_arguments=f"\n```{_CALL_END}",
    separator=f"\n{_CALL_BEGIN}",
    other_separators=(),
)


def dsml(block: str) -> DelimitedCalls:
    """The model writes an empty line before the block, even if no text comes first."""
    opener, invoke = f"<{_DSML}{block}>", f'\n<{_DSML}invoke name="'
    return DelimitedCalls(
        starts={f"\n\n{opener}": invoke, opener: invoke},
        after_name='">',
        arguments=TaggedArguments(
            before_key=f'\n<{_DSML}parameter name="',
            after_key='" string="true">',
            after_json_key='" string="false">',
            after_value=f"</{_DSML}parameter>",
            empty="\n",
            end=f"\n</{_DSML}invoke>",
        ),
        separator=invoke,
        end=f"\n</{_DSML}{block}>",
        markers=(_DSML,),
    )


def list_tools_for_v3_1(functions: list[dict[str, Any]]) -> str:
    """The text on which V3.1 was trained. Its model card has it, and its template doesn't."""
    entries = (
        f"### {each['name']}\nDescription: {each.get('description', '')}\n\n"
        f"Parameters: {dump(each['parameters'])}\n\n"
        for each in functions
    )
    return (
        f"## Tools\nYou have access to the following tools:\n\n{''.join(entries)}"
        "IMPORTANT: ALWAYS adhere to this exact format for tool use:\n"
        f"{CALLS_BEGIN}{_CALL_BEGIN}tool_call_name{_SEPARATOR}tool_call_arguments{_CALL_END}"
        f"{{additional_tool_calls}}{_CALLS_END}\n\n"
        "Where:\n"
        "- `tool_call_name` must be an exact match to one of the available tools\n"
        "- `tool_call_arguments` must be valid JSON that strictly follows the tool's Parameters Schema\n"
        "- For multiple tool calls, chain them directly without separators or spaces"
    )
