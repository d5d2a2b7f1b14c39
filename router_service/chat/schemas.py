"""Reads and rewrites JSON schemas. They may be malformed: llguidance is the one to say so."""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias
from urllib.parse import unquote

Schema: TypeAlias = dict[str, Any]

NOTES = {"title", "description", "default", "examples", "deprecated", "$schema", "$comment"}
DEFINITIONS = ("$defs", "definitions")
_BY_NAME = {"properties", "patternProperties", *DEFINITIONS}
# The keywords whose schemas a value must meet. Under others, such as `not`, a looser schema may allow less.
_BINDING = {
    "properties",
    "patternProperties",
    "additionalProperties",
    "items",
    "prefixItems",
    "additionalItems",
}
_BINDING |= {"allOf", "anyOf", "oneOf"}
_DATA = NOTES | {"const", "enum"}
_MAX_ALTERNATIVES = 64
_JSON_TYPES = {
    str: {"string"},
    int: {"integer", "number"},
    float: {"number"},
    bool: {"boolean"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


def rewrite(schema: Any, change: Callable[[Schema], Schema | bool]) -> Any:
    """Apply `change` to a schema and to every one within it."""
    if isinstance(schema, list):
        return [rewrite(each, change) for each in schema]
    if not isinstance(schema, dict):
        return schema
    inner = {}
    for keyword, value in schema.items():
        if keyword in _BY_NAME and isinstance(value, dict):
            inner[keyword] = {name: rewrite(each, change) for name, each in value.items()}
        else:
            inner[keyword] = value if keyword in _DATA else rewrite(value, change)
    return change(inner)


def walk(schema: Any, root: Schema, place: str = "#") -> Iterator[tuple[str, Schema]]:
    """Each schema that binds a part of the value, once, with its place in `root`. It follows $refs."""
    pending, seen, has_named_ref = [(place, schema)], set(), False
    while pending:
        place, each = pending.pop()
        if not isinstance(each, dict) or id(each) in seen:
            continue
        seen.add(id(each))
        yield place, each
        if (target := resolve(each.get("$ref"), root)) is not None:
            pending.append((each["$ref"], target))
        elif "$ref" in each and not has_named_ref:  # it may be the $id or $anchor of any definition
            has_named_ref = True
            pending += (part for keyword in DEFINITIONS for part in _parts("#", keyword, root.get(keyword)))
        inner = [
            part for keyword in each if keyword in _BINDING for part in _parts(place, keyword, each[keyword])
        ]
        pending += inner[::-1]


def place_in(place: str, *steps: object) -> str:
    """A JSON pointer, so many steps on."""
    return "/".join([place, *(str(step).replace("~", "~0").replace("/", "~1") for step in steps)])


def _parts(place: str, keyword: str, value: Any) -> list[tuple[str, Any]]:
    if keyword in _BY_NAME and isinstance(value, dict):
        return [(place_in(place, keyword, name), each) for name, each in value.items()]
    if isinstance(value, list):
        return [(place_in(place, keyword, index), each) for index, each in enumerate(value)]
    return [(place_in(place, keyword), value)]


def by_itself(schema: Any, root: Schema) -> Schema:
    """A part of `root` as a document of its own, in which its $refs still hold."""

    def repoint(each: Schema) -> Schema:
        ref = each.get("$ref")
        return each | {"$ref": f"#/$defs/root{ref[1:]}"} if isinstance(ref, str) and ref[:1] == "#" else each

    moved = rewrite(schema, repoint)
    return {"allOf": [moved]} | ({"$defs": {"root": rewrite(root, repoint)}} if moved != schema else {})


def resolve(ref: Any, root: Schema) -> Any:
    """What a $ref within the document points to, or None."""
    first, *steps = unquote(str(ref)).split("/")
    target: Any = root if first == "#" else None
    for step in steps:
        if isinstance(target, list):
            target = {str(index): each for index, each in enumerate(target)}
        target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target


def follow(ref: Any, root: Schema) -> Any:
    """`resolve`, for a $ref of plain names. A call's format writes the value of any other in JSON."""
    first, *steps = str(ref).split("/")
    target: Any = root if first == "#" else None
    for step in steps:
        target = target.get(step) if isinstance(target, dict) else None
    return target


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """Follow $ref and the like where they stand alone. What can't be followed becomes the empty schema."""
    found, pending = list[Schema](), [schema]
    for _ in range(_MAX_ALTERNATIVES):
        if not pending:
            return found
        each = pending.pop()
        match sorted(each.keys() - NOTES) if isinstance(each, dict) else []:
            case ["$ref"]:
                pending.append(follow(each["$ref"], root))
            case ["anyOf" | "oneOf" as keyword]:
                pending += listed(each[keyword])
            case ["allOf"] if len(listed(each["allOf"])) == 1:
                pending += listed(each["allOf"])
            case keywords:
                found.append(each if keywords else {})
    return [{}]


def types(schema: Any, root: Schema) -> set[str] | None:
    """The JSON types that a value may have, or None if its schema doesn't say."""
    found: set[str] = set()
    for each in alternatives(schema, root):
        own = {name for value in values(each) for name in types_of(value)}
        if not (own := own or set(map(str, listed(each.get("type"))))):
            return None
        found |= own
    return found or None


def types_of(value: Any) -> set[str]:
    return _JSON_TYPES[type(value)]


def values(schema: Schema) -> list[Any]:
    """The only ones that a schema allows, if it lists them."""
    return [schema["const"]] if "const" in schema else listed(schema.get("enum"))


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
