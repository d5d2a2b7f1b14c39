"""Compiles a request's grammar before any pod sees it, and loosens a schema that can't be enforced."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

from kvrelay_core.errors import InvalidRequestError
from kvrelay_core.grammar_processes.fork_server import MAX_GRAMMAR_LENGTH
from kvrelay_core.grammar_processes.pool import GrammarPool
from router_service.chat import lark
from router_service.chat.body import Body, Structure
from router_service.chat.formats.arguments import ArgumentFormat
from router_service.chat.markers import Markers
from router_service.chat.reply_format import ReplyFormat
from router_service.chat.schema_loosening import loosen
from router_service.chat.schemas import Schema
from router_service.chat.tools import Function, Tools
from router_service.request.workers import Workers

_NUM_REMEMBERED = 256
_MAX_REPORTED = 100  # keywords
_MAX_PLACE_LENGTH = 300

Part = TypeVar("Part", Structure, Function)


@dataclass
class Changes:
    """What a reply's format needs in order to compile."""

    schemas: dict[str, str] = field(default_factory=dict)  # as JSON, by the label of their part
    unenforced: list[str] = field(default_factory=list)

    def applied_to(self, reply_format: ReplyFormat) -> ReplyFormat:
        body = reply_format.body
        tools = replace(body.tools, callable=tuple(map(self._changed, body.tools.callable)))
        body = replace(body, tools=tools, structure=body.structure and self._changed(body.structure))
        return replace(reply_format, body=body, unenforced_keywords=tuple(self.unenforced))

    def _changed(self, part: Part) -> Part:
        text = self.schemas.get(part.label)
        return part.with_schema(json.loads(text)) if text else part


class Checker:
    """The state of a process that checks grammars."""

    def check(self, body: Body) -> Changes:
        """May take minutes, and recurse deeply."""
        changes = Changes()
        if structure := body.structure:
            _, lost = _fit(structure.field, structure, structure.schema, _structure_fault, changes)
            _report(structure.field, structure, lost, changes)
        for function in body.tools.callable:
            if body.calls and function.enforced:
                subject, arguments = f"tools: the parameters of {function.name}", body.calls.arguments
                fault = partial(_function_fault, arguments, body.markers)
                fitted, lost = _fit(subject, function, function.enforced_schema(), fault, changes)
                _report(subject, function, lost + arguments.unenforced(fitted), changes)
        if (num_more := len(changes.unenforced) - _MAX_REPORTED) > 0:
            changes.unenforced[_MAX_REPORTED:] = [f"and {num_more} more"]
        return changes


def _structure_fault(structure: Structure) -> str | None:
    return _fault(f"start: {structure.expression}")


def _function_fault(arguments: ArgumentFormat, markers: Markers, function: Function) -> str | None:
    return _fault("\n".join(arguments.rules("start", function, markers)))


def _fault(grammar: str) -> str | None:
    return "it is too large" if len(grammar) > MAX_GRAMMAR_LENGTH else lark.fault(grammar)


def _fit(
    subject: str, part: Part, schema: Schema | None, fault: Callable[[Part], str | None], changes: Changes
) -> tuple[Part, list[str]]:
    """The part as it compiles, and the places of the keywords that it has lost."""
    lost: list[str] = []
    if (reason := fault(part)) and schema is not None:
        schema, lost = loosen(subject, schema, lambda own: fault(part.with_schema(own)))
        part, changes.schemas[part.label] = part.with_schema(schema), json.dumps(schema)
        reason = fault(part)
    if reason:
        raise InvalidRequestError(f"{subject} can't be enforced: {reason}")
    return part, lost


def _report(subject: str, part: Part, places: list[str], changes: Changes) -> None:
    places = [
        each if len(each) < _MAX_PLACE_LENGTH else f"#...{each[-_MAX_PLACE_LENGTH:]}"
        for each in dict.fromkeys(places)
    ]
    if places and part.strict:
        place, _, keyword = places[0].rpartition("/")
        raise InvalidRequestError(
            f"{subject} can't be enforced: it is strict, and no grammar holds the {keyword} at {place}"
        )
    changes.unenforced += (part.label + place for place in places)


class GrammarChecker:
    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._pool = GrammarPool(Checker)
        self._passed: dict[int, Changes] = {}  # for the latest good formats, by the hash of their parts

    async def fit(self, reply_format: ReplyFormat, length: int) -> ReplyFormat:
        """The format as it can be enforced. `length` is its grammar's. Cancelling stops the compiler."""
        body = reply_format.body
        enforced = tuple(replace(each, description="") for each in body.tools.callable if each.enforced)
        if not body.structure and not enforced:
            return reply_format
        key = await self._workers.run(length, lambda: hash(repr((body.structure, enforced))))
        if not (changes := self._passed.get(key)):
            check = partial(Checker.check, body=replace(body, tools=Tools(callable=enforced)))
            async with self._pool.start(reply_format.field, length, check) as process:
                changes = process.replies[0]
            if sum(map(len, changes.schemas.values())) <= MAX_GRAMMAR_LENGTH:
                self._passed[key] = changes
            if len(self._passed) > _NUM_REMEMBERED:
                del self._passed[next(iter(self._passed))]
        if not changes.schemas and not changes.unenforced:
            return reply_format
        return await self._workers.run(length, partial(changes.applied_to, reply_format))
