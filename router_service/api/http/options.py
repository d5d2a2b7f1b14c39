"""The options that every generating route takes, and the ones that none may pass over."""

import difflib
import json
from dataclasses import fields
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from kvrelay_core.api import Sampling
from router_service.api.http.objects import JsonObject, List, Object, Whole

# Fields of other routes and other servers that would change the answer, each with the value that doesn't.
_NEUTRAL: JsonObject = {
    **dict.fromkeys(["n", "best_of", "num_beams", "num_return_sequences", "length_penalty"], 1),
    **dict.fromkeys(["typical_p", "tfs", "tfs_z", "repeat_penalty", "guidance_scale"], 1),
    **dict.fromkeys(["include_reasoning", "do_sample", "add_generation_prompt"], True),
    **dict.fromkeys(["enable_thinking", "think", "thinking"], True),
    **dict.fromkeys(
        ["top_n_sigma", "n_predict", "num_predict", "thinking_budget", "thinking_token_budget"], -1
    ),
    "web_search_options": None,
    "suffix": "",
    "modalities": ["text"],
}
# The same, for those that change nothing when they are false, zero or empty.
_OFF_WHEN_EMPTY = frozenset(
    """
    messages input instructions system prompt prompt_embeds documents chat_template continue_final_message
    echo previous_response_id conversation background audio moderation mcp_servers thread
    tools tool_choice functions function_call reasoning reasoning_effort
    chat_template_kwargs lora lora_path lora_request options extra_body
    max_tokens max_completion_tokens max_output_tokens max_new_tokens min_new_tokens max_length
    stop_sequences stop_regex logprobs top_logprobs prompt_logprobs n_probs return_tokens_as_token_ids
    response_format text format output_config output_format structured_outputs structural_tag json_schema
    regex ebnf grammar guided_json guided_regex guided_choice guided_grammar guided_whitespace_pattern
    use_beam_search bad_words allowed_token_ids logits_processors custom_logit_processor no_repeat_ngram_size
    top_a mirostat mirostat_mode dry_multiplier xtc_probability dynatemp_range random_seed compaction
    routed_experts_start_len
    """.split()  # noqa: SIM905 (as a list, it would take a line for each)
)
_NO_TYPOS = ("speed", "models", "return_tokens")  # real fields that can't change the answer
_TYPO_LIKENESS = 0.88  # `max_token` is that like `max_tokens`, and `prompt_id` is not that like `prompt`


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _token_id(key: str) -> int:
    if not (key.isascii() and key.isdigit() and len(key) < 11):
        raise ValueError("should be a token id")
    return int(key)


Strings = Annotated[List[str], BeforeValidator(_listed)]


class GenerationBody(Object):
    model: str | None = None
    stream: bool = False
    return_token_ids: bool = False
    request_id: str | None = None

    temperature: float | None = None
    top_k: Whole | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Annotated[dict[Annotated[int, BeforeValidator(_token_id)], float], Field(fail_fast=True)] = {}
    seed: Whole | None = None
    min_tokens: Whole | None = None
    ignore_eos: bool | None = None
    stop_token_ids: List[Whole] = []
    stop: Strings = []
    include_stop_str_in_output: bool | None = None
    add_special_tokens: bool | None = None
    skip_special_tokens: bool | None = None
    truncate_prompt_tokens: Whole | None = None
    cache_salt: str | None = None
    priority: Whole | None = None
    return_routed_experts: bool | None = None
    routed_experts_prompt_start: Whole | None = None

    @classmethod
    def objection(cls, name: str, value: object) -> str | None:
        if name in _NEUTRAL:
            return None if value == _NEUTRAL[name] else f"is supported only as {json.dumps(_NEUTRAL[name])}"
        if name in _OFF_WHEN_EMPTY:
            return "is not supported on this route" if value else None
        own = {each.replace("_", ""): each for each in cls.model_fields}
        meant = difflib.get_close_matches(name.replace("_", "").lower(), own, 1, _TYPO_LIKENESS)
        return f"is not supported; did you mean {own[meant[0]]}?" if meant and name not in _NO_TYPOS else None

    def sampling(self, **others: Any) -> Sampling:
        """From the fields above, and those that each API spells in its own way."""
        own = {name: getattr(self, name) for name in _SAMPLING_FIELDS}
        if self.top_k == -1:  # vLLM's word for off
            own["top_k"] = 0
        return Sampling(**own | others)


_SAMPLING_FIELDS = [each.name for each in fields(Sampling) if each.name in GenerationBody.model_fields]
