"""The device's side of the n-gram lane. Its kernels use the lane's own buffers, so they can be in a graph."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels.device import Device
from kvrelay_kernels.interface import Batch
from kvrelay_kernels.lane import IQ4_LEVELS, LANE_OUTCOMES, Lane, LaneError, LaneTap, RowFormat, row_bytes
from kvrelay_kernels.triton.launch import INTERPRETED, launch, tiles
from kvrelay_kernels.triton.unpack import e4m3, float16

_TILE_VALUES = 2048
_VIEWS = {
    RowFormat.FLOAT32: torch.float32,
    RowFormat.FLOAT16: torch.float16,
    RowFormat.BFLOAT16: torch.bfloat16,
}
# A look at host memory takes a GPU at least a microsecond, so this is a minute or more.
_MAX_LOOKS = 60_000_000
_ON_GPU = tl.constexpr(not INTERPRETED)


class LanePort:
    """Around each forward the host calls `expect` and then `finish`."""

    def __init__(self, device: Device, lane: Lane | LaneTap, max_looks: int = _MAX_LOOKS) -> None:
        memory, self._lane, self._max_looks = lane.shared_memory(), lane, max_looks
        device.share(memory, self)
        self._parts = {
            name: torch.from_numpy(memory[start:end]) for name, (start, end) in lane.layout(lane.rank).items()
        }
        self._gave_up = device.shared((1,), torch.int32).zero_()
        self._levels = torch.tensor(IQ4_LEVELS, dtype=torch.float32, device=device.torch)

    def expect(self) -> None:
        if isinstance(self._lane, Lane):
            self._lane.expect()

    def finish(self) -> None:
        """Once the forward has run. Raises LaneError if its rows are worthless."""
        gave_up, self._gave_up.numpy()[0] = self._gave_up.numpy()[0], 0
        if gave_up:
            raise LaneError("the n-gram lane did not answer in time; its disk may have stalled")
        if isinstance(self._lane, Lane):
            self._lane.wait(0)

    def publish(self, batch: Batch, num_rows: int) -> None:
        launch(
            _publish,
            (1,),
            *(
                self._parts[name].view(torch.int32)
                for name in ("sizes", "token_ids", "query_starts", "context")
            ),
            *(batch.sizes, batch.token_ids, batch.query_starts, batch.ngram_context),
            *(self._number("requested"), self._number("accepted"), self._gave_up, num_rows),
            REACH=self._lane.context_length,
            BLOCK=256,
            num_warps=1,  # so that all of its threads see the same numbers
        )

    def rows(self, table: int, out: Tensor) -> Tensor:
        numbers = (self._number("requested"), self._number("ready"), self._gave_up)
        launch(_wait, (1,), *numbers, MAX_LOOKS=self._max_looks, OUTCOMES=LANE_OUTCOMES, num_warps=1)
        own = self._lane.tables[table]
        units = tiles(len(out) * len(own.head_sizes) * row_bytes(own.format, own.row_values), 16)
        raw = out.new_empty(16 * units, dtype=torch.uint8)
        launch(
            _fetch,
            (tiles(len(raw), _TILE_VALUES),),
            self._parts[f"rows {table}"],
            raw,
            units,
            TILE=_TILE_VALUES,
        )
        raw = raw.view(_VIEWS.get(own.format, torch.uint8))
        launch(
            _dequantize,
            (tiles(out.numel(), _TILE_VALUES),),
            *(raw, self._levels, out, float(own.scale), len(out)),
            FORMAT=own.format.name,
            WIDTH=out.shape[1],
            TILE=_TILE_VALUES,
        )
        return out

    def _number(self, name: str) -> Tensor:
        return self._parts[name].view(torch.int64)


@triton.jit(do_not_specialize=["num_rows"])
def _publish(
    lane_sizes, lane_tokens, lane_starts, lane_context, sizes, token_ids, query_starts, context,
    requested, accepted, gave_up, num_rows, REACH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    number = tl.load(requested, volatile=True)
    if tl.load(accepted, volatile=True) != number:  # the lane is stuck on an earlier request
        tl.store(gave_up, 1)
        return
    num_sequences = tl.load(sizes)
    tl.store(lane_sizes, num_rows)
    tl.store(lane_sizes + 1, num_sequences)
    _copy(token_ids, lane_tokens, num_rows, BLOCK)
    _copy(query_starts, lane_starts, num_sequences + 1, BLOCK)
    _copy(context, lane_context, num_sequences * REACH, BLOCK)
    if _ON_GPU:  # PCIe need not have atomics, so this is a fence and a plain store
        tl.inline_asm_elementwise(
            "fence.acq_rel.sys; mov.u32 $0, 0;", "=r", [], tl.int32, is_pure=False, pack=1
        )
    tl.debug_barrier()
    tl.store(requested, number + 1)


@triton.jit
def _copy(source, target, count, BLOCK: tl.constexpr):
    for first in range(0, count, BLOCK):
        at = first + tl.arange(0, BLOCK)
        tl.store(target + at, tl.load(source + at, at < count), at < count)


@triton.jit
def _wait(requested, ready, gave_up, MAX_LOOKS: tl.constexpr, OUTCOMES: tl.constexpr):
    """It only loads. Over PCIe an atomic may write back what it read, and so undo the lane's answer."""
    wanted, looks = tl.load(requested, volatile=True) * OUTCOMES, tl.load(gave_up, volatile=True) * MAX_LOOKS
    while (looks < MAX_LOOKS) & (tl.load(ready, volatile=True) < wanted):
        looks += 1
    tl.store(gave_up, 1, looks >= MAX_LOOKS)


@triton.jit(do_not_specialize=["num_units"])
def _fetch(source, target, num_units, TILE: tl.constexpr):
    """Crosses PCIe 16 bytes at a time. The lane pads its buffers to allow that."""
    at = tl.program_id(0) * TILE + tl.arange(0, TILE)
    tl.store(target + at, tl.load(source + at, at // 16 < num_units, volatile=True), at // 16 < num_units)


@triton.jit(do_not_specialize=["num_rows"])
def _dequantize(
    raw, levels, out, scale, num_rows, FORMAT: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr
):
    cell = tl.program_id(0) * TILE + tl.arange(0, TILE)
    live = cell // WIDTH < num_rows
    if FORMAT == "IQ4_NL":  # blocks of a float16 scale, and 16 bytes with values 0 to 15 in their low halves
        block = raw + cell // 32 * 18
        bits = _byte(block, live) | _byte(block + 1, live) << 8
        level = _byte(block + 2 + cell % 16, live) >> (cell % 32 // 16 * 4) & 15
        value = float16(bits) * tl.load(levels + level)
    elif FORMAT == "FP8":
        value = e4m3(_byte(raw + cell, live)) * scale
    else:
        value = tl.load(raw + cell, live).to(tl.float32)
    tl.store(out + cell, value, live)


@triton.jit
def _byte(at, mask):
    return tl.load(at, mask, 0).to(tl.int32)
