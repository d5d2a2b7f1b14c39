"""The places in which a chat template may expect the list of tools."""

from collections.abc import Callable
from typing import Any, TypeAlias

from router_service.chat.formats.arguments import dump
from router_service.chat.formats.calls import Call
from router_service.chat.formats.table import Prompted
from router_service.chat.history import Rewrite
from router_service.chat.turns import Turn

ToolSpec: TypeAlias = dict[str, Any]  # a tool as OpenAI's API writes it
# Returns the messages, and the variables for the template.
ToolPrompt: TypeAlias = Callable[[list[Turn], list[ToolSpec]], tuple[list[Turn], dict[str, Any]]]


def in_variable(name: str) -> ToolPrompt:
    return lambda turns, tools: (turns, {name: tools})


def in_system_field(turns: list[Turn], tools: list[ToolSpec]) -> tuple[list[Turn], dict[str, Any]]:
    system, rest = _split_system(turns)
    return [system | {"tools": dump([tool["function"] for tool in tools])}, *rest], {}


def in_system_text(prompted: Prompted) -> ToolPrompt:
    """For a template that shows no tools. The text also says how to call them."""

    def list_tools(functions: list[dict[str, Any]]) -> str:
        example = prompted.calls.write([Call("its name", {"a parameter": "its value"})])
        return "\n".join(
            ["You can call these functions:", *map(dump, functions), "To call one, write:", example]
        )

    def show(turns: list[Turn], tools: list[ToolSpec]) -> tuple[list[Turn], dict[str, Any]]:
        system, rest = _split_system(turns)
        lead = system["content"] + "\n\n" if system is turns[0] else ""
        text = (prompted.list_tools or list_tools)([tool["function"] for tool in tools])
        return [{"role": "system", "content": lead + text}, *rest], {}

    return show


def with_rewrite(rewrite: Rewrite, prompt: ToolPrompt) -> ToolPrompt:
    """For a template that needs a change to the messages only if it is to list tools."""
    return lambda turns, tools: prompt(rewrite(turns), tools)


def with_descriptions(prompt: ToolPrompt) -> ToolPrompt:
    """For a template that fails on a tool with no description."""

    def describe(tool: ToolSpec) -> ToolSpec:
        return tool | {"function": {"description": ""} | tool["function"]}

    return lambda turns, tools: prompt(turns, list(map(describe, tools)))


def with_text_defaults(keyword: str, prompt: ToolPrompt) -> ToolPrompt:
    """For a template that takes a parameter's default for a string if the parameter has `keyword`."""

    def spell(schema: Any) -> Any:
        if not isinstance(schema, dict) or not schema.get(keyword):
            return schema
        default = schema.get("default", "")
        return schema if isinstance(default, str) else schema | {"default": dump(default)}

    def spell_all(tool: ToolSpec) -> ToolSpec:
        parameters = tool["function"].get("parameters", {})
        if not isinstance(properties := parameters.get("properties"), dict):
            return tool
        parameters = parameters | {"properties": {name: spell(each) for name, each in properties.items()}}
        return tool | {"function": tool["function"] | {"parameters": parameters}}

    return lambda turns, tools: prompt(turns, list(map(spell_all, tools)))


NATIVE = (in_variable("tools"), in_variable("xml_tools"), in_system_field)


def _split_system(turns: list[Turn]) -> tuple[Turn, list[Turn]]:
    return (
        (turns[0], turns[1:]) if turns[0]["role"] == "system" else ({"role": "system", "content": ""}, turns)
    )
