"""Checks a chat's tools, and works out which calls its reply may make."""

import functools
import re
from dataclasses import dataclass, replace
from typing import Any

import pydantic_core

from kvrelay_core.api import Chat, Tool
from kvrelay_core.errors import InvalidRequestError
from router_service.chat import schemas

_MAX_TOOLS = 256
_MAX_JSON_LENGTH = 1 << 21  # its parser holds the GIL
NAME_CHARACTERS = "A-Za-z0-9_.:/-"
_NAME = re.compile(f"[{NAME_CHARACTERS}]{{1,128}}")


@dataclass(frozen=True)
class Function:
    name: str
    description: str
    schema: dict[str, Any]
    strict: bool
    enforced: bool  # if not, any JSON object will do for its arguments

    @property
    def label(self) -> str:
        """What a trace calls it."""
        return f"tools.{self.name}"

    def with_schema(self, schema: dict[str, Any]) -> "Function":
        return replace(self, schema=schema)

    def for_template(self) -> dict[str, Any]:
        described = {"description": self.description} if self.description else {}
        return {"type": "function", "function": {"name": self.name, **described, "parameters": self.schema}}

    @functools.cached_property
    def arguments(self) -> dict[str, Any]:
        """The schema with a $ref at its top followed, and with every required property listed."""
        schema, target = self.schema, schemas.follow(self.schema.get("$ref"), self.schema)
        rest = {keyword: value for keyword, value in schema.items() if keyword != "$ref"}
        if isinstance(target, dict) and rest.keys() <= schemas.NOTES | {"type", "$defs", "definitions"}:
            schema = target | rest
        if not isinstance(properties := schema.get("properties", {}), dict):
            raise InvalidRequestError(f"tools: the properties of {self.name} must be an object")
        others = schema.get("additionalProperties", {})
        unlisted = {
            str(name): others
            for name in schemas.listed(schema.get("required"))
            if str(name) not in properties
        }
        return schema | {"properties": properties | unlisted} if unlisted else schema

    def enforced_schema(self) -> dict[str, Any]:
        """A function has no use for arguments that it doesn't list, unless its schema says so."""
        if not self.enforced:
            return {"type": "object"}
        schema = self.arguments
        is_whole = "properties" in schema and not schema.keys() & {"allOf", "anyOf", "oneOf", "$ref"}
        return ({"additionalProperties": False} if is_whole else {}) | schema | {"type": "object"}


@dataclass(frozen=True)
class Tools:
    shown: tuple[Function, ...] = ()  # in the prompt
    callable: tuple[Function, ...] = ()
    required: bool = False
    parallel: bool = True


def read_tools(chat: Chat) -> Tools:
    choice, name = chat.tool_choice, chat.tool_name
    if choice not in (None, "auto", "none", "required"):
        raise InvalidRequestError(f"tool_choice must be auto, none or required, not {choice[:100]!r}")
    if name is not None and choice not in (None, "required"):
        raise InvalidRequestError(f"tool_name forces a call, so tool_choice can't be {choice}")
    if len(chat.tools) > _MAX_TOOLS:
        raise InvalidRequestError(f"tools has {len(chat.tools)} entries; the limit is {_MAX_TOOLS}")
    functions: dict[str, Function] = {}
    for index, tool in enumerate(chat.tools):
        if tool.name in functions:
            raise InvalidRequestError(f"tools[{index}] is the second tool named {tool.name}")
        functions[tool.name] = _function(f"tools[{index}]", tool)
    shown = tuple(functions.values())

    if unknown := [each for each in chat.allowed_tools if each not in functions]:
        raise InvalidRequestError(f"allowed_tools has {unknown[0][:128]!r}, which is not among the tools")
    allowed_names = set(chat.allowed_tools or functions)
    allowed = tuple(each for each in shown if each.name in allowed_names)

    if name is not None:
        if name not in allowed_names:
            among = "allowed_tools" if name in functions else "the tools"
            raise InvalidRequestError(f"tool_name asks for {name[:128]!r}, which is not among {among}")
        return Tools(shown, (replace(functions[name], enforced=True),), required=True, parallel=False)
    parallel = chat.parallel_tool_calls is not False
    if choice == "required":
        if not shown:
            raise InvalidRequestError("tool_choice is required, but there are no tools")
        return Tools(shown, tuple(replace(each, enforced=True) for each in allowed), True, parallel)
    return Tools(shown, () if choice == "none" else allowed, False, parallel)


def json_object(field: str, text: str) -> dict[str, Any]:
    if len(text) > _MAX_JSON_LENGTH:
        raise InvalidRequestError(f"{field} has {len(text)} characters; the limit is {_MAX_JSON_LENGTH}")
    try:
        # Unlike the standard parser, it limits nesting and refuses lone surrogates.
        value = pydantic_core.from_json(text, allow_inf_nan=False)
    except ValueError as error:
        raise InvalidRequestError(f"{field} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise InvalidRequestError(f"{field} must be a JSON object, not {text[:40]}")
    return value


def _function(field: str, tool: Tool) -> Function:
    if not _NAME.fullmatch(tool.name):
        raise InvalidRequestError(
            f"{field} needs a name of 1 to 128 letters, digits or _.:/-, not {tool.name[:128]!r}"
        )
    schema = json_object(f"{field}.parameters", tool.parameters or "{}") or {
        "type": "object",
        "properties": {},
    }
    if schema.get("type", "object") != "object" or not isinstance(schema.get("properties", {}), dict):
        raise InvalidRequestError(f"{field}.parameters must describe an object, with properties by name")
    return Function(tool.name, tool.description, schema, tool.strict, enforced=tool.strict)
