"""Every format of calls and of reasoning. A checkpoint's chat template decides which ones it gets."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from router_service.chat.formats import deepseek, harmony
from router_service.chat.formats.calls import ID, BareJsonCall, CallFormat, DelimitedCalls
from router_service.chat.formats.gemma_arguments import QUOTE, GemmaArguments
from router_service.chat.formats.reasoning import ReasoningFormat, TaggedThought
from router_service.chat.formats.tagged_arguments import TaggedArguments

_JSON_LIST = DelimitedCalls(
    starts={},
    before_name='{"name": "',
    after_name='", "arguments": ',
    after_arguments="}",
    separator=", ",
    end="]",
)
_MISTRAL_LIST = replace(_JSON_LIST, argument_suffixes=(f', "id": "{ID}"', ""), markers=("[TOOL_CALLS]",))
_MISTRAL_ARGS = DelimitedCalls(
    starts={"[TOOL_CALLS]": ""},
    after_name="[ARGS]",
    separator="[TOOL_CALLS]",
    markers=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
)


def _glm(line_break: str) -> DelimitedCalls:
    after_key, after_value = f"</arg_key>{line_break}<arg_value>", f"</arg_value>{line_break}"
    return DelimitedCalls(
        starts={"<tool_call>": ""},
        after_name=line_break,
        arguments=TaggedArguments("<arg_key>", after_key, after_value, end="</tool_call>"),
        separator=f"{line_break}<tool_call>",
        markers=("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    )


CALL_FORMATS: dict[str, CallFormat] = {
    "qwen_json": DelimitedCalls(
        starts={"<tool_call>": ""},
        before_name='\n{"name": "',
        after_name='", "arguments": ',
        after_arguments="}\n</tool_call>",
        separator="\n<tool_call>",
    ),
    "qwen_xml": DelimitedCalls(
        starts={"<tool_call>": ""},
        before_name="\n<function=",
        after_name=">\n",
        arguments=TaggedArguments("<parameter=", ">\n", "\n</parameter>\n", end="</function>\n</tool_call>"),
        separator="\n<tool_call>",
    ),
    "llama": BareJsonCall(),
    # Granite 3.1 writes <tool_call>, although its template asks for the special token.
    "granite": replace(
        _JSON_LIST, starts={"<|tool_call|>": "[", "<tool_call>": "["}, markers=("<|tool_call|>",)
    ),
    "phi": replace(
        _JSON_LIST,
        starts={"<|tool_call|>": "[", "functools[": ""},
        end="]<|/tool_call|>",
        markers=("<|tool_call|>", "<|/tool_call|>"),
    ),
    "mistral_list": replace(_MISTRAL_LIST, starts={"[TOOL_CALLS]": "["}),
    "mistral_spaced_list": replace(_MISTRAL_LIST, starts={"[TOOL_CALLS]": " ["}),
    "mistral_args": _MISTRAL_ARGS,
    "mistral_ids": replace(_MISTRAL_ARGS, name_suffixes=(f"[CALL_ID]{ID}", "")),
    "gemma": DelimitedCalls(
        starts={"<|tool_call>": ""},
        before_name="call:",
        arguments=GemmaArguments(),
        after_arguments="<tool_call|>",
        separator="<|tool_call>",
        markers=("<|tool_call>", "<tool_call|>", QUOTE),
    ),
    "harmony": harmony.CALLS,
    "glm": _glm(line_break="\n"),
    "glm_one_line": _glm(line_break=""),
    "deepseek_v3": deepseek.V3,
    "deepseek_v3_1": deepseek.V3_1,
    "deepseek_v3_2": deepseek.dsml("function_calls"),
    "deepseek_v4": deepseek.dsml("tool_calls"),
}

# A format is recognised by how the template writes an earlier call. Some templates show tools but write no
# calls, and for those, the first of these texts that the source has decides.
CALL_FORMAT_BY_SIGN = {
    "<|/tool|>": CALL_FORMATS["phi"],
    "<|tool_call|>": CALL_FORMATS["granite"],
    "<tool_call>": CALL_FORMATS["qwen_json"],
}

# The router asks for this one if the template knows nothing of tools.
PROMPTED_CALL_FORMAT = CALL_FORMATS["qwen_json"]


class Prompted(NamedTuple):
    """How the router asks for calls, where the template shows no tools."""

    calls: CallFormat
    list_tools: Callable[[list[dict[str, Any]]], str] | None = None  # if the model knows a certain text


# Some models have a format of their own, although their templates show no tools. The first row decides of
# which the source has all the texts.
PROMPTED_BY_SIGNS = {
    (deepseek.CALLS_BEGIN, "```json"): Prompted(deepseek.V3),
    (deepseek.CALLS_BEGIN,): Prompted(deepseek.V3_1, deepseek.list_tools_for_v3_1),
}

_THINK = TaggedThought(openers=("<think>", "\n<think>"), closer="</think>", gap="\n\n")

# The first of these texts that the template's source has decides.
REASONING_FORMAT_BY_SIGN: dict[str, ReasoningFormat] = {
    "<|channel|>final": harmony.Channels(),
    "<|channel>": TaggedThought(
        openers=("<|channel>thought",),
        closer="<channel|>",
        markers=("<|channel>", "<channel|>"),
        reopens=True,
    ),
    "[THINK]": TaggedThought(openers=("[THINK]",), closer="[/THINK]", markers=("[THINK]", "[/THINK]")),
    "Here is my thought process:": TaggedThought(
        openers=("Here is my thought process:",), closer="Here is my response:", gap="\n\n"
    ),
    "<response></response>": replace(_THINK, gap="", answer_tags=("<response>", "</response>")),
    "</think>": _THINK,
    "<think>": _THINK,
}
