"""Turns a chat into its prompt and the format of its reply, as the model's chat template implies them."""

from typing import Any

from kvrelay_core.api import Chat
from kvrelay_core.errors import InvalidRequestError
from kvrelay_core.tokenizer import Tokenizer
from router_service.chat.body import Body
from router_service.chat.formats.table import CALL_FORMATS
from router_service.chat.history import as_turns, order_results
from router_service.chat.markers import Markers
from router_service.chat.probe import Probe
from router_service.chat.reply_format import ReplyFormat
from router_service.chat.template import ChatTemplate
from router_service.chat.tools import json_object, read_tools

_RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt")
_THINKING_SWITCHES = ("enable_thinking", "thinking")  # templates know it by either name


class Dialect:
    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        probe = Probe(template)
        self._prompter, self._calls, self._reasoning = probe.prompter, probe.calls, probe.reasoning
        call_markers = self._calls.markers if self._calls else ()
        self._markers = Markers(tokenizer.special_ids([*self._reasoning.markers, *call_markers]))
        self._switches = [name for name in _THINKING_SWITCHES if name in template.variables]
        self._reads_effort = "reasoning_effort" in template.variables

    @property
    def takes_reasoning_effort(self) -> bool:
        return self._reads_effort or bool(self._switches)

    def render(self, chat: Chat) -> tuple[str, ReplyFormat]:
        tools = read_tools(chat)
        if tools.shown and not self._calls:
            raise InvalidRequestError(
                "tools can't be used: the chat template writes calls in none of the known formats "
                f"({', '.join(CALL_FORMATS)})"
            )
        variables, shown = self._variables(chat), [function.for_template() for function in tools.shown]
        text = self._prompter.render(order_results(as_turns(chat.messages)), shown, variables)
        body = Body(calls=self._calls if shown else None, tools=tools, markers=self._markers)
        return text, ReplyFormat(self._reasoning.after(text), body)

    def _variables(self, chat: Chat) -> dict[str, Any]:
        """However a request turns thinking on or off, the template hears of it by the name that it reads."""
        variables = json_object("template_kwargs", chat.template_kwargs or "{}")
        if reserved := [name for name in _RESERVED_VARIABLES if name in variables]:
            raise InvalidRequestError(f"template_kwargs can't set {reserved[0]}")
        wishes = [variables[name] for name in _THINKING_SWITCHES if name in variables]
        if (effort := variables.get("reasoning_effort")) is not None:
            wishes.append(effort != "none")
        return dict.fromkeys(self._switches, wishes[0]) | variables if wishes else variables
