"""Turns a chat into its prompt and the format of its reply, as the model's chat template implies them."""

import functools
import logging
from typing import Any

from kvrelay_core.api import Chat
from kvrelay_core.errors import InvalidRequestError
from kvrelay_core.tokenizer import Tokenizer
from router_service.chat.body import Body
from router_service.chat.continuation import Continuation, rest_of_reply
from router_service.chat.formats.reasoning import TaggedThought
from router_service.chat.formats.table import CALL_FORMATS
from router_service.chat.markers import Markers
from router_service.chat.omissions import find_omissions
from router_service.chat.probe import Probe
from router_service.chat.reply_format import ReplyFormat
from router_service.chat.template import ChatTemplate
from router_service.chat.tools import json_object, read_tools
from router_service.chat.turns import as_turns

log = logging.getLogger(__name__)

_RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt")
_THINKING_SWITCHES = ("enable_thinking", "thinking")  # templates know it by either name
_LEAST_EFFORTS = ("none", "no_think", "minimal")  # the least first. Templates that read an effort know "low"


class Dialect:
    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        probe = Probe(template)
        self._prompter, self._calls, self._reasoning = probe.prompter, probe.calls, probe.reasoning
        call_markers = self._calls.markers if self._calls else ()
        self._markers = Markers(tokenizer.special_ids([*self._reasoning.markers, *call_markers]))
        self._roles = template.roles
        self._switches = [name for name in _THINKING_SWITCHES if name in template.variables]
        self._reads_effort = "reasoning_effort" in template.variables
        self._least_effort = next((each for each in _LEAST_EFFORTS if each in template.efforts), "low")
        self._drops_on_purpose = probe.drops_a_lone_question
        if self._drops_on_purpose:
            log.warning("the chat template leaves out even a lone user message, so prompts may lack messages")

    @property
    def takes_reasoning_effort(self) -> bool:
        return self._reads_effort or bool(self._switches)

    @property
    def thought_markers(self) -> tuple[str, ...]:
        return self._reasoning.markers

    def render(self, chat: Chat) -> tuple[str, ReplyFormat]:
        tools = read_tools(chat)
        if tools.shown and not self._calls:
            raise InvalidRequestError(
                "tools can't be used: the chat template writes calls in none of the known formats "
                f"({', '.join(CALL_FORMATS)})"
            )
        turns, shown = as_turns(chat.messages, self._roles), [each.for_template() for each in tools.shown]
        asked = json_object("template_kwargs", chat.template_kwargs or "{}")
        variables = self._variables(asked) | {"add_generation_prompt": _opens_turn(chat)}
        prompter = Continuation(self._prompter) if chat.continue_final_message else self._prompter
        render = functools.partial(prompter.render, variables=variables)
        text = render(turns, shown)
        if not self._drops_on_purpose and (omitted := find_omissions(render, turns, with_tools=bool(shown))):
            raise InvalidRequestError(f"{omitted[0]} can't be shown: the chat template leaves it out")

        body = Body(calls=self._calls if shown else None, tools=tools, markers=self._markers)
        if chat.continue_final_message:
            return text, rest_of_reply(ReplyFormat(self._reasoning, body), text, turns[-1])
        if asked.get("reasoning_effort") == "none" and not self.takes_reasoning_effort:
            text = self._close_thought(text)
        return text, ReplyFormat(self._reasoning.after(text), body)

    def _variables(self, asked: dict[str, Any]) -> dict[str, Any]:
        """However a request turns thinking on or off, the template hears of it in the words that it reads."""
        if reserved := [name for name in _RESERVED_VARIABLES if name in asked]:
            raise InvalidRequestError(f"template_kwargs can't set {reserved[0]}")
        wishes = [asked[name] for name in _THINKING_SWITCHES if name in asked]
        if (effort := asked.get("reasoning_effort")) is not None:
            wishes.append(effort != "none")
        variables = dict.fromkeys(self._switches, wishes[0]) | asked if wishes else asked
        return variables | {"reasoning_effort": self._least_effort} if effort == "none" else variables

    def _close_thought(self, prompt: str) -> str:
        """The only way to turn thinking off where a template always opens a thought."""
        thought = self._reasoning
        if isinstance(thought, TaggedThought) and prompt[-64:].rstrip().endswith(thought.openers):
            return prompt + "\n" * prompt.endswith("\n") + thought.closer + thought.gap
        return prompt


def _opens_turn(chat: Chat) -> bool:
    if chat.continue_final_message and chat.add_generation_prompt:
        raise InvalidRequestError(
            "continue_final_message and add_generation_prompt are both true; "
            "a reply either goes on from the last message or starts a new one"
        )
    return not chat.continue_final_message and chat.add_generation_prompt is not False
