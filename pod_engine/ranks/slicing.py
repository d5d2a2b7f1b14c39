"""Decides each rank's slice of a model: the smaller config that it builds, and the cuts in the weights."""

import re
from dataclasses import dataclass, replace
from functools import cached_property

from kvrelay_core.checkpoint import Checkpoint
from kvrelay_core.errors import SetupError
from kvrelay_core.settings import MAX_RANKS
from pod_engine.models.attention import head_dim, num_kv_heads
from pod_engine.models.cut import Cut

# Each MLP's width in the config, and its layers' names.
_MLPS = {
    "intermediate_size": "mlp",
    "moe_intermediate_size": r"mlp\.experts(\.\d+)?",
    "shared_expert_intermediate_size": r"mlp\.shared_expert",
}


@dataclass(frozen=True)
class Slice:
    """Heads are shared out evenly. MLP widths and the vocabulary are shared out as evenly as they can be."""

    whole: Checkpoint
    rank: int
    num_ranks: int

    def check(self) -> None:
        if reason := self._misfit():
            sizes = [n for n in range(1, MAX_RANKS + 1) if not replace(self, num_ranks=n)._misfit()]
            raise SetupError(
                f"--tensor-parallel {self.num_ranks} does not divide this model's {reason}. "
                f"The sizes that divide the model are {', '.join(map(str, sizes))}"
            )

    @property
    def checkpoint(self) -> Checkpoint:
        if self.num_ranks == 1:
            return self.whole
        sizes = {key: len(self._part(key, self._unit)) for key in self._mlps}
        sizes |= {key: len(self._part(key)) for key in self._heads}
        sizes |= {"num_key_value_heads": len(self.kv_heads), "vocab_size": len(self.vocabulary)}
        return replace(self.whole, config=self.whole.config | sizes | {"head_dim": head_dim(self.whole)})

    @property
    def vocabulary(self) -> range:
        return self._part("vocab_size")

    @property
    def kv_heads(self) -> range:
        """Where there are fewer than ranks, neighbours hold the same one."""
        count = num_kv_heads(self.whole)
        first = self.rank * count // self.num_ranks
        return range(first, first + max(1, count // self.num_ranks))

    @property
    def state_heads(self) -> range:
        """The delta nets' key heads. Each has its value heads with it."""
        return self._part("linear_num_key_heads") if self._has_delta_net else range(0)

    def cut(self, name: str) -> Cut | None:
        """None for a tensor that every rank holds whole."""
        if self.num_ranks == 1:
            return None
        layer = re.sub(r"^model\.(layers\.\d+\.)?|\.(weight\w*|bias)$", "", name)
        if layer in ("embed_tokens", "lm_head"):
            return self._cut(0, "vocab_size", [1])
        block, _, own = layer.rpartition(".")
        if block == "self_attn":
            return self._attention_cut(own)
        if block == "linear_attn":
            return self._delta_net_cut(own)
        key = next((key for key, pattern in _MLPS.items() if re.fullmatch(pattern, block)), None)
        cuts = {
            "gate_proj": (0, [1]),
            "up_proj": (0, [1]),
            "gate_up_proj": (1, [1, 1]),
            "down_proj": (-1, [1]),
        }
        return self._cut(cuts[own][0], key, cuts[own][1], self._unit) if key and own in cuts else None

    def _attention_cut(self, name: str) -> Cut | None:
        dim = head_dim(self.whole)
        match name:
            case "q_proj":
                return self._cut(0, "num_attention_heads", [dim * (1 + self.whole.is_hybrid)])
            case "o_proj":
                return self._cut(-1, "num_attention_heads", [dim])
            case "k_proj" | "v_proj":
                count, heads = num_kv_heads(self.whole), self.kv_heads
                is_copy = bool(self.rank * count % self.num_ranks)
                return Cut(0, count * dim, (range(heads.start * dim, heads.stop * dim),), is_copy)
        return None

    def _delta_net_cut(self, name: str) -> Cut | None:
        size, key = self.whole.size, "linear_num_key_heads"
        group = size("linear_num_value_heads") // size(key)
        keys, values = size("linear_key_head_dim"), group * size("linear_value_head_dim")
        match name:
            case "in_proj_qkv" | "conv1d":
                return self._cut(0, key, [keys, keys, values])
            case "in_proj_a" | "in_proj_b" | "A_log" | "dt_bias":
                return self._cut(0, key, [group])
            case "in_proj_z" | "out_proj":
                return self._cut(0 if name == "in_proj_z" else -1, key, [values])
        return None

    def _cut(self, axis: int, key: str, widths: list[int], unit: int = 1) -> Cut:
        """The axis is a section for each width. In it, each of the things that `key` counts is so wide."""
        own, start, ranges = self._part(key, unit), 0, []
        for width in widths:
            ranges.append(range(start + own.start * width, start + own.stop * width))
            start += self.whole.size(key) * width
        return Cut(axis, start, tuple(ranges))

    def _part(self, key: str, unit: int = 1) -> range:
        total = self.whole.size(key)
        first, end = (
            rank * -(-total // unit) // self.num_ranks * unit for rank in (self.rank, self.rank + 1)
        )
        return range(first, min(end, total))

    def _misfit(self) -> str | None:
        size, count, unit = self.whole.size, self.num_ranks, self._unit
        if count == 1:
            return None
        for key in self._heads:
            if size(key) % count:
                return f"{key} of {size(key)}"
        if (kv_heads := num_kv_heads(self.whole)) % count and count % kv_heads:
            return f"num_key_value_heads of {kv_heads}, and is no multiple of it"
        for key in ("vocab_size", *self._mlps):
            if size(key) <= (count - 1) * unit:
                return f"{key} of {size(key)}" + f" into parts of {unit}" * (unit > 1)
        inputs = [size("num_attention_heads") * head_dim(self.whole)]
        if self._has_delta_net:
            inputs.append(size("linear_num_value_heads") * size("linear_value_head_dim"))
        if any(each // count % unit for each in inputs):
            return f"heads at multiples of the {unit} inputs that share a scale"
        return None

    @cached_property
    def _unit(self) -> int:
        """A packed matrix's inputs can be cut only at multiples of this."""
        scheme = self.whole.quantization()
        return 1 if scheme is None else 64 if scheme.blocks else 16

    @property
    def _has_delta_net(self) -> bool:
        return "delta_net" in self.whole.layer_types

    @property
    def _heads(self) -> list[str]:
        return ["num_attention_heads"] + [
            "linear_num_key_heads",
            "linear_num_value_heads",
        ] * self._has_delta_net

    @property
    def _mlps(self) -> list[str]:
        return [key for key in _MLPS if self.whole.config.get(key)]
