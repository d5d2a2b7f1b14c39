"""Finds a model's n-gram tables on disk, in its own safetensors files or in a GGUF file, and reads none."""

import logging
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import xxhash

from kvrelay_core.errors import SetupError
from kvrelay_kernels.lane import RowFormat, Shard, Table, row_bytes
from pod_engine.models.weights.source import WeightFiles

_FORMATS = {
    "F32": RowFormat.FLOAT32,
    "F16": RowFormat.FLOAT16,
    "BF16": RowFormat.BFLOAT16,
    "F8_E4M3": RowFormat.FP8,
    "IQ4_NL": RowFormat.IQ4_NL,
}
_GGUF_TENSOR = "per_layer_token_embd.weight"
_SAMPLED_ROWS = 256

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class NgramConfig:
    layers: list[int]  # those that have a table
    size: int  # the longest n-gram
    num_heads: int
    width: int  # of a token's rows together
    eos: int


def find_tables(ngrams: NgramConfig, weights: WeightFiles, gguf_path: Path | None) -> list[Table]:
    if gguf_path and len(ngrams.layers) > 1:
        raise SetupError(f"--ngram-table gives one table, and this model has {len(ngrams.layers)}")
    tables = []
    for layer in ngrams.layers:
        prefix = f"model.layers.{layer}.ple.ple_embedding"
        counts = {"layer_multipliers": ngrams.size} | dict.fromkeys(
            ("ngram_heads_vocab_sizes", "ngram_heads_offsets"), ngrams.num_heads
        )
        multipliers, sizes, offsets = (
            weights.take(f"{prefix}.{name}", count, dtypes=("I64",)).tolist()
            for name, count in counts.items()
        )
        table = Table(RowFormat.IQ4_NL, ngrams.width // ngrams.num_heads, [], multipliers, sizes, offsets)
        name = f"{prefix}.ngram_embedding"
        tables.append(
            _in_gguf(table, gguf_path, ngrams) if gguf_path else _in_checkpoint(table, weights, name)
        )
    return tables


def describe_tables(tables: Sequence[Table]) -> str:
    """Their formats, and a hash of a few rows. Reading all of them would take minutes."""
    sample = xxhash.xxh3_64()
    for table in tables:
        size, end = row_bytes(table.format, table.row_values), table.head_offsets[-1] + table.head_sizes[-1]
        for row in range(0, end, -(-end // _SAMPLED_ROWS)):
            index, within = divmod(row, table.shards[0].rows)
            with table.shards[index].path.open("rb", buffering=0) as file:
                file.seek(table.shards[index].offset + within * size)
                sample.update(file.read(size))
    return f"{'+'.join(table.format.name for table in tables)} ({sample.hexdigest()})"


def _in_checkpoint(table: Table, weights: WeightFiles, prefix: str) -> Table:
    num_shards = len(weights.names(rf"{re.escape(prefix)}\.shard_\d+(\.weight)?"))
    names = [f"{prefix}.shard_{number}" for number in range(num_shards)] or [prefix]
    stored = [weights.locate(name if name in weights else f"{name}.weight") for name in names]
    for name, shard in zip(names, stored, strict=True):
        if shard.dtype not in _FORMATS or shard.dtype != stored[0].dtype:
            raise SetupError(
                f"{name} is {shard.dtype}; a table's shards must all be one of {', '.join(_FORMATS)}"
            )
        if shard.shape[1:] != [table.row_values]:
            raise SetupError(
                f"{name} has the shape {shard.shape}; config.json calls for rows of {table.row_values}"
            )
    shards = [Shard(shard.path, shard.offset, shard.shape[0]) for shard in stored]
    table = replace(table, format=_FORMATS[stored[0].dtype], shards=shards)
    if table.format is not RowFormat.FP8:
        return table
    scale = weights.take(f"{prefix}.weight_scale").item()
    if not 0 < scale < math.inf:
        raise SetupError(f"{prefix}.weight_scale must be a positive number, not {scale}")
    return replace(table, scale=scale)


def _in_gguf(table: Table, path: Path, ngrams: NgramConfig) -> Table:
    import gguf  # slow to import

    try:
        reader = gguf.GGUFReader(path)
    except OSError as error:
        raise SetupError(f"cannot read {path} (--ngram-table): {error.strerror}") from None
    except (ValueError, LookupError, MemoryError):
        raise SetupError(f"{path} (--ngram-table) is truncated, or is no GGUF file") from None
    tensor = next((tensor for tensor in reader.tensors if tensor.name == _GGUF_TENSOR), None)
    if tensor is None:
        raise SetupError(f"{path} (--ngram-table) has no tensor {_GGUF_TENSOR}")
    kind, shape = tensor.tensor_type.name, tensor.shape.tolist()[::-1]
    if kind != "IQ4_NL" or shape[1:] != [table.row_values]:
        raise SetupError(f"{_GGUF_TENSOR} in {path} is {kind} {shape}, not IQ4_NL rows of {table.row_values}")

    expected = {
        "layer_multipliers": table.multipliers,
        "head_vocab_sizes": table.head_sizes,
        "head_offsets": table.head_offsets,
        "eos_token_id": ngrams.eos,
        "ngram_size": ngrams.size,
        "heads_per_ngram": ngrams.num_heads // (ngrams.size - 1),
        "layers": ngrams.layers,
    }
    if reader.get_field("qwen4exp.ple.layer_multipliers") is None:
        log.warning("%s has no hash constants, so nothing shows that it is this model's table", path)
    for key, ours in expected.items():
        if (field := reader.get_field(f"qwen4exp.ple.{key}")) and field.contents() != ours:
            raise SetupError(f"{path} is another model's table: its {key} is {field.contents()}, not {ours}")
    return replace(table, shards=[Shard(path, int(tensor.data_offset), shape[0])])
