"""The table of model families. Each row has a module of its name in pod_engine/models/families/."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Family:
    architectures: list[str]  # its text model's class, and then those of its multimodal wrappers
    # For keys that a config may leave out, and that routers read too. The family's module has all others.
    defaults: Mapping[str, object] = field(default_factory=dict)


def _sizes(vocabulary: int, context: int) -> dict[str, object]:
    return {"vocab_size": vocabulary, "max_position_embeddings": context}


# By the text model's model_type, without any "_text".
FAMILIES = {
    "llama": Family(["LlamaForCausalLM"]),
    "qwen2": Family(["Qwen2ForCausalLM"]),
    "qwen3": Family(["Qwen3ForCausalLM"]),
    "qwen3_moe": Family(["Qwen3MoeForCausalLM"]),
    "qwen3_5": Family(["Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration"], _sizes(248320, 32768)),
    "qwen4_exp": Family(["Qwen4ExpForCausalLM", "Qwen4ExpForConditionalGeneration"]),
}
