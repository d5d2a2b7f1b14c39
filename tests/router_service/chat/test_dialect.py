import json

import pytest
from transformers import PreTrainedTokenizerFast

from kvrelay import Chat, Message, Sampling, ToolCall
from kvrelay_core.errors import InvalidRequestError
from router_service.chat.call_formats import LlamaJson, QwenJson, QwenXml
from support.chats import FORMATS, NO_THINKING, SCHEMAS, TOOLS, chat, served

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


@pytest.mark.parametrize("family", FORMATS)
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
    ("family", "variables", "calls", "thinking"),
    [
        ("qwen_json", None, QwenJson, "maybe"),
        ("qwen_json", NO_THINKING, QwenJson, "never"),
        ("qwen_xml", None, QwenXml, "begun"),
        ("qwen_xml", NO_THINKING, QwenXml, "never"),
        ("llama", None, LlamaJson, "never"),
        ("no_tools", None, QwenJson, "never"),
    ],
)
def test_the_template_tells_how_its_model_calls_and_thinks(templated, family, variables, calls, thinking):
    reply_format = (
        served(templated[family])
        .prepare(chat(tools=TOOLS, template_kwargs=variables), Sampling(), 4096)
        .reply_format
    )
    assert (type(reply_format.calls), reply_format.thinking) == (calls, thinking)


def test_a_template_that_knows_no_tools_still_shows_them_and_the_calls_so_far(templated):
    model = served(templated["no_tools"])
    text = b"".join(
        map(model.tokenizer.token_bytes, model.tokenize(Chat(messages=HISTORY, tools=TOOLS)))
    ).decode()
    assert text.startswith("system\nBe brief.\n\nYou can call")
    assert all(tool.parameters in text and tool.description in text for tool in TOOLS)
    assert QwenJson().write("weather", ARGUMENTS) + "\ntool\nDry." in text


def test_a_call_format_that_we_cannot_parse_is_refused_but_chats_work(templated):
    model = served(templated["unknown"])
    with pytest.raises(InvalidRequestError, match="neither Qwen's nor Llama's"):
        model.tokenize(chat(tools=TOOLS))
    assert model.tokenize(chat())


def test_earlier_arguments_must_be_json(templated):
    broken = Message(role="assistant", tool_calls=[ToolCall(name="note", arguments='{"text')])
    with pytest.raises(
        InvalidRequestError, match=r"messages\[0\].tool_calls\[0\].arguments is not valid JSON"
    ):
        served(templated["llama"]).tokenize(Chat(messages=[broken]))
