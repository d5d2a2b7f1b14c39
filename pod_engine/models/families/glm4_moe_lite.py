"""GLM-4.7-Flash: DeepSeek V3's layers, with other defaults and a list of the layers that have experts."""

from collections.abc import Sequence
from typing import Literal, Self

from pydantic import model_validator

from kvrelay_core.model_config import Positive, Size
from pod_engine.models.config import require
from pod_engine.models.families import deepseek_v3


class Config(deepseek_v3.Config):
    rms_norm_eps: Positive = 1e-5
    q_lora_rank: Size | None = 768
    qk_nope_head_dim: Size = 192
    v_head_dim: Size = 256
    n_group: Size = 1
    topk_group: Size = 1
    routed_scaling_factor: Positive = 1.8
    mlp_layer_types: Sequence[Literal["dense", "sparse"]] | None = None

    def has_experts(self, index: int) -> bool:
        return self.mlp_layer_types[index] == "sparse" if self.mlp_layer_types else index > 0

    @model_validator(mode="after")
    def _check_mlps(self) -> Self:
        count, types = self.num_hidden_layers, self.mlp_layer_types
        require(not types or len(types) >= count, f"mlp_layer_types must list {count} layers")
        return self


load = deepseek_v3.load
