"""The published templates of the families that kvrelay serves, from llama.cpp's copies."""

import json
import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from transformers import PreTrainedTokenizerFast

from kvrelay import Chat, Message, ToolCall
from kvrelay_core.errors import InvalidRequestError
from support import llama_cpp
from support.chats import SHORT_TOOLS, TEMPLATES, chat, dialect_of, served
from support.histories import missing_from, untidy_chats

pytestmark = pytest.mark.slow

FILES = {
    "smollm3": "HuggingFaceTB-SmolLM3-3B",
    "qwen2.5": "Qwen-Qwen2.5-7B-Instruct",
    "qwen3": "Qwen-Qwen3-0.6B",
    "qwq": "Qwen-QwQ-32B",
    "qwen3-coder": "Qwen3-Coder",
    "qwen3.5": "Qwen3.5-4B",
    "llama": "meta-llama-Llama-3.1-8B-Instruct",
    "granite3.3": "ibm-granite-granite-3.3-2B-Instruct",
    "granite4": "ibm-granite-granite-4.0",
    "phi": "microsoft-Phi-3.5-mini-instruct",
    "nemo": "mistralai-Mistral-Nemo-Instruct-2407",
    "mistral-small": "Mistral-Small-3.2-24B-Instruct-2506",
    "ministral": "mistralai-Ministral-3-14B-Reasoning-2512",
    "gemma2": "google-gemma-2-2b-it",
    "gemma4": "google-gemma-4-31B-it",
    "gpt-oss": "openai-gpt-oss-120b",
    "glm": "GLM-4.6",
    "r1-distill": "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
    "deepseek": "deepseek-ai-DeepSeek-V3.1",
    "deepseek3.2": "deepseek-ai-DeepSeek-V3.2",
    "deepseek4": "deepseek-ai-DeepSeek-V4",
    "r1": "deepseek-ai-DeepSeek-R1-Distill-Llama-8B",  # the same as R1's own
    "glm-flash": "GLM-4.7-Flash",
}
QUESTION = Message(role="user", content="Rain?")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: tmp_path_factory.mktemp("published") for name in FILES}


@pytest.fixture(scope="module")
def published(tiny, folders):
    sources = llama_cpp.chat_templates()
    return {name: dialect_of(tiny, folders[name], sources[file]) for name, file in FILES.items()}


def as_in_transformers(folder, messages, **options):
    messages = [
        {"role": each.role, "content": each.content}
        | ({"reasoning_content": each.reasoning} if each.reasoning else {})
        for each in messages
    ]
    return PreTrainedTokenizerFast.from_pretrained(folder).apply_chat_template(
        messages, tokenize=False, **options
    )


def test_every_text_of_any_chat_reaches_the_prompt_of_every_family(published, templated):
    small = {f"small {name}": served(templated[name]).dialect for name in TEMPLATES if name != "unknown"}

    @settings(max_examples=80)
    @given(untidy_chats())
    def check(prompt):
        for name, dialect in (published | small).items():
            assert missing_from(dialect.render(prompt)[0], prompt) == [], name

    check()


@pytest.mark.parametrize("family", FILES)
def test_open_and_closed_turns_render_as_in_transformers(published, folders, family):
    for option, value, last in (
        ("add_generation_prompt", False, "No."),
        ("continue_final_message", True, "I think "),
        ("continue_final_message", True, "Rain"),
        ("continue_final_message", True, ""),
    ):
        messages = [QUESTION, Message(role="assistant", content=last)]
        text, _ = published[family].render(Chat(messages=messages, **{option: value}))
        assert text == as_in_transformers(folders[family], messages, **{option: value})


@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt-oss", "gemma4", "granite3.3"])
@pytest.mark.parametrize("roles", [["system"], ["assistant", "user"], ["user", "user"]])
def test_an_odd_chat_that_a_template_shows_whole_is_not_rewritten(published, folders, family, roles):
    messages = [Message(role=role, content=f"Text {index}") for index, role in enumerate(roles)]
    text, _ = published[family].render(Chat(messages=messages))
    assert text == as_in_transformers(folders[family], messages, add_generation_prompt=True)


def test_a_lone_system_message_is_left_to_a_template_that_moves_it_to_the_start(published, folders):
    messages = [QUESTION, Message(role="system", content="Be brief.")]
    text, _ = published["r1-distill"].render(Chat(messages=messages))
    assert text == as_in_transformers(folders["r1-distill"], messages, add_generation_prompt=True)


def test_a_templates_own_role_works_only_there(published):
    prompt = Chat(messages=[QUESTION, Message(role="ipython", content="Dry.")])
    assert 'ipython<|end_header_id|>\n\n"Dry."' in published["llama"].render(prompt)[0]
    with pytest.raises(InvalidRequestError, match=r"^messages\[1\]\.role"):
        published["qwen3"].render(prompt)


@pytest.mark.parametrize(("family", "pattern"), [("gemma4", "response:"), ("gpt-oss", r"\|>functions\.")])
@pytest.mark.parametrize("ids", [("", ""), ("a", "a")])
def test_results_of_calls_with_missing_or_equal_ids_keep_their_functions(published, family, pattern, ids):
    calls = [ToolCall(id=each, name=name) for each, name in zip(ids, "fg", strict=True)]
    results = [Message(role="tool", content="Dry.", tool_call_id=each) for each in ids]
    prompt = Chat(messages=[QUESTION, Message(role="assistant", tool_calls=calls), *results])
    assert re.findall(pattern + r"(\w+)", published[family].render(prompt)[0]) == ["f", "g"]


CALL = '<tool_call>\n{"name": "weather_now", "arguments": {}}\n</tool_call>'


@pytest.mark.parametrize(
    ("family", "begun", "rest", "expected"),
    [
        ("smollm3", {"content": ""}, "<think>\nHm.\n</think>\n\nNo.", ("No.", "Hm.", 0)),
        ("smollm3", {"content": "<think>\nLet me"}, " see.\n</think>\n\nNo.", ("No.", " see.", 0)),
        ("smollm3", {"content": "<think>\nHm.\n</think>"}, "\n\nNo.", ("No.", "", 0)),
        ("smollm3", {"content": "<think>\nHm.\n</think>\n\nNo"}, "\n\nrain.", ("\n\nrain.", "", 0)),
        ("smollm3", {"content": "The tag is"}, "<think>.", ("<think>.", "", 0)),
        ("smollm3", {"content": "I will"}, " look.\n" + CALL, (" look.", "", 1)),
        ("qwen3", {"reasoning": "Let me"}, " see.\n</think>\n\n" + CALL, ("", " see.", 1)),
        ("qwen3.5", {"content": "It is"}, " dry.", (" dry.", "", 0)),
        ("qwen3.5", {"content": "It is", "reasoning": "Hm."}, " dry.", (" dry.", "", 0)),
        ("granite3.3", {"content": "<think>Hm.</think><response>It"}, " is.</response>", (" is.", "", 0)),
        ("gpt-oss", {"content": "It rains"}, " today.", (" today.", "", 0)),
    ],
)
def test_a_continued_reply_is_read_from_where_its_message_ends(published, family, begun, rest, expected):
    messages = [replace(QUESTION, content="Use <think>"), Message(role="assistant", **begun)]
    prompt = Chat(messages=messages, tools=SHORT_TOOLS, continue_final_message=True)
    text, reply_format = published[family].render(prompt)
    assert text.endswith(begun.get("content", begun.get("reasoning")))
    answer, reasoning, calls = reply_format.new_reply().push(rest, last=True)
    assert (answer, reasoning, len(calls)) == expected


@pytest.mark.parametrize(
    ("family", "last", "options", "reason"),
    [
        ("qwen3", {"content": "It"}, {"add_generation_prompt": True}, "both true"),
        ("qwen3", {"tool_calls": [ToolCall(name="f")]}, {}, r"messages\[1\], which has tool calls"),
        ("smollm3", {"reasoning": "Hm"}, {}, r"messages\[1\]\.reasoning, which the chat template leaves"),
        ("gpt-oss", {"reasoning": "Hm"}, {}, "not its reasoning"),
        ("gpt-oss", {"content": "It"}, {"tools": SHORT_TOOLS, "tool_choice": "required"}, "forced call"),
    ],
)
def test_what_cannot_be_continued_is_refused_by_name(published, family, last, options, reason):
    messages = [QUESTION, Message(role="assistant", **last)]
    with pytest.raises(InvalidRequestError, match=f"^continue_final_message .*{reason}"):
        published[family].render(Chat(messages=messages, continue_final_message=True, **options))


@pytest.mark.parametrize(
    ("family", "sign"),
    [("gpt-oss", "Reasoning: low\n"), ("qwen3.5", "</think>\n\n$")],
)
def test_an_effort_of_none_gives_the_least_thought_that_a_model_has(published, family, sign):
    none = chat(template_kwargs=json.dumps({"reasoning_effort": "none"}))
    assert re.search(sign, published[family].render(none)[0])


def test_an_effort_of_none_closes_a_thought_that_the_template_always_opens(tiny, tmp_path):
    dialect = dialect_of(tiny, tmp_path, TEMPLATES["no_tools"] + "<think>{{ '\\n' }}")
    text, reply_format = dialect.render(chat(template_kwargs='{"reasoning_effort": "none"}'))
    assert text == dialect.render(chat())[0] + "\n</think>\n\n"
    assert reply_format.new_reply() is None
