"""The shape that a reply may take, as a grammar for the decode pod and as a parser for its text."""

from dataclasses import dataclass
from typing import Literal

from kvrelay_core.api import Sampling
from kvrelay_core.deep_stack import MAX_GRAMMAR_LENGTH
from kvrelay_core.errors import InvalidRequestError
from router_service.chat import lark
from router_service.chat.call_formats import CallFormat
from router_service.chat.reply import Reply
from router_service.chat.scanner import Step
from router_service.chat.tools import Tools, json_object

THINK, END_THINK = "<think>", "</think>"
_NO_TOOLS = Tools()

Thinking = Literal["never", "maybe", "begun"]  # "begun" if the prompt ends inside a thought


@dataclass(frozen=True)
class Structure:
    """What the answer's text must match."""

    field: str  # of the request
    expression: str

    @property
    def is_json(self) -> bool:
        return self.field.startswith("json")


def read_structure(sampling: Sampling) -> Structure | None:
    found = []
    if sampling.json_schema is not None:
        found.append(
            Structure("json_schema", lark.json_value(json_object("json_schema", sampling.json_schema)))
        )
    if sampling.json_object:
        found.append(Structure("json_object", lark.json_value({"type": "object"})))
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
class ReplyFormat:
    structure: Structure | None = None
    thinking: Thinking = "never"
    calls: CallFormat | None = None  # if the prompt shows tools
    tools: Tools = _NO_TOOLS

    @property
    def is_plain(self) -> bool:
        """Whether all of the text is answer."""
        return self.thinking == "never" and not self.tools.callable

    @property
    def field(self) -> str:
        """The part of the request that asked for the grammar."""
        return self.structure.field if self.structure else "tools"

    def grammar(self) -> str:
        """Empty if the reply is free."""
        if not self.structure and not self.calls:
            return ""
        start = "body" if self.thinking == "never" else 'thought "\\n\\n" body'
        start += " | body" * (self.thinking == "maybe")
        opening = lark.literal(THINK) * (self.thinking == "maybe")
        thought = f"thought[lazy]: {opening} {lark.ANY_TEXT} {lark.literal(END_THINK)}"
        grammar = "\n".join([f"start: {start}", thought, *self._body_rules(), *self._call_rules()])
        if len(grammar) > MAX_GRAMMAR_LENGTH:
            raise InvalidRequestError(
                f"{self.field} takes {len(grammar)} characters of grammar; the limit is {MAX_GRAMMAR_LENGTH}"
            )
        return grammar

    def check(self) -> None:
        """Compile each part that the user wrote on its own, so that an error can name it."""
        if self.structure:
            lark.check(self.structure.field, f"start: {self.structure.expression}")
        for function in self.tools.callable:
            if self.calls and function.enforced:
                rules = "\n".join(self.calls.arguments_rules("start", function))
                lark.check(f"tools: the parameters of {function.name}", rules)

    def parse(self, reply: Reply) -> Step[None]:
        if self.thinking == "begun" or (self.thinking == "maybe" and (yield from reply.accept(THINK))):
            yield from reply.accept("\n")
            yield from reply.pass_on(reply.add_reasoning, END_THINK, "\n" + END_THINK)
            for _ in range(2):
                yield from reply.accept("\n")
        if self.calls and self.tools.callable:
            openers = self.calls.openers(self.tools.callable)
            opener = yield from reply.accept(*openers)
            if not opener and self._calls_may_follow_text:
                markers = [gap + openers[0] for gap in ("", "\n", "\n\n")]
                opener = openers[0] if (yield from reply.pass_on(reply.add_text, *markers)) else None
            if opener:
                return (yield from self.calls.parse(reply, opener, self.tools))
            if self.tools.required:  # it was cut off within the opener
                return None
        yield from reply.pass_on(reply.add_text)
        return None

    @property
    def _calls_may_follow_text(self) -> bool:
        return bool(self.calls and self.calls.follows_text and not self.structure and not self.tools.required)

    def _body_rules(self) -> list[str]:
        if self.tools.required:
            return ["body: calls"]
        bodies = ["answer", *["calls"] * bool(self.tools.callable)]
        if self.structure and self.structure.is_json:
            return [f"body: {' | '.join(bodies)}", f"answer: {self.structure.expression}"]

        # The lexer takes the longest match, so text has to leave out whatever the parser would take to open
        # something else.
        free = text = self.structure.expression if self.structure else lark.ANY_TEXT
        if self.thinking == "maybe":
            free = text = f"{free} & ~({lark.literal(THINK)} {lark.ANY_TEXT})"
        rules = []
        if self.calls and (self.tools.callable or not self.structure):
            opener = lark.one_of(self.calls.openers(self.tools.callable or self.tools.shown))
            text += f" & ~({lark.ANY_TEXT * self._calls_may_follow_text} {opener} {lark.ANY_TEXT})"
            if self.tools.callable and self._calls_may_follow_text:
                bodies[-1] = "lead opened_calls"
                rules.append(f"lead[lazy]: ({free}) {opener}")
        return [f"body: {' | '.join(bodies)}", "answer: TEXT", f"TEXT: {text}", *rules]

    def _call_rules(self) -> list[str]:
        if not self.calls or not self.tools.callable:
            return []
        rules = self.calls.call_rules(self.tools)
        for index, function in enumerate(self.tools.callable):
            rules += self.calls.arguments_rules(f"arguments_{index}", function)
        return rules
