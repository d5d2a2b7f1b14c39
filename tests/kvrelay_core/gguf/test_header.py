"""The header's reader, against the `gguf` package and against damaged files."""

import contextlib
import os
import struct
import tracemalloc
from pathlib import Path

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrelay_core.checkpoint import open_checkpoint
from kvrelay_core.errors import SetupError
from kvrelay_core.gguf.header import read_header
from support.gguf_files import write, write_llama

Type = gguf.GGMLQuantizationType
TENSORS = {
    "plain": np.arange(15, dtype=np.float32).reshape(3, 5),
    "packed": (np.arange(2 * 3 * 144).astype(np.uint8).reshape(2, 3, 144), Type.Q4_K),
    "last": np.ones(16, np.float16),
}
METADATA = {"count": 7, "below": -2, "half": 0.5, "yes": True, "text": "é", "words": ["a", ""], "ids": [1, 2]}


def string(text):
    return struct.pack("<Q", len(text)) + text


def header(num_tensors, num_keys, *rest, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, num_tensors, num_keys) + b"".join(rest)


def key(name, layout, *values):
    return string(name) + struct.pack(f"<{layout}", *values)


def tensor(name, shape, kind=0, offset=0):
    return key(name, f"I{len(shape)}QIQ", len(shape), *shape, kind, offset)


def parse(data):
    """In small chunks, so that values straddle them."""
    chunks = (data[start : start + 7] for start in range(0, len(data), 7))
    return read_header(Path("m.gguf"), lambda _: contextlib.nullcontext((len(data), chunks)))


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return write(tmp_path_factory.mktemp("gguf") / "m.gguf", METADATA, TENSORS).read_bytes()


@pytest.mark.parametrize(
    "options", [{}, {"split_max_tensors": 2}, {"split_max_tensors": 1, "small_first_shard": True}]
)
def test_every_part_gives_what_the_gguf_package_reads(tmp_path, options):
    write(tmp_path / "m.gguf", METADATA, TENSORS, **options)
    paths = sorted(tmp_path.iterdir())
    expected = {
        each.name: (path, each.data_offset, each.tensor_type.name, tuple(each.shape[::-1]), each.n_bytes)
        for path in paths
        for each in gguf.GGUFReader(path).tensors
    }
    for path in paths:
        found = read_header(path)
        assert {name: tuple(vars(each).values()) for name, each in found.tensors.items()} == expected
        assert (found.paths, {name: found.metadata[name] for name in METADATA}) == (paths, METADATA)


def test_every_type_of_number_and_another_alignment_are_read():
    codes = dict(zip((0, 1, 2, 3, 4, 5, 6, 10, 11, 12), "BbHhIifQqd", strict=True))
    keys = [key(code.encode(), f"I{code}", kind, 100 + kind) for kind, code in codes.items()]
    data = header(1, 11, *keys, key(b"general.alignment", "II", 4, 1024), tensor(b"t", [1]), version=2)
    found = parse(data.ljust(1028))
    assert [found.metadata[code] for code in codes.values()] == [100 + kind for kind in codes]
    assert found.tensors["t"].offset == 1024


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (b"<!doctype html>\n", "no GGUF file: it starts with b'<!doctype"),
        (b"tjgg\3\0\0\0", "came before GGUF"),
        (header(0, 0, version=1), "GGUF version 1"),
        (header(0, 0, version=4), "GGUF version 4"),
        (header(0, 0, version=3 << 24), "big-endian"),
        (header(2**63, 0), "can't hold 9223372036854775808 tensors"),
        (header(2**20, 0), "1048576 tensors, and the limit is"),
        (header(0, 2**40), "can't hold 1099511627776 keys"),
        (header(0, 1, struct.pack("<Q", 2**29)), "bytes of a key, and the limit is"),
        (header(0, 1, key(b"a\nb", "IB", 0, 0)), "is not text"),
        (header(0, 2, *[key(b"k", "IB", 0, 0)] * 2), "repeats the key k"),
        (header(0, 1, key(b"k", "IQ", 8, 2**64 - 1)), "can't hold k"),
        (header(0, 1, key(b"k", "IQ", 8, 2**29)), "k takes its header past 128 MiB"),
        (header(0, 1, key(b"k", "IIQ", 9, 8, 2**60)), "entries of k"),
        (header(0, 1, key(b"k", "IIQ", 9, 0, 2**29)), "entries of k, and the limit is"),
        (header(0, 1, key(b"k", "I", 9), struct.pack("<IQ", 9, 1) * 5000), "list of lists"),
        (header(0, 1, key(b"k", "I", 13)), "unknown type 13"),
        (header(0, 1, key(b"general.alignment", "II", 4, 0)), "no power of 2"),
        (header(0, 1, key(b"split.count", "IH", 2, 3)), "one of 3 parts, whose names must end"),
        (header(1, 0, key(b"t", "I", 2**31)), "has 2147483648 dimensions"),
        (header(1, 0, tensor(b"t", [2**63] * 4)), "is truncated"),
        (header(1, 0, tensor(b"t", [8], offset=2**63)), "is truncated"),
        (header(1, 0, tensor(b"t", [8], offset=4)), "no multiple of 32"),
        (header(1, 0, tensor(b"t", [33], Type.Q4_0)), "which Q4_0 can't have"),
        (header(1, 0, tensor(b"t", [0, 2**63])), "which F32 can't have"),
        (header(1, 0, tensor(b"t", [8], 139)), "unknown type 139"),
        (header(1, 0, tensor(b"t", [32], 31)), "Q4_0_4_4"),
        (header(2, 0, tensor(b"t", [8]), tensor(b"t", [8], offset=32)), "repeats the tensor t"),
        (header(2, 0, tensor(b"t", [16]), tensor(b"u", [8], offset=32)), "t and u overlap"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_header_on_a_large_file_gets_one_line_in_little_memory(tmp_path, data, message):
    (path := tmp_path / "m.gguf").write_bytes(data)
    os.truncate(path, 1 << 30)
    tracemalloc.start()
    try:
        with pytest.raises(SetupError, match=f"^{path} .*{message}.*$"):
            read_header(path)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()
        path.unlink()


def test_a_file_that_is_cut_anywhere_is_called_truncated(whole):
    assert parse(whole).tensors.keys() == TENSORS.keys()
    for length in range(len(whole)):
        with pytest.raises(SetupError, match="is truncated"):
            parse(whole[:length])


EXTREMES = st.sampled_from([struct.pack("<Q", 2**bits - less) for bits in (8, 31, 32, 63) for less in (0, 1)])


@settings(max_examples=600)
@given(
    st.lists(
        st.tuples(st.integers(0, 430), st.binary(max_size=3) | EXTREMES, st.booleans()),
        min_size=1,
        max_size=3,
    )
)
def test_a_damaged_header_is_refused_or_is_safe_to_use(whole, edits):
    data = bytearray(whole)
    for start, patch, overwrites in edits:
        data[start : start + len(patch) * overwrites] = patch
    try:
        found = parse(bytes(data))
    except SetupError as error:
        message = str(error)
    else:
        message = repr(dict(found.metadata))
        assert all(
            0 < each.offset < each.offset + each.num_bytes <= len(data) for each in found.tensors.values()
        )
    assert len(message.splitlines()) == 1


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda parts, other: parts[2].unlink(), "cannot read .*00003-of-00003.gguf, a part of a split file"),
        (lambda parts, other: os.truncate(parts[1], 500), "00002-of-00003.gguf is truncated"),
        (lambda parts, other: parts[2].write_bytes(parts[1].read_bytes()), "is not part 3 of the same 3"),
        (lambda parts, other: other[1].replace(parts[1]), "is not part 2 of the same 3"),
    ],
)
def test_a_missing_or_foreign_part_is_named(tmp_path, damage, message):
    write(tmp_path / "a/m.gguf", {}, TENSORS, split_max_tensors=1)
    write(
        tmp_path / "b/m.gguf", {}, {f"t{index}": TENSORS["last"] for index in range(5)}, split_max_tensors=2
    )
    parts, other = (sorted((tmp_path / name).iterdir()) for name in "ab")
    damage(parts, other)
    with pytest.raises(SetupError, match=message):
        read_header(parts[0])


def test_a_model_with_other_types_is_refused_by_their_names(tmp_path):
    tensors = {"blk.0.ffn_up.weight": (np.zeros((64, 66), np.uint8), Type.IQ2_XXS)}
    with pytest.raises(SetupError, match=r"IQ2_XXS \(blk.0.ffn_up.weight\); kvrelay runs F32, .* MXFP4$"):
        open_checkpoint(str(write_llama(tmp_path / "m.gguf", tensors=tensors)), weights=False)
