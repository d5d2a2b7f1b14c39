"""Random chats, as untidy as models and clients leave them, in which every text is unique."""

import itertools
import json
import re

from hypothesis import strategies as st

from kvrelay import Chat, Message, ToolCall
from support.chats import SHORT_TOOLS

# %s is the word that must reach the prompt.
_TEXTS = ["%s", "%s", " %s\n", 'Say "%s", Größe 🙂\n\n{{ x }}', "", " "]
_ARGUMENTS = [
    '{"city": "%s"}',
    '{"days": [1, null, {"a": "%s"}], "hourly": true}',
    '{"city": "%s',
    '{"city": "Oslo", "%s',
    '{"city": "Oslo"}{"city": "%s"}',
    "{'city': '%s'}",
    '["%s"]',
    json.dumps('{"city": "%s"}'),
    "%s",
    "null",
    "",
]
_IDS = st.sampled_from(["a", "b", "call_0123456789abcdef", "abcdefghi", ""])
_NAMES = st.sampled_from(["weather", "weather", "note", "no such tool!", ""])
_CALLS = st.builds(ToolCall, id=_IDS, name=_NAMES, arguments=st.sampled_from(_ARGUMENTS))


def _messages(*roles, **fields):
    return st.builds(Message, role=st.sampled_from(roles), content=st.sampled_from(_TEXTS), **fields)


_THOUGHTS = st.sampled_from(["", "Hm."])
_RESULTS = _messages("tool", "function", tool_call_id=_IDS, name=_NAMES)
_CALLERS = _messages(
    *["assistant"] * 7, "user", reasoning=_THOUGHTS, tool_calls=st.lists(_CALLS, min_size=1, max_size=3)
)
_RUNS = st.one_of(
    st.tuples(_messages("user")),
    st.tuples(_messages("system", "developer")),
    st.tuples(_messages("assistant", reasoning=_THOUGHTS)),
    st.builds(lambda caller, results: (caller, *results), _CALLERS, st.lists(_RESULTS, max_size=3)),
    st.tuples(_RESULTS),
)


@st.composite
def untidy_chats(draw):
    numbers = itertools.count()

    def fill(text):
        return text.replace("%s", f"word{next(numbers)}x")

    messages = []
    for message in itertools.chain(*draw(st.lists(_RUNS, min_size=1, max_size=7))):
        calls = [ToolCall(**vars(call) | {"arguments": fill(call.arguments)}) for call in message.tool_calls]
        messages.append(Message(**vars(message) | {"content": fill(message.content), "tool_calls": calls}))
    return Chat(
        messages=messages,
        tools=draw(st.sampled_from([(), SHORT_TOOLS])),
        template_kwargs=draw(st.sampled_from([None, '{"reasoning_effort": "none"}', '{"thinking": true}'])),
        add_generation_prompt=draw(st.sampled_from([None, None, False])),
    )


def missing_from(prompt, chat):
    words = re.findall(r"word\d+x", repr(chat.messages)) + [tool.name for tool in chat.tools[1:]]
    return [word for word in words if word not in prompt]
