import json
import re
from dataclasses import replace

import pytest
from transformers import PreTrainedTokenizerFast

from kvrelay import Chat, Message, Tool, ToolCall
from kvrelay_core.errors import InvalidRequestError, SetupError
from router_service.chat.formats.table import CALL_FORMATS
from support.chats import FORMATS, SCHEMAS, TOOLS, chat, dialect_of, served
from support.checkpoints import TEMPLATE, copy_with

SHOW_THOUGHTS = ["qwen_json", "qwen_xml", "mistral_args", "gemma", "harmony", "glm", "glm_one_line"]
SHOW_THOUGHTS += ["deepseek_v3_2", "deepseek_v4"]
ARGUMENTS = {"city": "Köln", "days": [1, 2]}
HISTORY = [
    Message(role="system", content="Be brief."),
    Message(role="user", content="Rain?"),
    Message(
        role="assistant",
        reasoning="I should look.",
        tool_calls=[ToolCall(id="call_1", name="weather", arguments=json.dumps(ARGUMENTS))],
    ),
    Message(role="tool", content="Dry.", tool_call_id="call_1"),
]


@pytest.mark.parametrize("family", ["qwen_json", "qwen_xml", "llama", "gemma"])
@pytest.mark.parametrize("variables", [{}, {"enable_thinking": False}])
def test_tools_calls_and_variables_render_as_in_transformers(templated, family, variables):
    call = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}
    messages = [{"role": message.role, "content": message.content} for message in HISTORY]
    messages[2] |= {"reasoning_content": "I should look.", "tool_calls": [call]}
    functions = [
        {"name": each.name, "description": each.description, "parameters": SCHEMAS[each.name]}
        for each in TOOLS
    ]
    expected = PreTrainedTokenizerFast.from_pretrained(templated[family]).apply_chat_template(
        messages,
        tools=[{"type": "function", "function": function} for function in functions],
        add_generation_prompt=True,
        **variables,
    )["input_ids"]
    prompt = Chat(messages=HISTORY, tools=TOOLS, template_kwargs=json.dumps(variables))
    assert served(templated[family]).tokenize(prompt) == expected


@pytest.mark.parametrize(
    ("family", "calls"),
    [
        *((name, name) for name in FORMATS),
        *((name, "qwen_json") for name in ("no_tools", "smollm3", "two_roles", "drops_results")),
    ],
)
def test_a_template_tells_how_its_model_calls_and_shows_every_part_of_an_untidy_chat(
    templated, family, calls
):
    cities = ("Aachen", "Bonn")
    made = [
        ToolCall(id=f"call_{city.lower()}", name="note", arguments=json.dumps({"text": city}))
        for city in cities
    ]
    messages = [
        Message(role="system", content="Be brief."),
        Message(role="system", content="Be kind."),
        Message(role="assistant", content="Welcome."),
        Message(role="user", content="Rain?"),
        Message(role="system", content="It is May."),
        Message(role="assistant", content="One moment.", reasoning="I should look.", tool_calls=made),
        Message(role="tool", content="Wet.", tool_call_id=made[1].id),
        Message(role="tool", content="Dry.", tool_call_id=made[0].id),
    ]
    for more in ([], [Message(role="user", content="Well?")]):
        prompt = Chat(messages=messages + more, tools=[*TOOLS, Tool(name="undescribed")])
        text, reply_format = served(templated[family]).dialect.render(prompt)
        assert reply_format.body.calls is CALL_FORMATS[calls]
        parts = [*cities, "undescribed", *(message.content for message in prompt.messages)]
        assert [part for part in parts if text.count(part) != 1] == []
        assert ("I should look." in text) == (family in SHOW_THOUGHTS)


def test_a_template_that_writes_one_call_a_message_gets_each_beside_its_result(templated):
    made = [ToolCall(id=name, name=name) for name in "ab"]
    results = [Message(role="tool", content=f"Result {name}", tool_call_id=name) for name in "ba"]
    prompt = Chat(messages=[HISTORY[1], Message(role="assistant", tool_calls=made), *results])
    text, _ = served(templated["harmony"]).dialect.render(prompt)
    assert re.findall(r"functions\.\w|Result \w", text) == [
        "functions.a",
        "Result a",
        "functions.b",
        "Result b",
    ]


@pytest.mark.parametrize("family", ["gemma", "glm", "smollm3", "drops_results"])
@pytest.mark.parametrize(
    ("call_ids", "result_ids", "order"),
    [
        ("abc", "cab", "120"),
        ("abc", "ca", "10"),
        ("abc", "cxa", "210"),
        ("ab", "xyba", "3201"),
        ("aba", "baa", "102"),
        (["", ""], ["", ""], "01"),
    ],
)
def test_results_are_shown_in_the_order_of_their_calls(templated, family, call_ids, result_ids, order):
    made = [ToolCall(id=each, name="note") for each in call_ids]
    results = [
        Message(role="tool", content=f"Result {index}", tool_call_id=each)
        for index, each in enumerate(result_ids)
    ]
    exchange = [HISTORY[1], Message(role="assistant", tool_calls=made), *results]
    text, _ = served(templated[family]).dialect.render(Chat(messages=exchange * 2))
    assert "".join(re.findall(r"Result (\d)", text)) == order * 2


@pytest.mark.parametrize(
    ("parameter", "shown"),
    [
        ({"type": "integer", "enum": [1, 2], "default": 1}, "(1)"),
        ({"enum": ["a", None], "default": None}, "(null)"),
        ({"enum": [True, False], "default": False}, "(false)"),
        ({"oneOf": [{"type": "string"}, {"type": "number"}], "default": 2.5}, "(2.5)"),
        ({"enum": ["a"], "default": "a"}, "(a)"),
        ({"type": "integer", "default": 1}, "(1)"),
    ],
)
def test_a_default_becomes_json_text_only_where_a_template_needs_text(templated, parameter, shown):
    schema = json.dumps({"type": "object", "properties": {"a": parameter}})
    prompt = chat(tools=[Tool(name="f", parameters=schema), Tool(name="bare")])
    assert shown in served(templated["joins_defaults"]).dialect.render(prompt)[0]
    assert schema in served(templated["qwen_json"]).dialect.render(prompt)[0]


@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
def test_an_empty_message_is_filled_only_for_a_template_that_refuses_it(templated, role):
    messages = [*HISTORY, Message(role="assistant", content="No."), HISTORY[1]]
    messages = [replace(each, content="") if each.role == role else each for each in messages]
    for family, content in (("needs_content", " "), ("no_tools", "")):
        text, _ = served(templated[family]).dialect.render(Chat(messages=messages))
        assert f"<|start|>{role}\n{content}<|end|>" in text


@pytest.mark.parametrize("rest", [[], [Message(role="assistant", content="Welcome.")], HISTORY[2:]])
def test_a_system_message_that_belongs_in_a_question_is_shown_in_a_chat_with_none(templated, rest):
    text, _ = served(templated["mistral_list"]).dialect.render(Chat(messages=[HISTORY[0], *rest]))
    assert text.startswith("<|start|>Be brief.<|end|>")


def test_a_call_and_its_result_get_the_same_short_id_every_time(templated):
    first, second = (
        served(templated["mistral_list"]).dialect.render(Chat(messages=HISTORY))[0] for _ in range(2)
    )
    assert first == second
    assert re.search(r'"id": "([A-Za-z0-9]{9})".*Dry\.\1', first)


@pytest.mark.parametrize(
    ("family", "variables", "sign", "is_shown"),
    [
        ("granite", {}, "<think>", False),
        ("granite", {"enable_thinking": True}, "<think>", True),
        ("granite", {"reasoning_effort": "high"}, "<think>", True),
        ("granite", {"reasoning_effort": "high", "enable_thinking": False}, "<think>", False),
        ("smollm3", {"thinking": False}, "</think>", True),
        ("smollm3", {"reasoning_effort": "none"}, "</think>", True),
        ("smollm3", {"reasoning_effort": "low"}, "</think>", False),
        ("harmony", {"reasoning_effort": "low"}, "low", True),
    ],
)
def test_a_wish_to_think_reaches_the_template_by_its_own_name(templated, family, variables, sign, is_shown):
    dialect = served(templated[family]).dialect
    assert dialect.takes_reasoning_effort
    assert (sign in dialect.render(chat(template_kwargs=json.dumps(variables)))[0]) == is_shown


def test_a_template_is_found_with_the_processor_of_a_multimodal_checkpoint(tiny, tmp_path):
    copy_with(tiny, tmp_path, "tokenizer_config.json", chat_template=None)
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    assert served(tmp_path).tokenize(chat()) == served(tiny).tokenize(chat())


@pytest.mark.parametrize("names", [["tekken.json"], ["tokenizer.model"], []])
def test_a_checkpoint_without_tokenizer_json_is_told_that_no_other_file_will_do(tiny, tmp_path, names):
    (copy_with(tiny, tmp_path) / "tokenizer.json").unlink()
    for name in names:
        (tmp_path / name).write_text("{}")
    unread = names[0] if names else "tekken.json or tokenizer.model"
    with pytest.raises(
        SetupError, match=rf"no tokenizer\.json, which kvrelay needs; it can't read {unread}\."
    ):
        served(tmp_path)


def test_a_template_that_knows_no_tools_still_shows_them_and_the_calls_so_far(templated):
    model = served(templated["no_tools"])
    text = b"".join(
        map(model.tokenizer.token_bytes, model.tokenize(Chat(messages=HISTORY, tools=TOOLS)))
    ).decode()
    assert text.startswith("system\nBe brief.\n\nYou can call")
    assert all(tool.parameters in text and tool.description in text for tool in TOOLS)
    assert json.dumps(ARGUMENTS, ensure_ascii=False) + "}\n</tool_call>\ntool\nDry." in text


def test_a_call_format_that_we_cannot_parse_is_refused_but_chats_work(templated):
    model = served(templated["unknown"])
    with pytest.raises(InvalidRequestError, match=r"none of the known formats .*qwen_json"):
        model.tokenize(chat(tools=TOOLS))
    assert model.tokenize(chat())


@pytest.mark.parametrize(
    ("sent", "shown"),
    [
        ('{"city": "K\\u00f6l', {"city": "Köl"}),
        ('{"days": [1, 2', {"days": [1, 2]}),
        (json.dumps('{"city": "Oslo"}'), {"city": "Oslo"}),
        *((text, {}) for text in ("", " ", "null", "{")),
        *(
            (text, {"invalid_json": text})
            for text in ('{"text', '{"a": 1}{"a": 2}', "{'a': 1}", "[1]", "7", '"Oslo"', '{"a": "\\ud800"}')
        ),
        pytest.param('{"a":' * 999, {"invalid_json": '{"a":' * 999}, id="deep"),
    ],
)
def test_earlier_arguments_are_mended_or_else_shown_as_text(templated, sent, shown):
    broken = Message(role="assistant", tool_calls=[ToolCall(name="note", arguments=sent)])
    text, _ = served(templated["llama"]).dialect.render(Chat(messages=[broken]))
    assert f'"parameters": {json.dumps(shown, ensure_ascii=False)}}}<|end|>' in text


def test_developer_and_function_messages_give_the_prompt_of_system_and_tool_messages(templated):
    def render(system, ids, *results):
        calls = [ToolCall(id=each, name=name) for each, name in zip(ids, "fg", strict=True)]
        messages = [Message(role=system, content="Hi"), Message(role="assistant", tool_calls=calls), *results]
        return served(templated["qwen_json"]).dialect.render(Chat(messages=messages))[0]

    older = (Message(role="function", name=name, content=name * 3) for name in "gf")
    newer = (Message(role="tool", tool_call_id=name, content=name * 3) for name in "fg")
    assert render("developer", ["", ""], *older) == render("system", "fg", *newer)


@pytest.mark.parametrize("role", ["wizard", "User", "content", "role"])
def test_an_unknown_role_is_refused_even_if_the_template_would_print_it(templated, role):
    with pytest.raises(InvalidRequestError, match=rf"^messages\[1\]\.role must be one of .* not '{role}'"):
        served(templated["two_roles"]).tokenize(Chat(messages=[HISTORY[1], Message(role=role, content="Hi")]))


def test_a_message_that_no_rewrite_can_show_is_refused_by_name(tiny, tmp_path):
    dialect = dialect_of(tiny, tmp_path, TEMPLATE.replace("in messages", "in messages[-5:]"))
    assert dialect.render(Chat(messages=[HISTORY[1]] * 5))
    with pytest.raises(InvalidRequestError, match=r"^messages\[0\]\.content can't be shown"):
        dialect.render(Chat(messages=[HISTORY[1]] * 6))


def test_a_template_that_drops_even_a_lone_question_gets_a_warning_at_start(tiny, tmp_path, caplog):
    dialect = dialect_of(tiny, tmp_path, "Always the same.")
    assert "leaves out even a lone user message" in caplog.text
    assert dialect.render(chat())[0] == "Always the same."
