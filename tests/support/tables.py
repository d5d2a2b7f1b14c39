"""N-gram tables in each format, and the plain Python that the lane must agree with."""

import gguf
import numpy as np
import torch

from kvrelay_kernels.lane import RowFormat, Shard, Table

IQ4_NL = gguf.GGMLQuantizationType.IQ4_NL
DTYPES = {
    RowFormat.FLOAT32: torch.float32,
    RowFormat.FLOAT16: torch.float16,
    RowFormat.BFLOAT16: torch.bfloat16,
    RowFormat.FP8: torch.float8_e4m3fn,
}
# Qwen3.8-Flash-Next's.
REAL_MULTIPLIERS = [23703573157769, 20109073645365, 8052911324071]
REAL_SIZES = [20_000_000 + n for n in (3, 23, 33, 47, 59, 63, 69, 77, 81, 93, 107, 147, 153, 159, 161, 171)]
REAL_EOS = 248044


def random_rows(row_format, count, values, seed=0):
    """[count, bytes]"""
    random = np.random.default_rng(seed)
    if row_format is not RowFormat.IQ4_NL:
        rows = torch.from_numpy(random.standard_normal((count, values), np.float32))
        return rows.to(DTYPES[row_format]).view(torch.uint8).numpy()
    blocks = random.integers(0, 256, (count, values // 32, 18), np.uint8)
    blocks[..., :2] = random.normal(0, 0.004, (count, values // 32, 1)).astype(np.float16).view(np.uint8)
    return blocks.reshape(count, -1)


def offsets_of(sizes):
    return [sum(sizes[:head]) for head in range(len(sizes))]


def write_table(folder, row_format, rows, values, shard_rows, multipliers, sizes):
    """Two shards to a file, at odd offsets."""
    shards = []
    for index, start in enumerate(range(0, len(rows), shard_rows)):
        with (path := folder / f"shards-{index // 2}").open("ab") as file:
            file.write(b"\xff" * 7)
            shards.append(Shard(path, file.tell(), len(rows[start:][:shard_rows])))
            file.write(rows[start:][:shard_rows].tobytes())
    return Table(row_format, values, shards, multipliers, sizes, offsets_of(sizes))


def row_ids(table, token_ids, eos):
    """For each token of a whole sequence, a row for each head."""
    size, ids = len(table.multipliers), []
    for position, token in enumerate(token_ids):
        gram = [token]
        for back in range(1, size):
            cut = back > position or (back > 1 and gram[-1] == eos)
            gram.append(eos if cut else token_ids[position - back])
        ids.append([])
        for head, (rows, offset) in enumerate(zip(table.head_sizes, table.head_offsets, strict=True)):
            mixed = 0
            for back in range(2 + head * (size - 1) // len(table.head_sizes)):
                mixed ^= gram[back] * table.multipliers[back] % 2**64
            ids[-1].append(offset + (mixed - 2**64 * (mixed >= 2**63)) % rows)
    return ids


def ask(lane, spans, num_ranks=1):
    """Spans are (all of a sequence's tokens, start, end). Leaves the result unreleased."""
    token_ids = [token for tokens, start, end in spans for token in tokens[start:end]]
    starts = np.cumsum([0] + [end - start for _, start, end in spans])
    context = [token for tokens, start, _ in spans for token in lane.context(tokens, start)]
    lane.submit(*(np.array(values, np.int32) for values in (token_ids, starts, context)))
    for rank in range(num_ranks):
        lane.wait(rank)
    return lane.result(0, 0)[: len(token_ids)].copy()


def write_gguf(path, rows, **constants):
    writer = gguf.GGUFWriter(path, "qwen4exp")
    for key, value in constants.items():
        kind = gguf.GGUFValueType
        types = (kind.ARRAY, kind.UINT64) if isinstance(value, list) else (kind.UINT32, None)
        writer.add_key_value(f"qwen4exp.ple.{key}", value, *types)
    writer.add_tensor("token_embd.weight", np.ones((3, 5), np.float32))
    writer.add_tensor(
        "per_layer_token_embd.weight", rows, raw_dtype=IQ4_NL if rows.dtype == np.uint8 else None
    )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
