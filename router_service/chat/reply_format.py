"""The shape that a reply may take, as a grammar for the decode pod and as a parser for its text."""

from dataclasses import dataclass, replace

from kvrelay_core.errors import InvalidRequestError
from kvrelay_core.grammar_processes.fork_server import MAX_GRAMMAR_LENGTH
from router_service.chat.body import Body, Structure
from router_service.chat.formats.reasoning import NO_REASONING, ReasoningFormat
from router_service.chat.reply import Reply

_ANY_BODY = Body()


@dataclass(frozen=True)
class ReplyFormat:
    reasoning: ReasoningFormat = NO_REASONING
    body: Body = _ANY_BODY
    unenforced_keywords: tuple[str, ...] = ()  # of the request's schemas, once its grammar has been checked

    @property
    def field(self) -> str:
        """The part of the request that asked for the grammar."""
        return self.body.structure.field if self.body.structure else "tools"

    def with_structure(self, structure: Structure | None) -> "ReplyFormat":
        return replace(self, body=replace(self.body, structure=structure))

    def grammar(self) -> str:
        """Empty if the reply is free."""
        if not self.body.structure and not self.body.calls:
            return ""
        grammar = "\n".join(self.reasoning.rules(self.body))
        if len(grammar) > MAX_GRAMMAR_LENGTH:
            raise InvalidRequestError(
                f"{self.field} takes {len(grammar)} characters of grammar; the limit is {MAX_GRAMMAR_LENGTH}"
            )
        return grammar

    def new_reply(self) -> Reply | None:
        """A parser for one choice, or None if all of its text is answer."""
        if self.reasoning == NO_REASONING and not self.body.tools.callable:
            return None
        return Reply(lambda reply: self.reasoning.parse(reply, self.body), self.body.markers)
