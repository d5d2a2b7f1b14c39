"""Small chat templates that write thoughts and tool calls as each model family does, and tools for them."""

# ruff: noqa: RUF001

import json
from importlib import resources
from typing import NamedTuple

import tokenizers

from kvrelay import Chat, Message, Tool
from kvrelay_core.checkpoint import open_checkpoint
from kvrelay_core.completion import join_deltas
from kvrelay_core.request import Output, Token
from router_service.request.answer import Answer
from router_service.request.served_model import ServedModel
from support.checkpoints import TEMPLATE, copy_with

_FRAME = (
    "{%% for tool in tools or [] %%}{{ tool | tojson }}\n{%% endfor %%}"
    "{%% for m in messages %%}<|start|>{{ m.role }}\n%s{{ m.content }}"
    "{%% for call in m.tool_calls or [] %%}{%% set f = call.function %%}%s{%% endfor %%}"
    "<|end|>\n{%% endfor %%}"
    "<|start|>assistant\n%s"
)
_THOUGHT = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
_NO_THOUGHT = "{% if enable_thinking is false %}<think>\n\n</think>\n\n"
_LISTS_TOOLS = "{% if tools %}Write <|tool_call|> and a list to call {{ tools | tojson }}{% endif %}"
_ALTERNATES = (
    "{% for m in messages[messages[0].role == 'system':] if m.role != 'tool' and not m.tool_calls %}"
    "{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('out of turn') }}{% endif %}"
    "{% endfor %}"
)
_GLM = _FRAME % (
    "{% if m.reasoning_content %}\n<think>{{ m.reasoning_content }}</think>\n{% endif %}",
    "<tool_call>{{ f.name }}\n{% for key, value in f.arguments | items %}<arg_key>{{ key }}</arg_key>\n"
    "<arg_value>{{ value if value is string else value | tojson }}</arg_value>\n{% endfor %}</tool_call>",
    "{% if enable_thinking is false %}<think></think>\n{% endif %}",
)
# Like the published ones, it shows no tools and needs arguments as text.
_DEEPSEEK = (
    "{%% for m in messages %%}<|start|>{{ m.role }}\n{{ m.content }}{%% for call in m.tool_calls or [] %%}"
    "{%% set f = call.function %%}{{ '<｜tool▁calls▁begin｜>' if loop.first else '%s' }}"
    "<｜tool▁call▁begin｜>{{ %s }}<｜tool▁call▁end｜>{{ '<｜tool▁calls▁end｜>' if loop.last }}{%% endfor %%}"
    "<|end|>{%% endfor %%}<|start|>assistant\n%s"
)
# The built-in template, but it thinks unless told not to.
_DSML = (
    (resources.files("router_service.chat") / "templates/deepseek_v4.jinja")
    .read_text("utf-8")
    .replace("default(enable_thinking)", "default(enable_thinking) | default(true)")
    .replace("<｜end▁of▁sentence｜>", "<|end|>")
)
TEMPLATES = {
    "qwen_json": _FRAME
    % (
        _THOUGHT,
        '<tool_call>\n{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}\n</tool_call>',
        _NO_THOUGHT + "{% endif %}",
    ),
    "qwen_xml": _FRAME
    % (
        _THOUGHT,
        "<tool_call>\n<function={{ f.name }}>\n"
        "{% for key, value in f.arguments | items %}<parameter={{ key }}>\n"
        "{{ value if value is string else value | tojson }}\n</parameter>\n{% endfor %}"
        "</function>\n</tool_call>",
        _NO_THOUGHT + "{% else %}<think>\n{% endif %}",
    ),
    "llama": _FRAME % ("", '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}', ""),
    "unknown": _FRAME % ("", "[CALL]{{ f.name }}", ""),
    "no_tools": TEMPLATE,
    "smollm3": "{% for tool in xml_tools or [] %}{{ tool }} goes in <tool_call>\n{% endfor %}"
    + TEMPLATE
    + "{% if enable_thinking is false %}<think>\n\n</think>\n{% endif %}",
    "granite": _LISTS_TOOLS
    + "{% if thinking %}Use <think></think>, then <response></response>.{% endif %}"
    + TEMPLATE,
    "granite_prose": _LISTS_TOOLS
    + "{% if thinking %}Say 'Here is my thought process:', then 'Here is my response:'.{% endif %}"
    + TEMPLATE,
    "phi": TEMPLATE.replace("<|end|>", "{% if m.tools %}<|tool|>{{ m.tools }}<|/tool|>{% endif %}<|end|>"),
    # It shows the system message only if a question comes last.
    "mistral_list": _ALTERNATES
    + "{{ tools | tojson if tools }}{% for m in messages if m.role != 'system' %}<|start|>"
    "{{ messages[0].content + '\n\n' if loop.last and m.role == 'user' and messages[0].role == 'system' }}"
    "{{ m.content }}{% if m.role == 'tool' and m.tool_call_id | length != 9 %}{{ raise_exception('id') }}"
    "{% endif %}{{ m.tool_call_id }}"
    "{% for call in m.tool_calls %}{{ '[TOOL_CALLS][' if loop.first else ', ' }}"
    "{{ dict(call.function, id=call.id) | tojson }}{{ ']' if loop.last }}{% endfor %}<|end|>{% endfor %}",
    "mistral_ids": _FRAME
    % ("", "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ call.id }}[ARGS]{{ f.arguments | tojson }}", ""),
    "mistral_args": _ALTERNATES
    + (_FRAME % ("", "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}", "")).replace(
        "{{ m.content }}",
        "{% if m.content is string %}{{ m.content }}{% else %}"
        "[THINK]{{ m.content[0].thinking }}[/THINK]{{ m.content[1].text }}{% endif %}",
    ),
    "gemma": "{% macro show(v) %}"
    '{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    "{% for key, each in v | dictsort %}{{ key }}:{{ show(each) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% else %}{{ v | tojson(separators=',:') }}{% endif %}{% endmacro %}"
    + _FRAME
    % (
        "{% if m.reasoning_content %}<|channel>thought\n{{ m.reasoning_content }}\n<channel|>{% endif %}",
        "<|tool_call>call:{{ f.name }}{{ show(f.arguments) }}<tool_call|>",
        "{% if enable_thinking is false %}<|channel>thought\n<channel|>{% endif %}",
    ),
    # It writes one call of a message, and only the first message may be the system's.
    "harmony": "{{ reasoning_effort }}{% for tool in tools or [] %}"
    "{{ tool.function.name + ': ' + tool.function.description }}{% endfor %}"
    "{% for m in messages if m.role != 'system' or m is sameas messages[0] %}{% if m.tool_calls %}"
    "{% if m.content and m.thinking %}{{ raise_exception('one or the other') }}{% endif %}"
    "<|start|>assistant<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|>"
    "{% set f = m.tool_calls[0].function %}<|start|>assistant to=functions.{{ f.name }}"
    "<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|return|>"
    "{% else %}<|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}"
    "<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}<|start|>assistant",
    "glm": _GLM,
    "glm_one_line": _GLM.replace("\n", ""),
    "deepseek_v3": _DEEPSEEK
    % (
        "\n",
        "'function<｜tool▁sep｜>' + f.name + '\n```json\n' + f.arguments + '\n```'",
        _NO_THOUGHT + "{% else %}<think>\n{% endif %}",
    ),
    "deepseek_v3_1": (
        _DEEPSEEK
        % (
            "",
            "f.name + '<｜tool▁sep｜>' + f.arguments",
            "{{ '</think>' if thinking is false else '<think>' }}",
        )
    ).replace("{{ m.content }}", "{{ '</think>' if m.role == 'assistant' }}{{ m.content }}"),
    "deepseek_v3_2": _DSML.replace("｜tool_calls>", "｜function_calls>"),
    "deepseek_v4": _DSML,
    "two_roles": "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}"
    "{{ raise_exception('out of turn') }}{% endif %}{% endfor %}" + TEMPLATE,
    "joins_defaults": "{% for tool in tools or [] %}{{ tool.function.name }} goes in <tool_call>"
    "{% for p in (tool.function.parameters.properties or {}).values() if 'default' in p %}"
    "{{ '(' + (p.default if p.enum or p.oneOf else p.default | tojson) + ')' }}{% endfor %}{% endfor %}"
    + TEMPLATE,
    "needs_content": _ALTERNATES
    + "{% for m in messages if not m.content %}{{ raise_exception('empty') }}{% endfor %}"
    + TEMPLATE,
    "drops_results": TEMPLATE.replace("in messages", "in messages if m.role != 'tool'"),
}
# Those of Phi are ordinary tokens, and Granite's thoughts have none. DeepSeek's are tried both ways.
_SPECIAL_TOKENS = {
    "granite": ["<|tool_call|>"],
    "mistral_list": ["[TOOL_CALLS]"],
    "mistral_ids": ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"],
    "mistral_args": ["[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"],
    "gemma": ["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"],
    "glm_one_line": ["<arg_key>", "</arg_key>", "<arg_value>"],
    "deepseek_v3": [
        "<｜tool▁calls▁begin｜>",
        "<｜tool▁call▁begin｜>",
        "<｜tool▁sep｜>",
        "<｜tool▁call▁end｜>",
    ],
    "deepseek_v3_2": ["｜DSML｜"],
    "harmony": ["<|channel|>", "<|message|>", "<|constrain|>", "<|end|>"],
}
_ORDINARY_TOKENS = {
    "deepseek_v3_1": [*_SPECIAL_TOKENS["deepseek_v3"], "<｜tool▁calls▁end｜>"],
    "deepseek_v4": ["｜DSML｜"],
}


class Habits(NamedTuple):
    """What a family's model writes, apart from its calls."""

    thought: str = ""  # with %s for the reasoning
    answer: str = "%s"  # after a thought
    remark: str = "%s"  # text before calls. Empty if there can be none
    parallel: bool = True


_NEXT_MESSAGE = "<|end|><|start|>assistant"
FORMATS = {
    "qwen_json": Habits("<think>\n%s\n</think>\n\n", remark="%s\n\n"),
    "qwen_xml": Habits("%s\n</think>\n\n", remark="%s\n\n"),
    "llama": Habits(remark="", parallel=False),
    "granite": Habits("<think>%s</think><response>", answer="%s</response>"),
    "phi": Habits(),
    "mistral_list": Habits(),
    "mistral_ids": Habits(),
    "mistral_args": Habits("[THINK]%s[/THINK]"),
    "gemma": Habits("<|channel>thought\n%s\n<channel|>"),
    "harmony": Habits(
        "<|channel|>analysis<|message|>%s" + _NEXT_MESSAGE,
        answer="<|channel|>final<|message|>%s",
        remark="<|channel|>commentary<|message|>%s" + _NEXT_MESSAGE,
        parallel=False,
    ),
    "glm": Habits("\n<think>%s</think>\n", remark="%s\n"),
    "glm_one_line": Habits("<think>%s</think>"),
    "deepseek_v3": Habits("%s\n</think>\n\n"),
    "deepseek_v3_1": Habits("%s</think>"),
    "deepseek_v3_2": Habits("%s</think>"),
    "deepseek_v4": Habits("%s</think>"),
}

SCHEMAS = {
    "weather": {
        "type": "object",
        "properties": {
            "city": {"type": "string", "maxLength": 6},
            "unit": {"$ref": "#/$defs/Unit"},
            "days": {
                "type": "array",
                "items": {"type": "integer", "minimum": 0, "maximum": 9},
                "maxItems": 3,
            },
            "hourly": {"type": "boolean"},
        },
        "required": ["city", "unit"],
        "$defs": {"Unit": {"enum": ["C", "CC", "12"]}},
    },
    "weather_now": {"type": "object", "properties": {}},
    "note": {
        "type": "object",
        "properties": {"text": {"type": "string"}, "tag": {"anyOf": [{"type": "string"}, {"type": "null"}]}},
        "required": ["text"],
    },
}
TOOLS = [
    Tool(name=name, description=f"Größe of {name}", parameters=json.dumps(schema))
    for name, schema in SCHEMAS.items()
]
SHORT_TOOLS = TOOLS[:2]  # a random model soon ends a call to one of these
_ENDS = {"bos_token": "<|start|>", "eos_token": "<|end|>"}
NO_THINKING = '{"enable_thinking": false}'


def chat(text="Hi", **options):
    return Chat(messages=[Message(role="user", content=text)], **options)


def with_template(folder, target, name):
    """A copy of a tiny checkpoint, with the marker tokens that the family's tokenizer has."""
    copy_with(folder, target, "tokenizer_config.json", chat_template=TEMPLATES[name])
    source = (target / "tokenizer.json").read_text()
    if name == "harmony":  # there, <|end|> ends a message and not the reply
        source = source.replace("<|end|>", "<|return|>")
    tokenizer = tokenizers.Tokenizer.from_str(source)
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", *_ORDINARY_TOKENS.get(name, [])])
    tokenizer.add_special_tokens(["</tool_call>", "<|python_tag|>", *_SPECIAL_TOKENS.get(name, [])])
    tokenizer.save(str(target / "tokenizer.json"))
    return target


def served(folder):
    return ServedModel(open_checkpoint(str(folder), weights=False))


def dialect_of(folder, target, template):
    """That of a copy of a tiny checkpoint, which gets the template's source."""
    return served(copy_with(folder, target, "tokenizer_config.json", **_ENDS, chat_template=template)).dialect


def answer_to(model, request, token_ids):
    """What the user gets if a pod sends these tokens, and no more."""
    answer = Answer("id", request, model.tokenizer.token_bytes)
    reasons = [None] * (len(token_ids) - 1)
    reasons.append("stop" if token_ids[-1] in request.params.stop_token_ids else "length")
    tokens = (
        Token(choice=0, token_id=each, finish_reason=why)
        for each, why in zip(token_ids, reasons, strict=True)
    )
    return join_deltas([answer.add(Output("id", token=token)) for token in tokens])


CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hi"}]
