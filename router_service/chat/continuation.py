"""A prompt that ends inside the chat's last message, so that the reply goes on from that message's text."""

from dataclasses import dataclass, replace
from typing import Any

from kvrelay_core.errors import InvalidRequestError
from router_service.chat.formats.reasoning import NO_REASONING, TaggedThought
from router_service.chat.prompt import Prompter
from router_service.chat.reply_format import ReplyFormat
from router_service.chat.tool_prompts import ToolSpec
from router_service.chat.turns import Turn

# Marks where the prompt is to end. If the template trims the space, it would trim the message's own too.
_END = "kvrelay_end_of_prompt "


@dataclass(frozen=True)
class Continuation:
    prompter: Prompter

    def render(self, turns: list[Turn], tools: list[ToolSpec], variables: dict[str, Any]) -> str:
        last, field = turns[-1], f"messages[{len(turns) - 1}]"
        if "tool_calls" in last:
            raise InvalidRequestError(f"continue_final_message can't continue {field}, which has tool calls")
        key = "reasoning_content" if _is_only_thought(last) else "content"
        text = self.prompter.render([*turns[:-1], last | {key: last[key] + _END}], tools, variables)
        before, found, after = text.rpartition(_END.strip())
        if not found:
            part = "reasoning" if _is_only_thought(last) else "content"
            raise InvalidRequestError(
                f"continue_final_message can't continue {field}.{part}, which the chat template leaves out"
            )
        return before if after.startswith(" ") else before.rstrip()


def rest_of_reply(whole: ReplyFormat, prompt: str, last: Turn) -> ReplyFormat:
    """The format of what follows a prompt that ends in the message `last`."""
    reasoning, body = whole.reasoning, whole.body
    if isinstance(reasoning, TaggedThought):
        return replace(whole, reasoning=_rest_of_thought(reasoning, prompt, last))
    # The reply is a series of messages. The text is that of the final one, which only more text can follow.
    if _is_only_thought(last):
        raise InvalidRequestError(
            "continue_final_message can continue this model's text, but not its reasoning"
        )
    if body.tools.required:
        raise InvalidRequestError(
            "continue_final_message can't go with a forced call, since this model makes none after its answer"
        )
    return ReplyFormat(NO_REASONING, replace(body, calls=None))


def _rest_of_thought(thought: TaggedThought, prompt: str, last: Turn) -> TaggedThought:
    inside = replace(thought, openers=())
    if _is_only_thought(last):
        return inside
    written = last["content"].strip()
    if not thought.closer or not written or written.endswith(thought.closer):
        return thought.after(prompt)
    # The message may open the thought itself, or the template may have opened it.
    is_opened = written.startswith(thought.openers) or (
        prompt.rstrip().removesuffix(written).rstrip().endswith(thought.openers)
    )
    if is_opened and thought.closer not in written:
        return inside
    if thought.answer_tags and thought.answer_tags[0] in written:
        return TaggedThought(answer_tags=("", *thought.answer_tags[1:]))
    return NO_REASONING


def _is_only_thought(turn: Turn) -> bool:
    return "reasoning_content" in turn and not turn["content"]
