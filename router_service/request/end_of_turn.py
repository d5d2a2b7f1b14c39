"""Finds the tokens with which a chat template ends an assistant's turn, by rendering small chats."""

import re
from collections.abc import Collection
from typing import Any

from kvrelay_core.errors import InvalidRequestError
from kvrelay_core.tokenizer import Tokenizer
from router_service.chat.template import ChatTemplate

_TEXT, _THOUGHT, _NEXT = "probe-answer", "probe-thought", "probe-next"
_ANSWER = {"role": "assistant", "content": _TEXT}
_THOUGHTFUL = _ANSWER | dict.fromkeys(("reasoning_content", "reasoning", "thinking"), _THOUGHT)
_CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "f", "arguments": {"key": _TEXT}}}
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
# A trainer may add its tokens to the vocabulary without calling them special.
_LOOKS_SPECIAL = re.compile(r"<.{3,}>|\[.{3,}\]")


def missing_ends(
    template: ChatTemplate, tokenizer: Tokenizer, eos_ids: Collection[int], thought_markers: Collection[str]
) -> list[int]:
    """The tokens that end an answer or a turn of calls, and at which these EOS ids would not stop it."""
    eos = [name for each in eos_ids if (name := tokenizer.token_name(each))]
    last = _after(_TEXT, template, _ANSWER)
    earlier = _after(_TEXT, template, _ANSWER, {"role": "user", "content": _NEXT}).partition(_NEXT)[0]
    # A token that also stands between a thought and its answer ends only a part of the turn.
    within = _after(_THOUGHT, template, _THOUGHTFUL).rpartition(_TEXT)[0] + " ".join(thought_markers)

    # In GLM, only the start of the next turn ends this one.
    names = _tokens(tokenizer, last if last.strip() else earlier)
    markers = [*tokenizer.special_ids(names), *filter(_LOOKS_SPECIAL.fullmatch, reversed(names))]
    # An EOS may follow at once, as in Cohere's <|END_TEXT|><|END_OF_TURN_TOKEN|>.
    ends = [name for name in markers if name not in within][:1]
    ends = [name for name in ends if not any(name + each in earlier for each in eos)]

    # GPT-OSS ends calls with another token than answers. A turn that is left open has no such token.
    after_call = _after(_TEXT, template, _CALLING).rstrip()
    if last.strip() and not any(name in after_call for name in (*markers, *eos)):
        ends += tokenizer.special_ids(_tokens(tokenizer, after_call)[-1:])
    ids = (tokenizer.token_id(name) for name in ends if name not in eos and name not in within)
    return [each for each in ids if each is not None]


def _tokens(tokenizer: Tokenizer, text: str) -> list[str]:
    """Without <unk>, which stands for other text."""
    names = map(tokenizer.token_name, tokenizer.encode(text, add_special_tokens=False))
    return [name for name in names if name in text or not _LOOKS_SPECIAL.fullmatch(name)]


def _after(text: str, template: ChatTemplate, *turns: dict[str, Any]) -> str:
    """What follows the text where these turns reply to a question. Empty if the template refuses them."""
    try:
        chat = template.render([{"role": "user", "content": "?"}, *turns], {"add_generation_prompt": False})
    except InvalidRequestError:
        return ""
    return chat.partition(text)[2]
