"""How markers that are special tokens, which print nothing, reach the parser."""

import pytest

from kvrelay import Sampling
from support.chats import TOOLS, answer_to, chat, served

CALL = 'Well[TOOL_CALLS]note[ARGS]{"text": "a"}'


@pytest.mark.parametrize(
    ("text", "sampling", "arguments", "reason"),
    [
        (CALL + "<|end|>", {}, ['{"text": "a"}'], "tool_calls"),
        (CALL + "<|end|>", {"stop": ["ll done"]}, ['{"text": "a"}'], "tool_calls"),
        (CALL.removesuffix('"}'), {}, ['{"text": "a'], "length"),
        ("Well[TOOL_CALLS]note", {}, [], "length"),
    ],
)
def test_text_comes_out_whole_before_a_call_however_that_ends(templated, text, sampling, arguments, reason):
    model = served(templated["mistral_args"])
    request = model.prepare(chat(tools=TOOLS), Sampling(**sampling), 4096)
    answer = answer_to(model, request, model.tokenize(text))
    assert (answer.text, answer.finish_reason) == ("Well", reason)
    assert [call.arguments for call in answer.tool_calls] == arguments


def test_a_marker_that_is_a_stop_token_does_not_finish_a_call(templated):
    model = served(templated["mistral_args"])
    token_ids = model.tokenize("[TOOL_CALLS]note[ARGS]")
    request = model.prepare(chat(tools=TOOLS), Sampling(stop_token_ids=token_ids[-1:]), 4096)
    assert answer_to(model, request, token_ids).finish_reason == "stop"


def test_a_raw_completion_prints_no_special_marker_and_is_not_parsed(templated):
    model = served(templated["mistral_args"])
    answer = answer_to(model, model.prepare("Hi", Sampling(), 4096), model.tokenize(CALL))
    assert (answer.text, answer.tool_calls) == ('Wellnote{"text": "a"}', ())
