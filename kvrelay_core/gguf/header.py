"""Reads a GGUF file's header: its metadata, and where the tensors lie in all of its parts."""

import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from kvrelay_core.errors import SetupError
from kvrelay_core.gguf.metadata import Metadata, Reader

SUPPORTED_TYPES = (
    *("F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1"),
    *("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4"),
)

_PART = re.compile(r"-([0-9]{5})-of-([0-9]{5})(?=\.gguf$)", re.IGNORECASE)
_MAX_KEYS = 1 << 14
_MAX_TENSORS = 1 << 16
_MAX_DIMENSIONS = 4
_CHUNK_BYTES = 1 << 20

# Gives a file's size, and its bytes from the start.
Opener = Callable[[Path], AbstractContextManager[tuple[int, Iterator[bytes]]]]


@dataclass(frozen=True)
class TensorInfo:
    path: Path
    offset: int  # from the start of the file
    type: str  # such as "Q4_K"
    shape: tuple[int, ...]  # in torch's order and in values, so the last is a row's length
    num_bytes: int


@dataclass(frozen=True)
class Header:
    paths: list[Path]  # of its parts, in order
    metadata: Metadata = field(repr=False)
    tensors: Mapping[str, TensorInfo] = field(repr=False)

    @property
    def path(self) -> Path:
        return self.paths[0]

    @property
    def architecture(self) -> str:
        return self.metadata.one("general.architecture", str)

    def check_types(self) -> None:
        others = {each.type: name for name, each in self.tensors.items() if each.type not in SUPPORTED_TYPES}
        if others:
            found = ", ".join(f"{kind} ({name})" for kind, name in sorted(others.items()))
            raise SetupError(
                f"{self.path} has tensors of type {found}; kvrelay runs {', '.join(SUPPORTED_TYPES)}"
            )


def without_part(name: str) -> str:
    """The name that all parts of a split file share."""
    return _PART.sub("", name)


@contextmanager
def open_local(path: Path) -> Iterator[tuple[int, Iterator[bytes]]]:
    with path.open("rb") as file:
        yield path.stat().st_size, iter(lambda: file.read(_CHUNK_BYTES), b"")


def read_header(path: Path, open_file: Opener = open_local) -> Header:
    """`path` is a whole file, or any part of a split one. Every tensor is known to lie within its file."""
    first = _read_part(path, open_file)
    count = first.metadata.one("split.count", int, 1)
    if count <= 1:  # llama.cpp writes 0 when it merges parts
        return first
    named = _PART.search(path.name)
    if not named or int(named[2]) != count or not 1 <= int(named[1]) <= count:
        raise SetupError(
            f"{path} is one of {count} parts, whose names must end like -00001-of-{count:05}.gguf"
        )
    paths = [path.with_name(_PART.sub(f"-{n + 1:05}-of-{count:05}", path.name)) for n in range(count)]
    first, tensors = first if path == paths[0] else _read_part(paths[0], open_file), dict[str, TensorInfo]()
    total = first.metadata.one("split.tensors.count", int)
    for number, part_path in enumerate(paths):
        part = _read_part(part_path, open_file) if number else first
        says = [part.metadata.one(f"split.{key}", int, -1) for key in ("no", "count", "tensors.count")]
        if says != [number, count, total] or not tensors.keys().isdisjoint(part.tensors):
            raise SetupError(f"{part_path} is not part {number + 1} of the same {count} as {paths[0].name}")
        tensors |= part.tensors
        if len(tensors) > _MAX_TENSORS:
            break
    if len(tensors) != total:
        raise SetupError(
            f"the {count} parts of {paths[0]} have {len(tensors)} tensors, but it claims {total}"
        )
    return Header(paths, first.metadata, tensors)


def _read_part(path: Path, open_file: Opener) -> Header:
    try:
        with open_file(path) as (size, chunks):
            return _parse(Reader(path, size, chunks))
    except OSError as error:
        which = ", a part of a split file" if _PART.search(path.name) else ""
        raise SetupError(f"cannot read {path}{which}: {error.strerror or error}") from None


def _parse(reader: Reader) -> Header:
    _check_format(reader)
    num_tensors, num_keys = reader.count("tensors", 24, _MAX_TENSORS), reader.count("keys", 13, _MAX_KEYS)
    metadata, tensors = reader.metadata(num_keys), dict[str, TensorInfo]()
    alignment = metadata.one("general.alignment", int, 32)
    if alignment <= 0 or alignment.bit_count() != 1:
        reader.refuse(f"general.alignment is {alignment}, which is no power of 2")
    for _ in range(num_tensors):
        if (name := reader.name("a tensor's name")) in tensors:
            reader.refuse(f"it repeats the tensor {name}")
        tensors[name] = _read_tensor(reader, name, alignment)
    start = reader.position + -reader.position % alignment
    tensors = {name: replace(each, offset=start + each.offset) for name, each in tensors.items()}
    _check_places(reader, tensors)
    return Header([reader.path], metadata, tensors)


def _check_format(reader: Reader) -> None:
    magic = reader.take(4, "a GGUF header")
    if reader.data.startswith(b"version https://git-lfs"):
        raise SetupError(f"{reader.path} is only a Git LFS pointer; `git lfs pull` fetches the file")
    if magic in (b"lmgg", b"fmgg", b"tjgg"):
        raise SetupError(
            f"{reader.path} is in the GGML format that came before GGUF; convert the model again"
        )
    if magic != b"GGUF":
        raise SetupError(f"{reader.path} is no GGUF file: it starts with {bytes(reader.data[:16])!r}")
    version = reader.number("I", "a GGUF header")
    if version in (1 << 24, 2 << 24, 3 << 24):
        raise SetupError(f"{reader.path} is big-endian, and kvrelay reads only little-endian GGUF files")
    if version not in (2, 3):
        raise SetupError(f"{reader.path} has GGUF version {version}, and kvrelay reads versions 2 and 3")


def _read_tensor(reader: Reader, name: str, alignment: int) -> TensorInfo:
    """Its offset still counts from the header's end."""
    from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType  # slow to import

    subject = f"the entry of the tensor {name}"
    if (num_dimensions := reader.number("I", subject)) > _MAX_DIMENSIONS:
        reader.refuse(f"the tensor {name} has {num_dimensions} dimensions")
    shape = tuple(reversed([reader.number("Q", subject) for _ in range(num_dimensions)]))
    number, offset = reader.number("I", subject), reader.number("Q", subject)
    if number not in GGML_QUANT_SIZES:
        raise SetupError(
            f"{reader.path} has a tensor of the unknown type {number} ({name}); "
            f"kvrelay runs {', '.join(SUPPORTED_TYPES)}"
        )
    kind = GGMLQuantizationType(number)
    block_values, block_bytes = GGML_QUANT_SIZES[kind]
    if 0 in shape or math.prod(shape[-1:]) % block_values:
        reader.refuse(f"the tensor {name} has the shape {list(shape)}, which {kind.name} can't have")
    if offset % alignment:
        reader.refuse(f"the tensor {name} starts at {offset}, which is no multiple of {alignment}")
    return TensorInfo(reader.path, offset, kind.name, shape, math.prod(shape) // block_values * block_bytes)


def _check_places(reader: Reader, tensors: Mapping[str, TensorInfo]) -> None:
    """If tensors could overlap, a small file could ask for any amount of memory."""
    spans = sorted((each.offset, each.offset + each.num_bytes, name) for name, each in tensors.items())
    for (_, end, name), (start, _, following) in itertools.pairwise(spans):
        if end > start:
            reader.refuse(f"the tensors {name} and {following} overlap")
    if spans and spans[-1][1] > reader.file_size:
        raise SetupError(
            f"{reader.path} is truncated: it has {reader.file_size} bytes of at least {spans[-1][1]}"
        )
