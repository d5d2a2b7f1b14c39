"""Schemas that pydantic writes, others in the shapes that zod writes, and random ones."""

import datetime
import enum
import ipaddress
import pathlib
import uuid
from decimal import Decimal
from typing import Annotated, Any, Literal, NamedTuple

import pydantic
from pydantic import BaseModel, Field


class Case(NamedTuple):
    """The schema of an object with one property, `x`, and values of it."""

    schema: dict
    good: Any
    bad: Any  # the grammar must rule it out
    lost: tuple[str, ...] = ()  # the keywords that can't be enforced


class Color(enum.StrEnum):
    RED = "red"
    BLUE = "blue"


class Leaf(BaseModel):
    kind: Literal["leaf"]


class Branch(BaseModel):
    kind: Literal["branch"]
    next: Annotated["Leaf | Branch", Field(discriminator="kind")]


class Stump(BaseModel):
    kind: Literal["stump"] = "stump"


class Root(BaseModel):
    kind: Literal["root"] = "root"


def _typed(annotation):
    return pydantic.create_model("Arguments", x=annotation).model_json_schema()


def _zod(schema):
    head = {"$schema": "http://json-schema.org/draft-07/schema#", "type": "object"}
    return head | {"properties": {"x": schema}, "required": ["x"], "additionalProperties": False}


_TEXT, _INTEGER = {"type": "string"}, {"type": "integer"}
_UUID4 = "123e4567-e89b-42d3-a456-426614174000"
_DECIMAL = r"^(?!^[-+.]*$)[+-]?0*"
_TAGGED = Field(discriminator="kind")


def _record(names):
    return _zod({"type": "object", "propertyNames": names, "additionalProperties": _INTEGER})


def _matching(pattern, **others):
    return _zod(_TEXT | others | {"pattern": pattern})


def _variant(name):
    return {"type": "object", "properties": {"k": {"const": name}}, "required": ["k"]}


CASES = {
    "Decimal": Case(_typed(list[Annotated[Decimal, Field(gt=0)]]), [1.5], [-1]),
    "Decimal of pydantic 2.12": Case(_matching(_DECIMAL + r"\d*\.?\d*$"), "1.50", "-."),
    "Decimal with digits": Case(
        _matching(_DECIMAL + r"(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)"), "1.50", "-.", ("pattern",)
    ),
    "set": Case(_typed(set[int]), [1, 2], ["a"], ("uniqueItems",)),
    "tuple": Case(_typed(tuple[int, bool]), [1, True], [1, 2]),
    "dict of enum": Case(_typed(dict[Color, int]), {"blue": 1}, {"green": 1}),
    "dict of Literal": Case(_typed(dict[Literal["a", "b"], int]), {"a": 1}, {"c": 1}),
    "dict of short keys": Case(_typed(dict[Annotated[str, Field(max_length=2)], int]), {"ab": 1}, {"abc": 1}),
    "dict of UUID": Case(_typed(dict[uuid.UUID, int]), {_UUID4: 1}, {"a": 1}),
    "dict of dates": Case(
        _typed(dict[datetime.date, int]), {"2024-02-29": 1}, {"a": "b"}, ("propertyNames",)
    ),
    "recursive union": Case(
        _typed(Annotated[Leaf | Branch, _TAGGED]),
        {"kind": "branch", "next": {"kind": "leaf"}},
        {"kind": "branch"},
    ),
    "union of optional tags": Case(
        _typed(Annotated[Stump | Root, _TAGGED]), {"kind": "root"}, {"kind": "leaf"}, ("oneOf",)
    ),
    "UUID4": Case(_typed(list[pydantic.UUID4]), [_UUID4], [4]),
    "Path": Case(_typed(Annotated[list[pathlib.Path], Field(deprecated=True)]), ["/a"], [1], ("format",)),
    "network": Case(_typed(list[ipaddress.IPv4Network]), ["10.0.0.0/8"], [1], ("format",)),
    "secrets": Case(_typed(tuple[pydantic.SecretStr, bytes]), ["a", "b"], ["a"]),
    "Json": Case(_typed(list[pydantic.Json[int]]), ["1"], [1]),
    "times": Case(_typed(tuple[datetime.date, datetime.timedelta]), ["2024-02-29", "P1D"], ["today", "P1D"]),
    "multiple": Case(_typed(Annotated[float, Field(gt=0, multiple_of=0.25)]), 0.75, 0.8),
    "record": Case(_record(_TEXT), {"a": 1}, {"a": "b"}),
    "record of a pattern": Case(_record(_TEXT | {"pattern": "^x"}), {"xa": 1}, {"a": 1}),
    "list of optionals": Case(_zod({"type": "array", "items": {"anyOf": [{"not": {}}, _TEXT]}}), ["a"], [1]),
    "old tuple": Case(_zod({"type": "array", "items": [_TEXT, _INTEGER], "maxItems": 2}), ["a", 1], [1, 1]),
    "set of one": Case(_zod({"type": "array", "uniqueItems": True, "maxItems": 1}), [1], [1, 1]),
    "email": Case(_matching(r"^(?!\.)(?!.*\.\.)[a-z.]+@[a-z]+\.org$"), "a.b@c.org", "a..b@c.org"),
    "password": Case(_matching(r"^(?=.*[A-Z])(?=.*\d).{4,}$"), "aB3d", "ab3d"),
    "any character": Case(_matching("^a[^]$"), "a\n", "a"),
    "optional for OpenAI": Case(
        _zod({"type": "array", "items": {"anyOf": [{"not": {"$ref": "#/definitions/OpenAiAnyType"}}, _TEXT]}})
        | {"definitions": {"OpenAiAnyType": {"type": ["string", "number", "boolean", "array", "null"]}}},
        ["a"],
        [1],
    ),
    "word": Case(_matching(r"\bcat\b"), "a cat", "a dog", ("pattern",)),
    "back-reference": Case(_matching(r"^(a|b)\1$", maxLength=2), "aa", "aaa", ("pattern",)),
    "own format": Case(_matching("^c[a-z]{3}$", format="cuid"), "cabc", "dabc"),
    "reference into a union": Case(
        _zod(
            {
                "type": "array",
                "items": [
                    {"oneOf": [_variant("a"), _variant("b")]},
                    {"$ref": "#/properties/x/items/0/oneOf/1"},
                ],
                "uniqueItems": True,
            }
        ),
        [{"k": "a"}, {"k": "b"}],
        [{"k": "a"}, {"k": "a"}],
        ("uniqueItems",),
    ),
}

_NAMES = ["a", "b", "ab"]
_SCALARS = [None, True, 0, 1, 2, 1.5, "", "a", "b", "ab", "aa", "a b"]
_PATTERNS = ["^a", "b$", "^(?=.*b)a", "^(?!b)", "(?<=a)b", r"\bb", r"(a)\1", "^(?=a)a|b"]


def random_value(rng, depth=2):
    kind = rng.randrange(4) if depth else 0
    if kind < 2:
        return rng.choice(_SCALARS)
    if kind == 2:
        return [random_value(rng, depth - 1) for _ in range(rng.randrange(3))]
    return {name: random_value(rng, depth - 1) for name in _NAMES if rng.random() < 0.4}


def random_schema(rng, depth=2):
    def part():
        return (
            random_schema(rng, depth - 1) if depth and rng.random() < 0.85 else rng.choice([True, {}, False])
        )

    def parts():
        return [part() for _ in range(rng.randint(1, 3))]

    def one_of(*values):
        return lambda: rng.choice(values)

    keywords = {
        "type": one_of("string", "object", "array", "integer", ["string", "null"]),
        "enum": lambda: rng.sample(_SCALARS[2:], 3),
        "pattern": one_of(*_PATTERNS),
        "format": one_of("path", "password"),
        "required": lambda: [rng.choice(_NAMES)],
        "uniqueItems": one_of(True, False),
        "dependentRequired": lambda: {"a": ["b"]},
        "propertyNames": one_of(
            _TEXT, {"enum": ["a", "b"]}, {"pattern": "^a"}, {"maxLength": 1}, {"not": _TEXT}
        ),
        "properties": lambda: {name: part() for name in _NAMES[: rng.randint(1, 2)]},
        "patternProperties": lambda: {
            pattern: part() for pattern in rng.sample(_PATTERNS, rng.randint(1, 2))
        },
        **dict.fromkeys(["minimum", "maxLength", "maxItems", "minProperties", "maxProperties"], one_of(1, 2)),
        **dict.fromkeys(["items", "additionalProperties", "not", "if", "then", "contains"], part),
        **dict.fromkeys(["allOf", "anyOf", "oneOf", "prefixItems"], parts),
    }
    return {name: keywords[name]() for name in rng.sample(sorted(keywords), rng.randint(1, 2 + depth))}
