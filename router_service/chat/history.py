"""Rewrites a chat's messages, so that a template that would drop or refuse some part still shows it.

Each function here makes one change. `probe.py` finds out which of them a template needs.
A remark is the text of a message that also has calls.
"""

import hashlib
import itertools
import re
from collections import deque
from collections.abc import Callable
from typing import Any, TypeAlias

from router_service.chat.formats.arguments import dump
from router_service.chat.formats.calls import Call, CallFormat
from router_service.chat.turns import Turn, without

Rewrite: TypeAlias = Callable[[list[Turn]], list[Turn]]

_SHORT_ID = re.compile("[A-Za-z0-9]{9}")
_FILLER = " "  # for a message that a template needs and the chat lacks. Templates may refuse an empty one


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


def write_calls_as_text(call_format: CallFormat, turns: list[Turn], gap: str = "\n") -> list[Turn]:
    """`gap` comes between a remark and the calls."""

    def write(turn: Turn) -> Turn:
        calls = [Call(**call["function"], id=call["id"]) for call in turn["tool_calls"]]
        return without(turn, "tool_calls") | {
            "content": _join(gap, turn["content"], call_format.write(calls))
        }

    return [write(turn) if "tool_calls" in turn else turn for turn in turns]


def give_arguments_as_text(turns: list[Turn]) -> list[Turn]:
    def spell(call: dict[str, Any]) -> dict[str, Any]:
        return call | {"function": call["function"] | {"arguments": dump(call["function"]["arguments"])}}

    return [
        turn | {"tool_calls": list(map(spell, turn["tool_calls"]))} if "tool_calls" in turn else turn
        for turn in turns
    ]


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


def give_stray_results_as_user(turns: list[Turn]) -> list[Turn]:
    """A stray result answers no call of the message before it. It comes after the results that do."""
    rewritten: list[Turn] = []
    for are_results, group in itertools.groupby(turns, lambda turn: turn["role"] == "tool"):
        if not are_results:
            rewritten += group
            continue
        unanswered = {call["id"] for turn in rewritten[-1:] for call in turn.get("tool_calls", ())}
        strays: list[Turn] = []
        for result in group:
            (rewritten if result.get("tool_call_id") in unanswered else strays).append(result)
            unanswered.discard(result.get("tool_call_id"))
        rewritten += give_results_as_user(strays)
    return rewritten


def separate_remarks(turns: list[Turn]) -> list[Turn]:
    """Give each remark a message of its own, before its calls."""
    rewritten = []
    for turn in turns:
        if "tool_calls" in turn and turn["content"]:
            rewritten += [{"role": "assistant", "content": turn["content"]}, turn | {"content": ""}]
        else:
            rewritten.append(turn)
    return rewritten


def postpone_remarks(role: str, turns: list[Turn]) -> list[Turn]:
    """For a template that drops a remark once a message of this role follows.

    Such a remark goes after the results, at the start of the assistant's answer or in place of one.
    """
    ends = (index for index, turn in enumerate(turns) if turn["role"] == role and "tool_calls" not in turn)
    end = max(ends, default=0)
    rewritten: list[Turn] = []
    remarks: list[Turn] = []
    for turn in turns[: end + 1]:
        if "tool_calls" in turn and turn["content"] and end:
            remarks.append({"role": "assistant", "content": turn["content"]})
            rewritten.append(turn | {"content": ""})
        elif not remarks or "tool_calls" in turn or turn["role"] == "tool":
            rewritten.append(turn)
        else:
            rewritten += (
                [_merge([*remarks, turn])] if turn["role"] == "assistant" else [_merge(remarks), turn]
            )
            remarks = []
    return [*rewritten, *turns[end + 1 :]]


def move_remarks_to_reasoning(turns: list[Turn]) -> list[Turn]:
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

    return [
        turn | {"content": blocks(turn)}
        if turn["role"] == "assistant" and "reasoning_content" in turn
        else turn
        for turn in turns
    ]


def join_leading_system_messages(turns: list[Turn]) -> list[Turn]:
    leading = _leading_system_messages(turns)
    return [_merge(leading), *turns[len(leading) :]] if leading else turns


def keep_one_system_message(turns: list[Turn]) -> list[Turn]:
    """Those at the start become one. A later one becomes the user's, so that it keeps its place."""
    first, *rest = join_leading_system_messages(turns)
    return [first, *(turn | {"role": "user"} if turn["role"] == "system" else turn for turn in rest)]


def fold_extra_system_messages(turns: list[Turn]) -> list[Turn]:
    """For a template that shows a system message from any place, but only one."""
    has_several = sum(turn["role"] == "system" for turn in turns) > 1
    return keep_one_system_message(turns) if has_several else turns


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


def start_with_question(turns: list[Turn]) -> list[Turn]:
    """Make the user speak first, after any system messages."""
    leading = _leading_system_messages(turns)
    rest = turns[len(leading) :]
    if rest and rest[0]["role"] == "user":
        return turns
    return [*leading, {"role": "user", "content": _FILLER}, *rest]


def add_missing_question(turns: list[Turn]) -> list[Turn]:
    return turns if any(turn["role"] == "user" for turn in turns) else start_with_question(turns)


def alternate_roles(turns: list[Turn]) -> list[Turn]:
    """Make the user speak first, and the assistant answer each time. Calls and results don't count."""
    rewritten: list[Turn] = []
    due = "user"
    for role, group in itertools.groupby(turns, lambda turn: None if "tool_calls" in turn else turn["role"]):
        if role not in ("user", "assistant"):
            rewritten += group
            continue
        if role != due:
            rewritten.append({"role": due, "content": _FILLER})
        rewritten.append(_merge(list(group)))
        due = "assistant" if role == "user" else "user"
    return rewritten


def fill_empty_messages(role: str, turns: list[Turn]) -> list[Turn]:
    """Give a space to each message of that role that has neither content nor calls."""
    return [
        turn | {"content": _FILLER}
        if turn["role"] == role and not turn["content"] and "tool_calls" not in turn
        else turn
        for turn in turns
    ]


def _leading_system_messages(turns: list[Turn]) -> list[Turn]:
    return list(itertools.takewhile(lambda turn: turn["role"] == "system", turns))


def _merge(turns: list[Turn]) -> Turn:
    keys = ("content", "reasoning_content")
    texts = {key: _join("\n\n", *(turn.get(key) for turn in turns)) for key in keys}
    return turns[-1] | {key: text for key, text in texts.items() if text}


def _join(separator: str, *texts: str | None) -> str:
    return separator.join(filter(None, texts))
