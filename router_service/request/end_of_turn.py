"""Finds the tokens with which a chat template ends an assistant's turn, by rendering small chats."""

import re
from typing import Any

from kvrelay_core.errors import InvalidRequestError
from kvrelay_core.tokenizer import Tokenizer
from router_service.chat.template import ChatTemplate

_Turn = dict[str, Any]

_TEXT, _THOUGHT, _NEXT = "probe-answer", "probe-thought", "probe-next"
_QUESTION = {"role": "user", "content": "probe-question"}
_ANSWER = {"role": "assistant", "content": _TEXT}
# A trainer may add its tokens to the vocabulary without calling them special.
_LOOKS_SPECIAL = re.compile(r"<.{3,}>|\[.{3,}\]")


def end_of_turn(template: ChatTemplate, tokenizer: Tokenizer) -> int | None:
    """None if the template ends a turn with plain text, or with a token that it also writes in mid-turn."""
    ending = _render(template, [_QUESTION, _ANSWER]).partition(_TEXT)[2]
    if not ending.strip():  # as in GLM, where only the start of the next turn ends this one
        later = _render(template, [_QUESTION, _ANSWER, {"role": "user", "content": _NEXT}])
        ending = later.partition(_TEXT)[2].partition(_NEXT)[0]
    names = [tokenizer.token_name(each) for each in tokenizer.encode(ending, add_special_tokens=False)]
    markers = [*tokenizer.special_ids(names), *filter(_LOOKS_SPECIAL.fullmatch, reversed(names))]
    inner = _within_turn(template)
    return next((tokenizer.token_id(name) for name in markers if name in ending and name not in inner), None)


def _within_turn(template: ChatTemplate) -> str:
    """What stands between a thought and its answer."""
    thoughtful = _ANSWER | dict.fromkeys(("reasoning_content", "reasoning", "thinking"), _THOUGHT)
    return _render(template, [_QUESTION, thoughtful]).partition(_THOUGHT)[2].rpartition(_TEXT)[0]


def _render(template: ChatTemplate, turns: list[_Turn]) -> str:
    """Empty if the template refuses."""
    try:
        return template.render(turns, {"add_generation_prompt": False})
    except InvalidRequestError:
        return ""
