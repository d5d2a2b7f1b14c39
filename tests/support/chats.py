"""Small chat templates that write thoughts and tool calls as each model family does, and tools for them."""

import json

import tokenizers

from kvrelay import Chat, Message, Tool
from kvrelay_core.checkpoint import open_checkpoint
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
}
FORMATS = ["qwen_json", "qwen_xml", "llama"]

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
NO_THINKING = '{"enable_thinking": false}'


def chat(text="Hi", **options):
    return Chat(messages=[Message(role="user", content=text)], **options)


def with_template(folder, target, name):
    """A copy of a tiny checkpoint, with the marker tokens that Qwen's and Llama's tokenizers have."""
    copy_with(folder, target, "tokenizer_config.json", chat_template=TEMPLATES[name])
    tokenizer = tokenizers.Tokenizer.from_file(str(target / "tokenizer.json"))
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>"])
    tokenizer.add_special_tokens(["</tool_call>", "<|python_tag|>"])
    tokenizer.save(str(target / "tokenizer.json"))
    return target


def served(folder):
    return ServedModel(open_checkpoint(str(folder), weights=False))


CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hi"}]
