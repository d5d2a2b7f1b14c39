"""The indexer of sparse attention, which picks the groups of keys that each row attends to."""

from dataclasses import dataclass
from typing import Literal, Self

from pydantic import model_validator
from torch import Tensor

from kvrelay_core.model_config import Section, Size
from kvrelay_kernels.interface import Batch, Ops, Selection
from kvrelay_kernels.weights import Indexer, Matrix, Rope
from pod_engine.models.builder import LayerBuilder
from pod_engine.models.config import require


class IndexerConfig(Section):
    indexer_n_heads: Size
    indexer_kv_heads: Literal[1]
    indexer_head_dim: Size
    indexer_budget: Size
    indexer_compress_ratio: Size

    @model_validator(mode="after")
    def _check_budget(self) -> Self:
        require(
            self.indexer_budget % self.indexer_compress_ratio == 0,
            "indexer_compress_ratio must divide indexer_budget",
        )
        return self


@dataclass(frozen=True)
class KeySelector:
    """Whole on every rank."""

    dim: int
    queries: Matrix
    keys: Matrix
    indexer: Indexer
    tail: slice  # of a state: the raw keys of an unfinished group

    @classmethod
    def load(cls, build: LayerBuilder, prefix: str, config: IndexerConfig) -> "KeySelector":
        dim, group = config.indexer_head_dim, config.indexer_compress_ratio
        rotation = build.rotation(build.config.head_width)
        build.require(2 * rotation.shape[2] <= dim, "a rope that is wider than indexer_head_dim")
        rows = {"index_q_proj": config.indexer_n_heads * dim, "index_k_proj": dim}
        is_split = any(f"{prefix}.{name}.weight" in build.weights for name in rows)
        weight, _ = build.stacked(
            prefix, rows if is_split else {"index_qk_proj": sum(rows.values())}, build.hidden
        )
        query_norm, key_norm = (build.norm(f"{prefix}.{name}_layernorm", dim) for name in "qk")
        indexer = Indexer(
            Rope(rotation, query_norm, key_norm, build.eps),
            config.indexer_budget // group,
            group,
            build.first_position,
        )
        tail = build.cache.add_state([(group - 1) * dim])
        return cls(dim, build.chooser(weight[:-dim]), build.chooser(weight[-dim:]), indexer, tail)

    def __call__(self, ops: Ops, x: Tensor, index_keys: Tensor, states: Tensor, batch: Batch) -> Selection:
        queries, keys = ops.linear(x, self.queries), ops.linear(x, self.keys)
        return ops.select_keys(queries, keys, self.indexer, index_keys, states[:, self.tail], batch)
