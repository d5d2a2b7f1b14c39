"""What JSON Schema's keywords mean: which ones rule out nothing, and how to say one by means of others."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from router_service.chat import schemas
from router_service.chat.schema_patterns import split_assertions
from router_service.chat.schemas import Schema, listed

# The keywords that can rule a value out. Any other is a note, or serves one of these.
ASSERTIONS = {
    *(
        "type",
        "enum",
        "const",
        "$ref",
        "$dynamicRef",
        "$recursiveRef",
        "allOf",
        "anyOf",
        "oneOf",
        "not",
        "if",
    ),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "pattern", "format"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "minItems", "maxItems"),
    *("uniqueItems", "contains"),
    *("properties", "patternProperties", "additionalProperties", "unevaluatedProperties", "propertyNames"),
    *("required", "minProperties", "maxProperties", "dependencies", "dependentRequired", "dependentSchemas"),
}

_STANDARD_FORMATS = {
    *(
        "date-time",
        "date",
        "time",
        "duration",
        "email",
        "idn-email",
        "hostname",
        "idn-hostname",
        "ipv4",
        "ipv6",
    ),
    *("uri", "uri-reference", "iri", "iri-reference", "uri-template", "uuid"),
    *("json-pointer", "relative-json-pointer", "regex"),
}
_FORMATS_OF_ANY_TEXT = ("password", "binary")
_UUID = "^[0-9a-fA-F]{8}-[0-9a-fA-F]{4}-%d[0-9a-fA-F]{3}-[89abAB][0-9a-fA-F]{3}-[0-9a-fA-F]{12}$"
_FORMAT_PATTERNS = {f"uuid{version}": _UUID % version for version in range(1, 9)} | {
    "uuid": "^[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$",
    "base64": "^(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$",
    "base64url": "^(?:[A-Za-z0-9_-]{4})*(?:[A-Za-z0-9_-]{2}(?:==)?|[A-Za-z0-9_-]{3}=?)?$",
}
_MAX_DEPTH = 8  # of a search for why two schemas are disjoint


class Substitute(NamedTuple):
    keywords: Schema  # to set in a schema in place of one. An allOf adds to the schema's own
    lost: tuple[str, ...] = ()  # the keywords that it then enforces in part, or not at all


def changes_nothing(keyword: str, schema: Schema) -> bool:
    value = schema[keyword]
    match keyword:
        case "propertyNames" if isinstance(value, dict) and value.get("type") == "string":
            return value.keys() & ASSERTIONS == {"type"}
        case "propertyNames" | "additionalProperties" | "unevaluatedProperties" | "unevaluatedItems":
            return allows_all(value)
        case "uniqueItems":
            return value is False or schema.get("maxItems") in (0, 1)
        case "format":  # zod names the pattern of each of its own formats
            parts = [schema, *listed(schema.get("allOf"))]
            has_pattern = any(isinstance(each, dict) and "pattern" in each for each in parts)
            is_named_pattern = has_pattern and str(value) not in _STANDARD_FORMATS
            return is_named_pattern or value in _FORMATS_OF_ANY_TEXT or "string" not in _types(schema)
        case "if":
            return not schema.keys() & {"then", "else"}
        case "not":
            return value is False
        case "required" | "minProperties" | "dependencies" | "dependentRequired" | "dependentSchemas":
            return not value
    return keyword not in ASSERTIONS


def allows_all(schema: Any) -> bool:
    return schema is True or (isinstance(schema, dict) and not schema.keys() & ASSERTIONS)


def substitutes(keyword: str, schema: Schema, root: Schema) -> Iterator[Substitute]:
    """From the best to the one that leaves the keyword out. None rules out a value that `schema` allows."""
    match keyword, schema[keyword]:
        case _ if changes_nothing(keyword, schema):
            yield Substitute({})
        case "pattern", str(pattern):
            rest, conditions, is_exact = split_assertions(pattern)
            also = {"allOf": [{"pattern": each} for each in conditions]} if conditions else {}
            yield Substitute({"pattern": rest} | also, () if is_exact else (keyword,))
            yield Substitute({"pattern": rest}, (keyword,))
        case "format", str(name) if name in _FORMAT_PATTERNS and "pattern" not in schema:
            yield Substitute({"pattern": _FORMAT_PATTERNS[name]})
        case "propertyNames", dict(names) if "patternProperties" not in schema:
            yield from _with_names(schemas.alternatives(names, root), schema)
        case "patternProperties", _ if not allows_all(schema.get("additionalProperties", True)):
            # The properties that it matched would count as additional ones.
            yield Substitute({"additionalProperties": True}, (keyword, "additionalProperties"))
    yield Substitute({}, (keyword,))


def _with_names(choices: list[Schema], schema: Schema) -> Iterator[Substitute]:
    """An object whose keys must each meet one of `choices`."""
    properties, others = schema.get("properties", {}), schema.get("additionalProperties", True)
    keywords = {keyword for each in choices for keyword in each.keys() & ASSERTIONS} - {"type"}
    if not isinstance(properties, dict) or not all("string" in _types(each) for each in choices):
        return
    if keywords <= {"enum", "const"} and all(map(schemas.values, choices)):
        names = [name for each in choices for name in schemas.values(each) if isinstance(name, str)]
        named = {name: properties.get(name, others) for name in names}
        yield Substitute({"properties": named, "additionalProperties": False})
    elif len(choices) == 1 and not properties:
        (own,) = choices
        if "pattern" in own:
            is_named = "format" in own and changes_nothing("format", own)
            pattern, held = str(own["pattern"]), {"pattern", "format"} if is_named else {"pattern"}
        elif str(own.get("format")) in _FORMAT_PATTERNS:
            pattern, held = _FORMAT_PATTERNS[own["format"]], {"format"}
        else:
            held = {"minLength", "maxLength"}
            pattern = rf"^[\s\S]{{{own.get('minLength', 0)},{own.get('maxLength', '')}}}$"
        lost = () if keywords <= held else ("propertyNames",)
        yield Substitute({"patternProperties": {pattern: others}, "additionalProperties": False}, lost)


def is_any_of(schema: Schema, root: Schema) -> bool:
    """Whether a schema's oneOf can be shown to mean anyOf, as that of a union with a discriminator does."""
    shared = {keyword: schema[keyword] for keyword in ("type", "required") if keyword in schema}
    choices = [shared | each if isinstance(each, dict) else each for each in listed(schema["oneOf"])]
    return all(_are_disjoint(*pair, root, _MAX_DEPTH) for pair in itertools.combinations(choices, 2))


def _are_disjoint(first: Any, second: Any, root: Schema, depth: int) -> bool:
    if first is False or second is False:
        return True
    if not depth or not isinstance(first, dict) or not isinstance(second, dict):
        return False
    if not (types := _types(first) & _types(second)):
        return True
    if (ours := schemas.values(first)) and (theirs := schemas.values(second)):
        return not any(value in theirs for value in ours)
    required = map(str, listed(first.get("required")) + listed(second.get("required")))
    if types == {"object"} and any(
        _are_disjoint(_property(first, name), _property(second, name), root, depth - 1) for name in required
    ):
        return True
    for own, other in ((first, second), (second, first)):
        if "$ref" in own:
            return _are_disjoint(schemas.resolve(own["$ref"], root), other, root, depth - 1)
        if choices := listed(own.get("anyOf", own.get("oneOf"))):
            return all(_are_disjoint(each, other, root, depth - 1) for each in choices)
        if parts := listed(own.get("allOf")):
            return any(_are_disjoint(each, other, root, depth - 1) for each in parts)
    return False


def _property(schema: Schema, name: str) -> Any:
    if isinstance(properties := schema.get("properties", {}), dict) and name in properties:
        return properties[name]
    return True if "patternProperties" in schema else schema.get("additionalProperties", True)


def _types(schema: Schema) -> set[str]:
    """Those that its own keywords allow. An integer counts as a number."""
    names = [name for value in schemas.values(schema) for name in schemas.types_of(value)]
    names = names or listed(schema.get("type")) or ["string", "number", "boolean", "null", "array", "object"]
    return {str(name).replace("integer", "number") for name in names}
