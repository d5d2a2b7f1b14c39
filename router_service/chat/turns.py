"""Reads a request's messages as turns. History is whatever a model or a client once wrote, in any state."""

import itertools
import re
from collections import Counter, deque
from collections.abc import Collection, Sequence
from typing import Any, TypeAlias

import pydantic_core

from kvrelay_core.api import Message, ToolCall
from kvrelay_core.errors import InvalidRequestError
from router_service.chat.formats.arguments import dump

Turn: TypeAlias = dict[str, Any]  # a message as templates read it

# Each role that the APIs know, and what templates call it.
ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}
_UNREADABLE_KEY = "invalid_json"
_MAX_PARSED_LENGTH = 1 << 21  # the parser holds the GIL
_JSON_SYNTAX = str.maketrans("", "", '{}[],:"\\ \t\r\n')
_UNICODE_ESCAPE = re.compile(r"\\u[0-9A-Fa-f]{4}")


def as_turns(messages: Sequence[Message], own_roles: Collection[str]) -> list[Turn]:
    """One turn for each message. `own_roles` are those that the template knows by name."""
    if not messages:
        raise InvalidRequestError("messages is empty; it needs at least 1 message")
    roles = ROLES | {role: role for role in sorted(own_roles) if role not in ROLES}
    turns = []
    for index, message in enumerate(messages):
        if not message.role:
            raise InvalidRequestError(f"messages[{index}].role is empty; it is often 'user'")
        if message.role not in roles:
            raise InvalidRequestError(
                f"messages[{index}].role must be one of {', '.join(roles)}, not {message.role[:40]!r}"
            )
        extras = {
            "reasoning_content": message.reasoning,
            "tool_calls": list(map(_as_call, message.tool_calls)),
            "tool_call_id": message.tool_call_id,
            "name": message.name,
        }
        # Templates test whether a key is there, so empty ones are left out.
        extras = {key: value for key, value in extras.items() if value}
        turns.append({"role": roles[message.role], "content": message.content, **extras})
    return turns


def _as_call(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": _read_arguments(call.arguments)}
    return {"id": call.id, "type": "function", "function": function}


def _read_arguments(text: str) -> dict[str, Any]:
    """Templates need an object. Text that holds none becomes the one value of an object, so none is lost."""
    if text.strip() in ("", "null"):
        return {}
    value = _parse(text)
    if isinstance(value, str):  # a client encoded the arguments twice
        value = _parse(value)
    return value if isinstance(value, dict) else {_UNREADABLE_KEY: text}


def _parse(text: str) -> Any:
    """JSON that was cut off is closed, unless that would lose a part of it. None if it can't be read."""
    if len(text) > _MAX_PARSED_LENGTH:
        return None
    try:
        # Unlike the standard parser, it limits nesting and refuses lone surrogates.
        return pydantic_core.from_json(text)
    except ValueError:
        try:
            value = pydantic_core.from_json(text, allow_partial="trailing-strings")
        except ValueError:
            return None
    return value if _count_characters(dump(value)) >= _count_characters(text) else None


def _count_characters(json_text: str) -> int:
    """Those of the keys and values, however the text is spaced and escaped."""
    return len(_UNICODE_ESCAPE.sub("u", json_text).translate(_JSON_SYNTAX))


def pair_results(turns: list[Turn]) -> list[Turn]:
    """Give each call an id, and put the results after a message in the order of its calls, with their ids.

    Many prompts show no id, so only its place pairs a result. Others look up a result's function by id.
    """
    paired: list[Turn] = []
    ids: set[str] = set()  # of all calls so far
    calls: list[dict[str, Any]] = []  # of the latest message, as they were sent
    for are_results, group in itertools.groupby(turns, lambda turn: turn["role"] == "tool"):
        if are_results and calls:
            own_ids = [call["id"] for call in paired[-1]["tool_calls"]]
            for place, result in sorted(_place_results(calls, list(group)).items()):
                sent_id = result.get("tool_call_id", "")
                # A result that came late keeps the id of the earlier call that it answers.
                is_own = place < len(calls) and (sent_id == calls[place]["id"] or sent_id not in ids)
                paired.append(result | {"tool_call_id": own_ids[place]} if is_own else result)
            continue
        for turn in group:
            calls = turn.get("tool_calls", [])
            paired.append(turn | {"tool_calls": _with_ids(calls, len(paired))} if calls else turn)
            ids.update(call["id"] for call in calls if call["id"])
    return paired


def _with_ids(calls: list[dict[str, Any]], position: int) -> list[dict[str, Any]]:
    """A missing or repeated id is made of the call's position, so a chat's prefix stays in the cache."""
    counts = Counter(call["id"] for call in calls)
    return [
        call if call["id"] and counts[call["id"]] == 1 else call | {"id": f"call_{position}_{place}"}
        for place, call in enumerate(calls)
    ]


def _place_results(calls: list[dict[str, Any]], results: list[Turn]) -> dict[int, Turn]:
    """By id, and then by the function's name. The rest keep their order, and take the places left."""
    placed: dict[int, Turn] = {}
    ids, names = [call["id"] for call in calls], [call["function"]["name"] for call in calls]
    for key, values in (("tool_call_id", ids), ("name", names)):
        places: dict[str | None, deque[int]] = {}
        for place, value in enumerate(values):
            if place not in placed:
                places.setdefault(value, deque()).append(place)
        unmatched = []
        for result in results:
            if free := places.get(result.get(key)):
                placed[free.popleft()] = result
            else:
                unmatched.append(result)
        results = unmatched
    left = [place for place in range(len(calls) + len(results)) if place not in placed]
    return placed | dict(zip(left, results, strict=False))


def give_calls_to_assistant(turns: list[Turn]) -> list[Turn]:
    """Templates look for calls only in the assistant's messages, so those of another role get their own."""
    rewritten = []
    for turn in turns:
        if "tool_calls" in turn and turn["role"] != "assistant":
            rewritten.append(without(turn, "tool_calls"))
            rewritten.append({"role": "assistant", "content": "", "tool_calls": turn["tool_calls"]})
        else:
            rewritten.append(turn)
    return rewritten


def without(turn: Turn, key: str) -> Turn:
    return {name: value for name, value in turn.items() if name != key}
