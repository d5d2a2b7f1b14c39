"""DeepSeek's formats and V4's built-in template, against llama.cpp's templates."""

# ruff: noqa: RUF001

import itertools
import json
from dataclasses import replace

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrelay import Chat, Message, ToolCall
from kvrelay_core.checkpoint import open_checkpoint
from kvrelay_core.completion import join_calls
from kvrelay_core.errors import InvalidRequestError
from router_service.chat.formats.table import CALL_FORMATS
from router_service.chat.template import ChatTemplate
from support import llama_cpp
from support.chats import SHORT_TOOLS, chat, dialect_of, served
from support.checkpoints import TEMPLATE, copy_with

pytestmark = pytest.mark.slow

BOS, END = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
V4 = {"model_type": "deepseek_v4", "architectures": ["DeepseekV4ForCausalLM"]}
RELEASES = {"deepseek-ai-DeepSeek-V4": {}, "deepseek-ai-DeepSeek-V4-Flash-0731": {"dspark_block_size": 5}}
QUESTION = Message(role="user", content="Rain?")
ARGUMENTS = [{}, {"city": "Köln"}, {"a": "7", "b": 7, "c": [None, {"d": '<"\n'}], "e": True, "f": " x\n"}]
CALLS = [ToolCall(id=f"c{i}", name="weather", arguments=json.dumps(each)) for i, each in enumerate(ARGUMENTS)]


def without_template(tiny, folder, **config):
    copy_with(tiny, folder, **V4, **config)
    (folder / "tokenizer_config.json").write_text("{}")
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens([END])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def built_in(tiny, tmp_path_factory):
    return served(without_template(tiny, tmp_path_factory.mktemp("v4")))


def exchange(calls, **fields):
    results = [Message(role="tool", content=f"Dry {call.id}.", tool_call_id=call.id) for call in calls]
    return [Message(role="assistant", tool_calls=calls, **fields), *results]


@st.composite
def tidy_chats(draw):
    """Those on which llama.cpp's template agrees with DeepSeek's encoder."""
    texts = st.sampled_from(["", "Größe", " a\n\n{{ b }}\n"])
    tools = draw(st.sampled_from([(), SHORT_TOOLS]))
    messages = [Message(role="system", content="Be brief.")] * draw(st.integers(bool(tools), 1)) + [QUESTION]
    for _ in range(draw(st.integers(0, 3))):
        calls = draw(st.lists(st.sampled_from(CALLS), unique_by=id)) if tools else []
        messages += exchange(calls, content=draw(texts), reasoning=draw(texts))
        messages += [replace(QUESTION, content=draw(texts))] * draw(st.integers(not calls, 2))
    variables = {"thinking": draw(st.booleans()), "drop_thinking": draw(st.booleans())}
    variables["reasoning_effort"] = draw(st.sampled_from([None, "low", "high", "max"]))
    return Chat(messages=messages, tools=tools, template_kwargs=json.dumps(variables))


@pytest.mark.parametrize("release", RELEASES)
def test_the_built_in_template_gives_the_prompts_of_each_release(tiny, tmp_path_factory, release):
    ours = served(without_template(tiny, tmp_path_factory.mktemp("v4"), **RELEASES[release])).dialect
    source = llama_cpp.chat_templates()[release].replace("bos_token", repr(BOS))
    theirs = dialect_of(tiny, tmp_path_factory.mktemp("theirs"), source)

    @settings(max_examples=60)
    @given(tidy_chats())
    def check(prompt):
        assert ours.render(prompt)[0] == theirs.render(prompt)[0]

    check()


def test_where_llama_cpp_differs_the_built_in_template_follows_deepseeks_encoder(built_in):
    assert built_in.dialect.render(chat(tools=SHORT_TOOLS))[0].startswith(f"{BOS}\n\n## Tools")
    messages = [QUESTION, *exchange(CALLS, reasoning="Hm.")]
    prompt = Chat(messages=messages, template_kwargs='{"thinking": true}')
    assert "Hm." not in built_in.dialect.render(prompt)[0]


@pytest.mark.parametrize(
    ("variables", "thinks", "has_effort"),
    [
        ({}, False, False),
        ({"enable_thinking": True}, True, False),
        ({"reasoning_effort": "none"}, False, False),
        ({"reasoning_effort": "high"}, True, False),
        ({"reasoning_effort": "high", "three_efforts": True}, True, True),
        ({"reasoning_effort": "xhigh"}, True, True),
        ({"reasoning_effort": "max", "thinking": False}, False, False),
        ({"thinking_mode": "thinking"}, True, False),  # the encoder's own argument
        ({"reasoning_effort": "max", "thinking_mode": "chat"}, False, False),
    ],
)
def test_v4_thinks_only_when_asked(built_in, variables, thinks, has_effort):
    text, reply_format = built_in.dialect.render(chat(template_kwargs=json.dumps(variables)))
    assert text.endswith("<｜User｜>Hi<｜Assistant｜>" + ("<think>" if thinks else "</think>"))
    assert text.startswith(f"{BOS}Reasoning Effort: Absolute") == has_effort
    reply = reply_format.new_reply()
    assert (reply and reply.push("Hm.</think>No.", last=True)) == (("No.", "Hm.", ()) if thinks else None)


@pytest.mark.parametrize(("name", "start"), [("reasoning_effort", "^"), ("thinking_mode", "")])
def test_a_value_that_v4_does_not_know_is_refused(built_in, name, start):
    with pytest.raises(InvalidRequestError, match=f"{start}{name} must be "):
        built_in.dialect.render(chat(template_kwargs=json.dumps({name: "hihg"})))


@pytest.mark.parametrize(
    ("begun", "ending", "expected"),
    [
        ({"content": "It"}, "<think></think>It", (" is</think>dry", "")),
        ({"content": "It", "reasoning": "Hm."}, "<think>Hm.</think>It", (" is</think>dry", "")),
        ({"reasoning": "It"}, "<think>It", ("dry", " is")),
    ],
)
def test_v4_continues_an_answer_or_a_thought(built_in, begun, ending, expected):
    prompt = chat(tools=SHORT_TOOLS, continue_final_message=True, template_kwargs='{"thinking": true}')
    prompt = replace(prompt, messages=[QUESTION, Message(role="assistant", **begun)])
    text, reply_format = built_in.dialect.render(prompt)
    assert text.endswith("<｜Assistant｜>" + ending)
    assert reply_format.new_reply().push(" is</think>dry", last=True)[:2] == expected


def test_a_later_system_message_keeps_its_place_and_turns_end_at_v4s_own_token(built_in):
    text, _ = built_in.dialect.render(Chat(messages=[QUESTION, Message(role="system", content="Be brief.")]))
    assert text == f"{BOS}<｜User｜>Rain?\n\nBe brief.<｜Assistant｜></think>"
    assert built_in.tokenizer.token_id(END) in built_in.info.eos_token_ids


def test_any_other_template_wins_over_the_built_in_one(tiny, tmp_path, built_in):
    own = open_checkpoint(str(copy_with(tiny, tmp_path, **V4)), weights=False)
    given = open_checkpoint(str(built_in.checkpoint.folder), weights=False, chat_template=TEMPLATE)
    assert ChatTemplate(own).source == ChatTemplate(given).source == TEMPLATE


@pytest.mark.parametrize(
    ("file", "calls", "sign", "opener"),
    [
        ("deepseek-ai-DeepSeek-R1-Distill-Llama-8B", "deepseek_v3", "functions:", "<｜tool▁calls▁begin"),
        ("deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", "deepseek_v3", "functions:", "<｜tool▁calls▁begin"),
        ("deepseek-ai-DeepSeek-V3.1", "deepseek_v3_1", "### weather\nDescription: ", "<｜tool▁calls▁begin"),
        ("deepseek-ai-DeepSeek-V3.2", "deepseek_v3_2", "<functions>", "\n\n<｜DSML｜"),
        ("deepseek-ai-DeepSeek-V4", "deepseek_v4", "Tool Schemas", "\n\n<｜DSML｜"),
        ("GLM-4.7-Flash", "glm_one_line", "<tools>", "<tool_call>"),
    ],
)
def test_the_calls_that_a_published_template_writes_are_read_back(tiny, tmp_path, file, calls, sign, opener):
    dialect = dialect_of(tiny, tmp_path, llama_cpp.chat_templates()[file])
    rounds = itertools.chain(*[[QUESTION, *exchange(CALLS, content="Remark.")]] * 2, [QUESTION])
    prompt = Chat(messages=list(rounds), tools=SHORT_TOOLS, template_kwargs='{"reasoning_effort": "none"}')
    text, reply_format = dialect.render(prompt)
    assert reply_format.body.calls is CALL_FORMATS[calls]
    assert sign in text
    _, *turns = text.split("Remark." + opener)
    assert len(turns) == 2
    for turn in turns:
        written = turn.partition(END)[0].partition("<|observation|>")[0]
        answer, _, pieces = reply_format.new_reply().push("Remark." + opener + written, last=True)
        assert answer == "Remark."
        # GLM's bare values take their types from a schema, and this one lists none of them.
        expected = [*ARGUMENTS[:2], ARGUMENTS[2] | ({"a": 7} if "GLM" in file else {})]
        assert [json.loads(call.arguments) for call in join_calls(pieces)] == expected
