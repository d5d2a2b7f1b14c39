"""Turns messages and tools into a prompt, by way of the changes that the chat template needs."""

from dataclasses import dataclass, replace
from typing import Any

from router_service.chat.history import Rewrite
from router_service.chat.template import ChatTemplate
from router_service.chat.tool_prompts import ToolPrompt, ToolSpec
from router_service.chat.turns import Turn, give_calls_to_assistant, pair_results


@dataclass(frozen=True)
class Prompter:
    template: ChatTemplate
    tool_prompt: ToolPrompt
    rewrites: tuple[Rewrite, ...] = ()

    def render(self, turns: list[Turn], tools: list[ToolSpec], variables: dict[str, Any]) -> str:
        turns = pair_results(give_calls_to_assistant(turns))
        if tools:
            turns, tool_variables = self.tool_prompt(turns, tools)
            variables = variables | tool_variables
        for rewrite in self.rewrites:
            turns = rewrite(turns)
        return self.template.render(turns, variables)

    def showing_tools(self, tool_prompt: ToolPrompt) -> "Prompter":
        return replace(self, tool_prompt=tool_prompt)

    def first(self, rewrite: Rewrite) -> "Prompter":
        """With one more rewrite, which runs before the others."""
        return replace(self, rewrites=(rewrite, *self.rewrites))

    def last(self, rewrite: Rewrite) -> "Prompter":
        return replace(self, rewrites=(*self.rewrites, rewrite))
