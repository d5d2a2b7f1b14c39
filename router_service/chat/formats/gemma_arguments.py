"""Arguments like JSON, but with bare keys, and with unescaped strings between two <|"|> markers."""

import itertools
import re
from typing import Any

from router_service.chat import lark, schemas
from router_service.chat.formats.arguments import dump, pass_string
from router_service.chat.markers import NO_MARKERS, Markers
from router_service.chat.reply import Reply
from router_service.chat.scanner import Step
from router_service.chat.schema_keywords import ASSERTIONS, changes_nothing, is_any_of
from router_service.chat.schemas import NOTES, Schema, listed
from router_service.chat.tools import Function

QUOTE = '<|"|>'
_BARE_KEY = r'[^\s"<:,{}\[\]][^\n"<:,{}\[\]]*'
_AFTER_WORD = re.compile(r"[:,}\]]")
_NULL = '("null" | "None")'  # the chat template writes it as Python would
_NUMBER = r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/"

_IGNORED = NOTES | {"$defs", "definitions"}
_NUMBER_KEYWORDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_SIZE_KEYWORDS = {"minLength", "maxLength", "minItems", "maxItems"}
_KEYWORDS = {"type", "properties", "required", "additionalProperties", "items"}
_KEYWORDS |= _NUMBER_KEYWORDS | _SIZE_KEYWORDS
# Only JSON could enforce these, which for a tool that isn't strict is not worth a syntax new to the model.
_MINOR_KEYWORDS = {"format", "minProperties", "maxProperties"}
_TYPES = ("string", "number", "boolean", "null", "array", "object")


class GemmaArguments:
    def write(self, arguments: dict[str, Any]) -> str:
        return _write(arguments)

    def rules(self, rule: str, function: Function, markers: Markers) -> list[str]:
        return _Grammar(rule, function, markers).rules()

    def unenforced(self, function: Function) -> list[str]:
        grammar, schema = _Grammar("start", function, NO_MARKERS), function.enforced_schema()
        grammar.rules()
        return [
            schemas.place_in(place, keyword)
            for place, each in (schemas.walk(schema, schema) if grammar.passed_over else ())
            for keyword in grammar.passed_over.get(dump(each), ())
        ]

    def parse(self, reply: Reply, function: Function) -> Step[None]:
        """Plain JSON is read too, since the grammar falls back on it."""
        depth = 0
        while character := (yield from reply.peek()):
            if (yield from reply.accept(QUOTE)):
                yield from pass_string(reply, QUOTE)
            elif character == '"':
                yield from reply.pass_json(reply.add_arguments)
            elif mark := (yield from reply.accept(*"{}[]:, ")):
                reply.add_arguments(f"{mark} " if mark in ":," else mark.strip())
                depth += (mark in "{[") - (mark in "}]")
                if not depth:
                    return
            elif (word := (yield from reply.collect_before(_AFTER_WORD))) is not None:
                is_key = (yield from reply.peek()) == ":"
                reply.add_arguments(dump(word) if is_key else word.replace("None", "null"))


class _Grammar:
    """Translates a function's schema. A part that it can't express has to be written as JSON."""

    def __init__(self, rule: str, function: Function, markers: Markers) -> None:
        self.passed_over: dict[str, list[str]] = {}  # keywords, by their schema as JSON
        self._function = function
        self._markers = markers
        self._names = (f"{rule}_{index}" for index in itertools.count())
        self._rule_by_schema: dict[str, str] = {}
        # A list of work to do, since references may chain further than Python can recurse.
        self._pending: list[tuple[str, Any]] = [(rule, function.enforced_schema())]
        self._lines: list[str] = []

    def rules(self) -> list[str]:
        while self._pending:
            rule, schema = self._pending.pop()
            expression = self._translate({} if schema is True else schema) or self._as_json(schema)
            self._lines.append(f"{rule}: {expression}")
        return self._lines

    def _value(self, schema: Any) -> str:
        if (key := dump(schema)) not in self._rule_by_schema:
            self._rule_by_schema[key] = rule = next(self._names)
            self._pending.append((rule, schema))
        return self._rule_by_schema[key]

    def _define(self, expression: str) -> str:
        rule = next(self._names)
        self._lines.append(f"{rule}: {expression}")
        return rule

    def _as_json(self, schema: Any) -> str:
        return lark.json_value("tools", schemas.by_itself(schema, self._function.schema), compact=True)

    def _translate(self, schema: Any) -> str | None:
        if not isinstance(schema, dict):
            return None
        if self._function.strict:
            return self._of_keywords(schema, schema.keys() - _IGNORED)
        if expression := self._of_keywords(schema, schema.keys() & ASSERTIONS - _MINOR_KEYWORDS):
            lost = [each for each in schema if each in _MINOR_KEYWORDS and not changes_nothing(each, schema)]
            if "oneOf" in schema and not is_any_of(schema, self._function.schema):
                lost.append("oneOf")
            if lost:
                self.passed_over[dump(schema)] = lost
        return expression

    def _of_keywords(self, schema: Schema, keywords: set[str]) -> str | None:
        if keywords <= _KEYWORDS:
            return self._of_types(schema)
        match sorted(keywords):
            case ["$ref"] if (target := schemas.follow(schema["$ref"], self._function.schema)) is not None:
                return self._value(target)
            case ["allOf"] if len(listed(schema["allOf"])) == 1:
                return self._value(*listed(schema["allOf"]))
            case ["anyOf" | "oneOf" as keyword] if keyword == "anyOf" or self._never_overlap(schema[keyword]):
                return " | ".join(map(self._value, listed(schema[keyword])))
            case ["const" | "enum"] | ["const" | "enum", "type"]:
                return self._constants(schema)
        return None

    def _never_overlap(self, choices: Any) -> bool:
        """Whether oneOf may be read as anyOf."""
        types = [schemas.types(each, self._function.schema) or set(_TYPES) for each in listed(choices)]
        kinds = [kind for each in types for kind in {name.replace("integer", "number") for name in each}]
        return len(kinds) == len(set(kinds)) or not self._function.strict

    def _constants(self, schema: Schema) -> str | None:
        types = set(map(str, listed(schema.get("type", list(_TYPES)))))
        values = [value for value in schemas.values(schema) if schemas.types_of(value) & types]
        if any(isinstance(value, dict | list) or QUOTE in str(value) for value in values):
            return None
        return " | ".join(map(self._constant, values))

    def _constant(self, value: Any) -> str:
        if isinstance(value, str):
            quote = self._markers.literal(QUOTE)
            return f"{quote} {lark.literal(value)} {quote}"
        return _NULL if value is None else lark.literal(dump(value))

    def _of_types(self, schema: Schema) -> str | None:
        if any(type(schema[size]) is not int or schema[size] < 0 for size in schema.keys() & _SIZE_KEYWORDS):
            return None
        choices = [self._of_type(name, schema) for name in listed(schema.get("type")) or _TYPES]
        return " | ".join(filter(None, choices)) if all(choices) else None

    def _of_type(self, name: Any, schema: Schema) -> str | None:
        match name:
            case "null":
                return _NULL
            case "boolean":
                return '"true" | "false"'
            case "integer" | "number":
                bounds = {keyword: schema[keyword] for keyword in sorted(schema.keys() & _NUMBER_KEYWORDS)}
                is_any = name == "number" and not bounds
                return _NUMBER if is_any else self._define(self._as_json({"type": name} | bounds))
            case "string":
                rule, low, high = next(self._names), schema.get("minLength", 0), schema.get("maxLength", "")
                self._lines += self._markers.until(rule, f"/(?s:.{{{low},{high}}})/", QUOTE)
                return f"{self._markers.literal(QUOTE)} {rule}"
            case "array" if not isinstance(schema.get("items"), list):
                low, high = schema.get("minItems", 0), schema.get("maxItems")
                return f'"[" {_series(self._value(schema.get("items", {})), low, high)} "]"'
            case "object":
                return self._object(schema)
        return None

    def _object(self, schema: Schema) -> str | None:
        others, required = (
            schema.get("additionalProperties", {}),
            set(map(str, listed(schema.get("required")))),
        )
        if not isinstance(properties := schema.get("properties", {}), dict):
            return None
        properties = dict.fromkeys(sorted(required), others) | properties
        if not properties and others is not False:
            pair = f'/{_BARE_KEY}/ ":" {self._value(others)}'
            return f'"{{" {_series(pair, 0, None)} "}}"'
        # From the last property back. `first` is the rest of an object that is still empty, so it has no
        # leading comma, and `later` is the rest of one that isn't.
        first = later = '"}"'
        for name in sorted(properties, key=str.lower)[::-1]:
            if properties[name] is False and name not in required:
                continue
            pair = f"{lark.literal(_key(name) + ':')} {self._value(properties[name])}"
            first = self._define(f"{pair} {later}" + f" | {first}" * (name not in required))
            later = self._define(f'("," {pair})' + "?" * (name not in required) + f" {later}")
        return f'"{{" {first}'


def _series(item: str, low: int, high: int | None) -> str:
    """From `low` to `high` items, with commas between them."""
    if high == 0:
        return ""
    more = f'("," {item}){{{max(low - 1, 0)},{"" if high is None else high - 1}}}' if high != 1 else ""
    return f"({item} {more})" + "?" * (low == 0)


def _key(name: str) -> str:
    return name if re.fullmatch(_BARE_KEY, name) else dump(name)


def _write(value: Any) -> str:
    """Keys are sorted, as the chat template sorts them."""
    if isinstance(value, dict):
        return (
            "{" + ",".join(f"{_key(key)}:{_write(value[key])}" for key in sorted(value, key=str.lower)) + "}"
        )
    if isinstance(value, list):
        return "[" + ",".join(map(_write, value)) + "]"
    return QUOTE + value + QUOTE if isinstance(value, str) else dump(value)
