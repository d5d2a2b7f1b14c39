from dataclasses import replace

import numpy as np
import pytest
import torch

from kvrelay_kernels.lane import Lane, LaneError, RowFormat
from kvrelay_kernels.triton.lane_port import LanePort
from support.batches import make_batch
from support.sides import ReferenceSide, TritonSide
from support.tables import random_rows, write_table

SIZES = [61, 67, 71, 73]


def make_lane(folder, row_format):
    rows = random_rows(row_format, sum(SIZES), 64)
    if row_format is RowFormat.FP8:  # every value but the NaNs
        rows[:] = np.resize([byte for byte in range(256) if byte & 127 != 127], rows.shape)
    table = write_table(folder, row_format, rows, 64, 100, [11, -13, 17], SIZES)
    table = replace(table, scale=0.37) if row_format is RowFormat.FP8 else table
    return Lane([table, table], eos=1, vocab_size=2000, max_tokens=1100, max_sequences=4, cache_bytes=0)


def batch_of(spans):
    return replace(make_batch(spans), ngram_context=torch.arange(2 * len(spans), dtype=torch.int32))


def look_up(side, lane, batch):
    ops, batch = side.ops(batch)
    ops.request_ngrams(lane, batch)
    return [ops.ngram_rows(lane, table).cpu().float() for table in (0, 1)]


@pytest.mark.parametrize("row_format", RowFormat)
def test_the_device_publishes_waits_and_dequantizes_as_the_reference_does(tmp_path, row_format):
    lane, side = make_lane(tmp_path, row_format), TritonSide(torch.float32)
    side.port = LanePort(side.backend.device, lane)
    for spans in ([(0, 5, 6)], [(0, 0, 9), (1, 40, 41), (2, 7, 30)]):
        side.port.expect()
        ours = look_up(side, lane, batch_of(spans))
        side.port.finish()
        torch.testing.assert_close(ours, look_up(ReferenceSide(torch.float32), lane, batch_of(spans)))


def test_a_wait_for_a_lane_that_does_not_answer_ends_and_the_next_step_works(tmp_path):
    lane, side = make_lane(tmp_path, RowFormat.FLOAT16), TritonSide(torch.float32)
    stalled, sound = batch_of([(0, 0, 3)]), batch_of([(0, 9, 12)])
    expected = look_up(ReferenceSide(torch.float32), lane, sound)  # left unreleased, so the lane can't answer
    side.port = LanePort(side.backend.device, lane, max_looks=20)
    look_up(side, lane, stalled)
    with pytest.raises(LaneError, match="did not answer in time"):
        side.port.finish()

    lane.wait(0)
    side.port._max_looks = 10**7
    side.port.expect()
    torch.testing.assert_close(look_up(side, lane, sound), expected)
    side.port.finish()
