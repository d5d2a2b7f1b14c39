"""Makes a schema that llguidance refuses into one that it takes, and that allows all that the first did.

llguidance itself says what it can enforce, so this is for a child process.
"""

import functools
import json
from collections.abc import Callable
from typing import Any

from router_service.chat import lark, schema_keywords, schemas
from router_service.chat.schema_keywords import ASSERTIONS, Substitute
from router_service.chat.schemas import DEFINITIONS, Schema, listed, place_in

Fault = Callable[[Schema], str | None]  # why a schema doesn't compile

_NAMES = {"$id", "id", "$anchor", "$schema", *DEFINITIONS}
_COMBINERS = ("$ref", "allOf", "anyOf", "oneOf")
# These fail only if they are malformed.
_BASIC = {"type", "enum", "const", "properties", "additionalProperties", "required"}
_BASIC |= {"items", "prefixItems", "additionalItems"}
# Of keywords that don't compile together, the earlier stays. Those not listed come last.
_ORDER = ("patternProperties", "propertyNames", "pattern", "minLength", "maxLength", "format")
# What llguidance says of a schema that is itself wrong. No keyword is left out to hide that.
_UNSATISFIABLE, _MALFORMED = "Unsatisfiable schema", "Expected "
_ZODS_ANYTHING = {"$ref": "#/definitions/OpenAiAnyType"}  # from zod-to-json-schema, with its target "openAi"


def loosen(field: str, schema: Schema, whole_fault: Fault) -> tuple[Schema, list[str]]:
    """Return the new schema, and the places of the keywords that it doesn't enforce.

    It still has a fault if the first is malformed, or too large, or allows no value.
    """
    root: Schema = json.loads(json.dumps(schema))
    parts = list(schemas.walk(root, root))
    _define_targets([part for _, part in parts], root)
    text_fault = functools.cache(lambda text: lark.fault(f"start: {text}"))
    lost = [
        place_in(place, keyword)
        for place, part in parts
        for keyword in _fit(part, root, lambda own: text_fault(lark.json_value(field, _without_parts(own))))
    ]
    lost += _uncombine(parts, lambda: whole_fault(_pruned(root)))
    return _pruned(root), lost


def _define_targets(parts: list[Schema], root: Schema) -> None:
    """Point each $ref at a definition, since any other part may be moved or left out."""
    names: dict[str, str] = {}
    for part in parts:
        ref = part.get("$ref")
        target, steps = schemas.resolve(ref, root), str(ref).split("/")[1:]
        is_defined = not steps or (len(steps) == 2 and steps[0] in DEFINITIONS)
        if target is None or is_defined or not isinstance(defined := root.setdefault("$defs", {}), dict):
            continue
        if (name := names.get(str(ref))) is None:
            name = f"part{len(names)}"
            while name in defined:
                name += "_"
            names[str(ref)], defined[name] = name, target
        part["$ref"] = f"#/$defs/{name}"


def _fit(schema: Schema, root: Schema, fault: Fault) -> list[str]:
    """Change the schema's own keywords in place, and return those that are lost."""
    given, lost = dict(schema), list[str]()
    if _allows_nothing(schema):
        return lost
    if "oneOf" in schema:
        lost += [] if schema_keywords.is_any_of(schema, root) else ["oneOf"]
        _widen_one_of(schema)
    # A note goes too. Beside a $ref, llguidance takes one that it doesn't know for a schema to combine.
    for keyword in schema.keys() - ASSERTIONS - _NAMES:
        del schema[keyword]
    kept = {keyword: value for keyword, value in schema.items() if keyword in _BASIC}
    for keyword in sorted(sorted(schema.keys() & ASSERTIONS - _BASIC - set(_COMBINERS)), key=_rank):
        reason = fault(kept | {keyword: given[keyword]}) or ""
        # A format is llguidance's reading of a name, so it yields to a pattern that contradicts it.
        if not reason or reason.startswith(_MALFORMED) or (_UNSATISFIABLE in reason and keyword != "format"):
            kept[keyword] = given[keyword]
            continue
        *better, last = schema_keywords.substitutes(keyword, given, root)
        chosen = next((each for each in better if _helps(each, kept, fault)), last)
        del schema[keyword]
        for each in (kept, schema):
            each.update(_adding(each, chosen.keywords))
        lost += chosen.lost
    return lost


def _rank(keyword: str) -> int:
    return _ORDER.index(keyword) if keyword in _ORDER else len(_ORDER)


def _helps(substitute: Substitute, kept: Schema, fault: Fault) -> bool:
    return fault(_adding(kept, substitute.keywords)) in (None, fault(kept))


def _adding(schema: Schema, keywords: Schema) -> Schema:
    both = {"allOf": listed(schema.get("allOf")) + keywords["allOf"]} if "allOf" in keywords else {}
    return schema | keywords | both


def _widen_one_of(schema: Schema) -> None:
    """Keywords keep their order, which decides that of an object's properties."""
    if "anyOf" in schema:
        schema.update(_adding(schema, {"allOf": [{"anyOf": schema.pop("oneOf")}]}))
    else:
        _set(schema, {"anyOf" if keyword == "oneOf" else keyword: value for keyword, value in schema.items()})


def _without_parts(schema: Schema) -> Schema:
    """With any value allowed for its properties and items, so that it compiles quickly, and by itself."""

    def any_value(part: Any) -> Any:
        if isinstance(part, list):
            return list(map(any_value, part))
        return not _allows_nothing(part) if isinstance(part, dict) else part

    bare = dict(schema)
    for keyword in schema.keys() & {"additionalProperties", "items", "prefixItems", "additionalItems"}:
        bare[keyword] = any_value(schema[keyword])
    for keyword in schema.keys() & {"properties", "patternProperties"}:
        if isinstance(schema[keyword], dict):
            bare[keyword] = {name: any_value(part) for name, part in schema[keyword].items()}
    return bare


def _uncombine(parts: list[tuple[str, Schema]], fault: Callable[[], str | None]) -> list[str]:
    """Leave out what joins schemas that compile only apart, and each $ref to another document."""
    if not (reason := fault()) or _UNSATISFIABLE in reason:
        return []
    joints = [(place, part, keyword) for place, part in parts for keyword in part if _is_joint(keyword, part)]
    given = {place: dict(part) for place, part, _ in joints}
    for _, part, keyword in joints:
        del part[keyword]
    if fault():  # its cause lies elsewhere
        for place, part, _ in joints:
            _set(part, given[place])
        return []
    lost = []
    for place, part, keyword in joints:
        _set(part, {name: value for name, value in given[place].items() if name in part or name == keyword})
        if fault():
            del part[keyword]
            lost.append(place_in(place, keyword))
    return lost


def _is_joint(keyword: str, schema: Schema) -> bool:
    if keyword == "$ref" and not str(schema[keyword]).startswith("#"):
        return True
    return keyword == "allOf" or (keyword in _COMBINERS and len(schema.keys() & ASSERTIONS) > 1)


def _set(schema: Schema, keywords: Schema) -> None:
    schema.clear()
    schema.update(keywords)


def _allows_nothing(schema: Schema) -> bool:
    """zod writes a value that can only be absent as "not anything"."""
    return schema_keywords.allows_all(schema.get("not", False)) or schema.get("not") == _ZODS_ANYTHING


def _pruned(root: Schema) -> Schema:
    def prune(schema: Schema) -> Schema | bool:
        if _allows_nothing(schema):
            return False
        choices = [each for each in listed(schema.get("anyOf")) if each is not False]
        return schema | {"anyOf": choices} if choices and isinstance(schema["anyOf"], list) else schema

    pruned = schemas.rewrite(root, prune)
    return {"allOf": [False]} if pruned is False else dict(pruned)
