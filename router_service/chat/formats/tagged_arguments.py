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
    # In place of `after_key` if the value is JSON. Without it, only the schema tells a value's type.
    after_json_key: str = ""
    empty: str = ""  # what may stand in place of no arguments

    def write(self, arguments: dict[str, Any]) -> str:
        def pair(key: str, value: Any) -> str:
            after_json_key = self.after_json_key or self.after_key
            text = self.after_key + value if isinstance(value, str) else after_json_key + dump(value)
            return self.before_key + key + text + self.after_value

        return ("".join(pair(*each) for each in arguments.items()) or self.empty) + self.end

    def rules(self, rule: str, function: Function, markers: Markers) -> list[str]:
        schema, is_enforced = function.arguments, _is_enforced(function)
        required = listed(schema.get("required")) if is_enforced else []
        end = markers.literal(self.end)
        if self.empty and not required:
            end += f" | {markers.literal(self.empty + self.end)}"
        if not is_enforced:
            key = f"{markers.literal(self.before_key)} /[^{self.after_key[0]}\\n]+/"
            any_json: Schema | None = {} if self.after_json_key else None
            value, lines = self._value_rules(f"{rule}_any", "", lark.ANY_TEXT, any_json, markers)
            return [f"{rule}: ({key} ({value}))* {end}", *lines]

        parameters, lines = [], []
        for index, (name, own) in enumerate(schema.get("properties", {}).items()):
            if "\n" in name:
                raise InvalidRequestError(f"tools: {function.name} has a line break in a parameter's name")
            if own is False and name not in required:
                continue
            texts = _bare_texts(own, function.schema)
            needs_json = not texts
            if self.after_json_key:
                needs_json |= schemas.types(own, function.schema) != {"string"}
                texts = _bare_strings(own, function.schema)
            as_json = schemas.by_itself(own, function.schema) if needs_json else None
            pair, more = self._value_rules(f"{rule}_{index}", self.before_key + name, texts, as_json, markers)
            parameters.append(f"({pair})" + "?" * (name not in required))
            lines += more
        return [f"{rule}: {' '.join(parameters)} {end}", *lines]

    def _value_rules(
        self, rule: str, lead: str, texts: str | None, as_json: Schema | None, markers: Markers
    ) -> tuple[str, list[str]]:
        """An expression for `lead` and then a value, bare or in JSON, and the rules that it needs."""
        choices, lines = [], []
        if texts:
            choices.append(f"{markers.literal(lead + self.after_key)} {rule}")
            lines += markers.until(rule, texts, self.after_value)
        if as_json is not None:
            before = markers.literal(lead + (self.after_json_key or self.after_key))
            choices.append(f"{before} {rule}_json {markers.literal(self.after_value)}")
            lines.append(f"{rule}_json: {lark.json_value('tools', as_json)}")
        return " | ".join(choices), lines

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
        separator, after_keys = "", [self.after_key, self.after_json_key or self.after_key]
        next_markers = self.before_key, self.end, self.empty + self.end
        while (marker := (yield from reply.accept(*next_markers))) == self.before_key:
            pieces: list[str] = []
            if not (after_key := (yield from reply.pass_on(pieces.append, *after_keys))):
                return
            name = "".join(pieces)
            reply.add_arguments(f"{separator}{dump(name)}: ")
            yield from self._parse_value(reply, function, name, after_key)
            separator = ", "
        reply.add_arguments("}" if marker else "")

    def _parse_value(self, reply: Reply, function: Function, name: str, after_key: str) -> Step[None]:
        schema = function.arguments.get("properties", {}).get(name)
        types = schemas.types(schema, function.schema)
        if self.after_json_key:
            is_json, types = after_key == self.after_json_key, {"string"}
        else:
            is_json = _is_enforced(function) and not _bare_texts(schema, function.schema)
        if is_json:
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
        if not _can_be_bare(each):
            return None
        values = schemas.values(each) or [
            value for name in listed(each["type"]) for value in _VALUES_OF_TYPE.get(name, [])
        ]
        words = (word for value in values if not isinstance(value, str) for word in (dump(value), str(value)))
        texts += [*_strings(each), *map(lark.literal, words)]
    return " | ".join(texts)


def _bare_strings(schema: Any, root: Schema) -> str:
    """Those of a value's strings that it takes no JSON to enforce."""
    if schema is True or (isinstance(schema, dict) and schema.keys() <= NOTES):
        return lark.ANY_TEXT
    choices = filter(None, schemas.alternatives(schema, root))  # an empty one could not be followed
    return " | ".join(text for each in choices if _can_be_bare(each) for text in _strings(each))


def _can_be_bare(schema: Schema) -> bool:
    if schema.keys() - NOTES - _BARE_KEYWORDS:
        return False
    if schema.keys() & {"enum", "const"} and schema.keys() & {"minLength", "maxLength"}:
        return False
    return f"{schema.get('minLength', 0)}{schema.get('maxLength', '')}".isdigit()


def _strings(schema: Schema) -> list[str]:
    if "string" not in listed(schema.get("type", "string")):
        return []
    if schema.keys() & {"enum", "const"}:
        return [lark.literal(value) for value in schemas.values(schema) if isinstance(value, str)]
    return [f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/"]
