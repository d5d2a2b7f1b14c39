"""Rewrites a chat's messages, so that a template that would drop or refuse some part still shows it.

Each function here makes one change. `probe.py` finds out which of them a template needs, except
for `order_results`, which every template gets.
"""

import hashlib
import itertools
import re
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from kvrelay_core.api import Message
from kvrelay_core.errors import InvalidRequestError
from router_service.chat.formats.calls import Call, CallFormat
from router_service.chat.tools import json_object

Turn: TypeAlias = dict[str, Any]  # a message as templates read it
Rewrite: TypeAlias = Callable[[list[Turn]], list[Turn]]

_SHORT_ID = re.compile("[A-Za-z0-9]{9}")


def as_turns(messages: Sequence[Message]) -> list[Turn]:
    """Templates test whether a key is there, so empty ones are left out."""
    if not messages:
        raise InvalidRequestError("messages is empty; it needs at least 1 message")
    turns = []
    for index, message in enumerate(messages):
        if not message.role:
            raise InvalidRequestError(f"messages[{index}].role is empty; it is often 'user'")
        calls = []
        for number, call in enumerate(message.tool_calls):
            arguments = json_object(
                f"messages[{index}].tool_calls[{number}].arguments", call.arguments or "{}"
            )
            calls.append(
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}
            )
        extras = {
            "reasoning_content": message.reasoning,
            "tool_calls": calls,
            "tool_call_id": message.tool_call_id,
            "name": message.name,
        }
        extras = {key: value for key, value in extras.items() if value}
        turns.append({"role": message.role, "content": message.content, **extras})
    return turns


def order_results(turns: list[Turn]) -> list[Turn]:
    """Put results in the order of their calls. Many prompts show no id, so only its place pairs a result."""
    ordered: list[Turn] = []
    for are_results, group in itertools.groupby(turns, lambda turn: turn["role"] == "tool"):
        run = list(group)
        ordered += _in_order_of(ordered[-1].get("tool_calls", []), run) if are_results and ordered else run
    return ordered


def _in_order_of(calls: list[dict[str, Any]], results: list[Turn]) -> list[Turn]:
    """Results whose ids match no call keep their order, and take the places that are left."""
    places: dict[str, deque[int]] = {}
    for place, call in enumerate(calls):
        places.setdefault(call["id"], deque()).append(place)
    placed: dict[int, Turn] = {}
    unmatched = []
    for result in results:
        if free := places.get(result.get("tool_call_id", "")):
            placed[free.popleft()] = result
        else:
            unmatched.append(result)
    left = [place for place in range(len(calls) + len(unmatched)) if place not in placed]
    placed.update(zip(left, unmatched, strict=False))
    return [placed[place] for place in sorted(placed)]


def shorten_ids(turns: list[Turn]) -> list[Turn]:
    """Give every call an id of 9 letters or digits. It is a hash, so a chat's prefix stays in the cache."""

    def short(call_id: str) -> str:
        return call_id if _SHORT_ID.fullmatch(call_id) else hashlib.sha256(call_id.encode()).hexdigest()[:9]

    def shorten(turn: Turn) -> Turn:
        if "tool_calls" in turn:
            return turn | {"tool_calls": [call | {"id": short(call["id"])} for call in turn["tool_calls"]]}
        return (
            turn | {"tool_call_id": short(turn.get("tool_call_id", ""))} if turn["role"] == "tool" else turn
        )

    return list(map(shorten, turns))


def write_calls_as_text(call_format: CallFormat, turns: list[Turn]) -> list[Turn]:
    def write(turn: Turn) -> Turn:
        calls = [Call(**call["function"], id=call["id"]) for call in turn["tool_calls"]]
        return _without(turn, "tool_calls") | {
            "content": _join("\n", turn["content"], call_format.write(calls))
        }

    return [write(turn) if "tool_calls" in turn else turn for turn in turns]


def separate_calls(turns: list[Turn]) -> list[Turn]:
    """Give each call a message of its own, followed by its result."""
    separated: list[Turn] = []
    exchanges: list[list[Turn]] = []  # for each call of the latest message: its own message, and its result
    unanswered: dict[str, deque[list[Turn]]] = {}  # the same lists, by the call's id
    for turn in turns:
        if turn["role"] == "tool" and (waiting := unanswered.get(turn.get("tool_call_id", ""))):
            waiting.popleft().append(turn)
            continue
        separated += itertools.chain(*exchanges)
        exchanges, unanswered = [], {}
        for call in turn.get("tool_calls", ()):
            own = {"role": turn["role"], "content": ""} if exchanges else turn
            exchanges.append([own | {"tool_calls": [call]}])
            unanswered.setdefault(call["id"], deque()).append(exchanges[-1])
        if not exchanges:
            separated.append(turn)
    return [*separated, *itertools.chain(*exchanges)]


def give_results_as_user(turns: list[Turn]) -> list[Turn]:
    rewritten: list[Turn] = []
    for are_results, group in itertools.groupby(turns, lambda turn: turn["role"] == "tool"):
        if are_results:
            results = (f"<tool_response>\n{turn['content']}\n</tool_response>" for turn in group)
            rewritten.append({"role": "user", "content": "\n".join(results)})
        else:
            rewritten += group
    return rewritten


def move_remarks_to_reasoning(turns: list[Turn]) -> list[Turn]:
    """A remark is the text of a message that also has calls."""
    return [
        turn
        | {"content": "", "reasoning_content": _join("\n\n", turn.get("reasoning_content"), turn["content"])}
        if "tool_calls" in turn and turn["content"]
        else turn
        for turn in turns
    ]


def rename_reasoning(key: str, turns: list[Turn]) -> list[Turn]:
    return [{key if name == "reasoning_content" else name: turn[name] for name in turn} for turn in turns]


def give_reasoning_as_block(turns: list[Turn]) -> list[Turn]:
    def blocks(turn: Turn) -> list[dict[str, str]]:
        thought = {"type": "thinking", "thinking": turn["reasoning_content"]}
        return [thought, {"type": "text", "text": turn["content"]}]

    return [turn | {"content": blocks(turn)} if "reasoning_content" in turn else turn for turn in turns]


def keep_one_system_message(turns: list[Turn]) -> list[Turn]:
    """Those at the start become one. A later one becomes the user's, so that it keeps its place."""
    leading = list(itertools.takewhile(lambda turn: turn["role"] == "system", turns))
    rest = [turn | {"role": "user"} if turn["role"] == "system" else turn for turn in turns[len(leading) :]]
    return [_merge(leading), *rest] if leading else rest


def give_system_as_user(turns: list[Turn]) -> list[Turn]:
    system, *rest = turns
    if system["role"] != "system":
        return turns
    if rest and rest[0]["role"] == "user":
        return [_merge([system, rest[0]]), *rest[1:]]
    return [system | {"role": "user"}, *rest]


def move_system_to_last_question(turns: list[Turn]) -> list[Turn]:
    """For a template that puts it there itself, but only if that question ends the chat."""
    system, *rest = turns
    questions = [index for index, turn in enumerate(rest) if turn["role"] == "user"]
    if not questions:
        return give_system_as_user(turns)
    if system["role"] != "system" or rest[-1]["role"] == "user":
        return turns
    rest[questions[-1]] = _merge([system, rest[questions[-1]]])
    return rest


def alternate_roles(turns: list[Turn]) -> list[Turn]:
    """Make the user speak first, and the assistant answer each time. Calls and results don't count."""
    rewritten: list[Turn] = []
    due = "user"
    for role, group in itertools.groupby(turns, lambda turn: None if "tool_calls" in turn else turn["role"]):
        if role not in ("user", "assistant"):
            rewritten += group
            continue
        if role != due:
            rewritten.append({"role": due, "content": " "})  # templates may refuse an empty one
        rewritten.append(_merge(list(group)))
        due = "assistant" if role == "user" else "user"
    return rewritten


def fill_empty_messages(role: str, turns: list[Turn]) -> list[Turn]:
    """Give a space to each message of that role that has neither content nor calls."""
    return [
        turn | {"content": " "}
        if turn["role"] == role and not turn["content"] and "tool_calls" not in turn
        else turn
        for turn in turns
    ]


def _merge(turns: list[Turn]) -> Turn:
    return turns[-1] | {"content": _join("\n\n", *(turn["content"] for turn in turns))}


def _join(separator: str, *texts: str | None) -> str:
    return separator.join(filter(None, texts))


def _without(turn: Turn, key: str) -> Turn:
    return {name: value for name, value in turn.items() if name != key}
