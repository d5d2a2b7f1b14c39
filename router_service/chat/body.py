"""The part of a reply that follows its reasoning: an answer, tool calls, or text and then calls."""

from collections.abc import Sequence
from dataclasses import dataclass

from kvrelay_core.api import Sampling
from kvrelay_core.errors import InvalidRequestError
from router_service.chat import lark
from router_service.chat.formats.calls import CallFormat
from router_service.chat.markers import NO_MARKERS, Markers
from router_service.chat.reply import Reply
from router_service.chat.scanner import Step
from router_service.chat.schemas import Schema
from router_service.chat.tools import Tools, json_object

_NO_TOOLS = Tools()


@dataclass(frozen=True)
class Structure:
    """What the answer's text must match."""

    field: str  # of the request
    expression: str
    schema: Schema | None = None
    strict: bool = False

    @classmethod
    def of_schema(cls, field: str, schema: Schema, *, strict: bool = False) -> "Structure":
        return cls(field, lark.json_value(field, schema), schema, strict)

    @property
    def label(self) -> str:
        """What a trace calls it."""
        return self.field

    def with_schema(self, schema: Schema) -> "Structure":
        return self.of_schema(self.field, schema, strict=self.strict)

    @property
    def is_json(self) -> bool:
        return self.field.startswith("json")


def read_structure(sampling: Sampling) -> Structure | None:
    found = []
    if sampling.json_schema is not None:
        schema = json_object("json_schema", sampling.json_schema)
        found.append(Structure.of_schema("json_schema", schema, strict=bool(sampling.strict)))
    if sampling.json_object:
        found.append(Structure.of_schema("json_object", {"type": "object"}))
    if sampling.regex is not None:
        found.append(Structure("regex", lark.regex(sampling.regex)))
    if sampling.choice:
        found.append(Structure("choice", lark.one_of(sampling.choice)))
    if len(found) > 1:
        raise InvalidRequestError(
            f"{found[0].field} and {found[1].field} are both set; an answer can match one"
        )
    return found[0] if found else None


@dataclass(frozen=True)
class Body:
    structure: Structure | None = None
    calls: CallFormat | None = None  # if the prompt shows tools
    tools: Tools = _NO_TOOLS
    markers: Markers = NO_MARKERS

    @property
    def has_free_text(self) -> bool:
        """Whether the reply may have any text, even before its calls."""
        return not self.structure and not self.tools.required and (not self.calls or self.calls.follows_text)

    @property
    def openers(self) -> list[str]:
        """Texts that commit the reply to a call."""
        return self.calls.openers(self.tools.callable) if self.calls and self.tools.callable else []

    def rules(self, thought_openers: Sequence[str]) -> list[str]:
        """Define `body`, which never starts like a thought."""
        if self.tools.required:
            return ["body: calls", *self.call_rules()]
        bodies = ["answer", "calls"] if self.openers else ["answer"]
        if self.structure and self.structure.is_json:
            return [f"body: {' | '.join(bodies)}", f"answer: {self.structure.expression}", *self.call_rules()]

        # The lexer takes the longest match, so text has to leave out whatever the parser would take to open
        # something else.
        text = self.structure.expression if self.structure else lark.ANY_TEXT
        text = self.markers.without(text, thought_openers, only_at_start=True)
        if self.calls and (self.openers or not self.structure):
            openers = self.openers or self.calls.openers(self.tools.shown)
            text = self.markers.without(text, openers, only_at_start=not self.has_free_text)
        rules = ["answer: TEXT", f"TEXT: {text}", *self.call_rules()]
        if self.has_free_text:
            bodies = ["answer"]
            for index, opener in enumerate(self.openers):
                bodies.append(f"lead_{index} opened_calls_{index}")
                rules += self.markers.until(f"lead_{index}", "TEXT", opener)
        return [f"body: {' | '.join(bodies)}", *rules]

    def call_rules(self) -> list[str]:
        """Define `calls`, if the reply may make any."""
        if not self.calls or not self.tools.callable:
            return []
        rules = self.calls.call_rules(self.tools, self.markers)
        for index, function in enumerate(self.tools.callable):
            rules += self.calls.arguments.rules(f"arguments_{index}", function, self.markers)
        return rules

    def parse(self, reply: Reply, dropped: Sequence[str] = ()) -> Step[None]:
        """The `dropped` markers are left out of free text."""
        if (yield from self.parse_calls(reply)) or self.tools.required:
            return
        if not self.has_free_text:
            yield from reply.pass_on(reply.add_text)
            return
        openers = {gap + opener: opener for opener in self.openers for gap in ("", "\n", "\n\n")}
        while marker := (yield from reply.pass_on(reply.add_text, *openers, *dropped)):
            if self.calls and marker in openers:
                yield from self.calls.parse(reply, openers[marker], self.tools)
                return

    def parse_calls(self, reply: Reply) -> Step[bool]:
        """Read calls if they come next, and say whether they did."""
        if not self.calls or not (opener := (yield from reply.accept(*self.openers))):
            return False
        yield from self.calls.parse(reply, opener, self.tools)
        return True
