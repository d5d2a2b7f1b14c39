"""Arguments with tags around each key and value, in which strings stand bare and other values are JSON."""

from dataclasses import dataclass
from typing import Any

import pydantic_core

from kvrelay_core.errors import InvalidRequestError
from router_service.chat import lark, schemas
from router_service.chat.formats.arguments import dump, pass_string
from router_service.chat.markers import Markers
from router_service.chat.reply import Reply
from router_service.chat.scanner import Step
from router_service.chat.schema_keywords import changes_nothing, is_any_of
from router_service.chat.schemas import NOTES, Schema, listed, place_in
from router_service.chat.tools import Function

_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
_BARE_KEYWORDS = {"type", "enum", "const", "minLength", "maxLength"}
# Chat templates write a value that is no list or object as Python would.
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_VALUES_OF_TYPE: dict[str, list[Any]] = {"null": [None], "boolean": [True, False]}


@dataclass(frozen=True)
class TaggedArguments:
    before_key: str
    after_key: str
    after_value: str
    end: str  # of all the arguments

    def write(self, arguments: dict[str, Any]) -> str:
        texts = {key: value if isinstance(value, str) else dump(value) for key, value in arguments.items()}
        pairs = (
            self.before_key + key + self.after_key + text + self.after_value for key, text in texts.items()
        )
        return "".join(pairs) + self.end

    def rules(self, rule: str, function: Function, markers: Markers) -> list[str]:
        schema, end = function.arguments, markers.literal(self.end)
        if not _is_enforced(function):
            before_key, after_key = markers.literal(self.before_key), markers.literal(self.after_key)
            key = f"{before_key} /[^{self.after_key[0]}\\n]+/ {after_key}"
            value_rules = markers.until(f"{rule}_bare", lark.ANY_TEXT, self.after_value)
            return [f"{rule}: ({key} {rule}_bare)* {end}", *value_rules]

        parameters, lines, required = [], [], listed(schema.get("required"))
        for index, (name, own) in enumerate(schema.get("properties", {}).items()):
            if "\n" in name:
                raise InvalidRequestError(f"tools: {function.name} has a line break in a parameter's name")
            if own is False and name not in required:
                continue
            value = f"{rule}_{index}"
            if texts := _bare_texts(own, function.schema):
                lines += markers.until(value, texts, self.after_value)
            else:
                as_json = lark.json_value("tools", schemas.by_itself(own, function.schema))
                lines.append(f"{value}: {as_json}")
                value += f" {markers.literal(self.after_value)}"
            key = markers.literal(self.before_key + name + self.after_key)
            parameters.append(f"({key} {value})" + "?" * (name not in required))
        return [f"{rule}: {' '.join(parameters)} {end}", *lines]

    def unenforced(self, function: Function) -> list[str]:
        schema, root = function.arguments, function.schema
        held = _OBJECT_KEYWORDS if _is_enforced(function) else {"type"}
        places = [
            place_in("#", each) for each in schema if each not in held and not changes_nothing(each, schema)
        ]
        for name, own in schema.get("properties", {}).items():
            if _bare_texts(own, root):
                parts = schemas.walk(own, root, place_in("#", "properties", name))
                places += (
                    place_in(place, "oneOf")
                    for place, each in parts
                    if "oneOf" in each and not is_any_of(each, root)
                )
        return places

    def parse(self, reply: Reply, function: Function) -> Step[None]:
        reply.add_arguments("{")
        separator = ""
        while (marker := (yield from reply.accept(self.before_key, self.end))) == self.before_key:
            if (name := (yield from reply.collect(self.after_key))) is None:
                return
            reply.add_arguments(f"{separator}{dump(name)}: ")
            yield from self._parse_value(reply, function, function.arguments.get("properties", {}).get(name))
            separator = ", "
        reply.add_arguments("}" if marker else "")

    def _parse_value(self, reply: Reply, function: Function, schema: Any) -> Step[None]:
        types = schemas.types(schema, function.schema)
        if _is_enforced(function) and not _bare_texts(schema, function.schema):
            yield from reply.pass_json(reply.add_arguments)  # its strings may hold the closing tag
            yield from reply.pass_on(reply.add_arguments, self.after_value)
        elif types == {"string"}:
            yield from pass_string(reply, self.after_value)
        elif (text := (yield from reply.collect(self.after_value))) is not None:
            reply.add_arguments(_as_json(text, types))


def _as_json(text: str, types: set[str] | None) -> str:
    """Bare text is a string, unless it reads as another type that the schema allows."""
    source = _PYTHON_WORDS.get(text, text)
    try:
        value = pydantic_core.from_json(source, allow_inf_nan=False)
    except ValueError:
        return dump(text)
    fits = types is None or "string" not in types or types & schemas.types_of(value) - {"string"}
    return source.strip() if fits else dump(text)


def _is_enforced(function: Function) -> bool:
    schema = function.arguments
    return function.enforced and ("properties" in schema or schema.get("additionalProperties") is False)


def _bare_texts(schema: Any, root: Schema) -> str | None:
    """The bare texts that a value may be, or None if it takes JSON to enforce its schema."""
    types, texts = schemas.types(schema, root), list[str]()
    if not types or types - {"null"} not in ({"string"}, {"boolean"}):
        return None
    for each in schemas.alternatives(schema, root):
        values, has_length = schemas.values(each), each.keys() & {"minLength", "maxLength"}
        low, high = each.get("minLength", 0), each.get("maxLength", "")
        if each.keys() - NOTES - _BARE_KEYWORDS or (values and has_length) or not f"{low}{high}".isdigit():
            return None
        if not values:
            own_types = listed(each["type"])
            texts += [f"/(?s:.{{{low},{high}}})/"] * ("string" in own_types)
            values = [value for name in own_types for value in _VALUES_OF_TYPE.get(name, [])]
        words = [
            word
            for value in values
            for word in ([value] if isinstance(value, str) else [dump(value), str(value)])
        ]
        texts += map(lark.literal, words)
    return " | ".join(texts)
