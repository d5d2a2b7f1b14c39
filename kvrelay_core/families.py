"""The table of model families. Each row has a module of its name in pod_engine/models/families/."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Family:
    architectures: list[str]  # its text model's class, and then those of its multimodal wrappers
    # For keys that a config may leave out, and that routers read too. The family's module has all others.
    defaults: Mapping[str, object] = field(default_factory=dict)
    gguf: str | None = None  # the general.architecture of the GGUF files that it runs
    chat_template: str | None = None  # a file of router_service/chat/templates/, if a checkpoint has none
    has_experts: bool = False  # in some of its configs
    has_mtp: bool = False  # its checkpoints may have an MTP layer, which its module can load


def _sizes(vocabulary: int, context: int) -> dict[str, object]:
    return {"vocab_size": vocabulary, "max_position_embeddings": context}


# By the text model's model_type, without any "_text".
FAMILIES = {
    "llama": Family(["LlamaForCausalLM"], gguf="llama"),
    "qwen2": Family(["Qwen2ForCausalLM"], gguf="qwen2"),
    "qwen3": Family(["Qwen3ForCausalLM"], gguf="qwen3"),
    "qwen3_moe": Family(["Qwen3MoeForCausalLM"], gguf="qwen3moe", has_experts=True),
    "qwen3_5": Family(
        ["Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration"],
        _sizes(248320, 32768),
        "qwen35",
        has_mtp=True,
    ),
    "qwen3_5_moe": Family(
        ["Qwen3_5MoeForCausalLM", "Qwen3_5MoeForConditionalGeneration"],
        _sizes(248320, 32768),
        "qwen35moe",
        has_experts=True,
        has_mtp=True,
    ),
    "qwen3_next": Family(["Qwen3NextForCausalLM"], gguf="qwen3next", has_experts=True, has_mtp=True),
    "qwen4_exp": Family(
        ["Qwen4ExpForCausalLM", "Qwen4ExpForConditionalGeneration"],
        gguf="qwen4exp",
        has_experts=True,
        has_mtp=True,
    ),
    "smollm3": Family(["SmolLM3ForCausalLM"], gguf="smollm3"),
    "granite": Family(["GraniteForCausalLM"], gguf="granite"),
    "granitemoe": Family(["GraniteMoeForCausalLM"], gguf="granitemoe", has_experts=True),
    # Its GGUF files are llama or mistral3.
    "mistral": Family(["MistralForCausalLM", "Mistral3ForConditionalGeneration"], _sizes(32000, 131072)),
    "ministral3": Family(
        ["Ministral3ForCausalLM", "Mistral3ForConditionalGeneration"], _sizes(131072, 262144), "mistral3"
    ),
    "phi3": Family(["Phi3ForCausalLM"], gguf="phi3"),
    "gemma3": Family(
        ["Gemma3ForCausalLM", "Gemma3ForConditionalGeneration"], _sizes(262208, 131072), "gemma3"
    ),
    "gemma4": Family(
        ["Gemma4ForCausalLM", "Gemma4ForConditionalGeneration"],
        _sizes(262144, 131072),
        "gemma4",
        has_experts=True,
    ),
    # Its GGUF files are gemma4.
    "gemma4_unified": Family(
        ["Gemma4UnifiedForCausalLM", "Gemma4UnifiedForConditionalGeneration"], _sizes(262144, 262144)
    ),
    "glm4_moe": Family(["Glm4MoeForCausalLM"], gguf="glm4moe", has_experts=True, has_mtp=True),
    # Its GGUF files are deepseek2.
    "glm4_moe_lite": Family(["Glm4MoeLiteForCausalLM"], has_experts=True, has_mtp=True),
    "deepseek_v3": Family(["DeepseekV3ForCausalLM"], gguf="deepseek2", has_experts=True, has_mtp=True),
    "deepseek_v4": Family(
        ["DeepseekV4ForCausalLM"], chat_template="deepseek_v4.jinja", has_experts=True, has_mtp=True
    ),
    # Its released configs name no dtype.
    "gpt_oss": Family(["GptOssForCausalLM"], {"torch_dtype": "bfloat16"}, "gpt-oss", has_experts=True),
}
