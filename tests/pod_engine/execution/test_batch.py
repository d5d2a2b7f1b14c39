import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.metadata import V4_PAGE, V4_WINDOWS, lists_per_row, tensor_per_row
from pod_engine.execution.batch import BatchBuilder
from pod_engine.models.side_input import SideInput
from support.checkpoints import random_prompt
from support.engine import Driver, fake_answer, scripted_drafting


@given(
    st.lists(st.integers(1, 40), min_size=1, max_size=5),
    st.sampled_from([1, 3, 16]),
    st.integers(0, 2),
    st.sampled_from([((None,), 0), ((5, None), 0), ((5, None), 1)]),
)
def test_reused_buffers_say_what_a_loop_over_tokens_would(lengths, size, num_padding, kinds):
    windows, group = kinds
    driver = Driver.fake(pool_tokens=480, page_size=size, rows=8, windows=windows)
    builder = BatchBuilder([each.table for each in driver.scheduler.cache.paged], 480, SideInput())
    batch = builder.batch.of_group(group)
    for index, length in enumerate(lengths):
        driver.submit(str(index), random_prompt(length, index), chunk=25, max_tokens=1 + index)

    while (plan := driver.scheduler.plan()).spans:
        rows, starts, tables = [], [0], []
        for span in plan.spans:
            slots = span.sequence.allocation.pages[group].index.read(0, span.end).tolist()
            rows += [(span.sequence.token_ids[at], at, slots[at]) for at in range(span.start, span.end)]
            starts.append(len(rows))
            tables.append([slot // size for slot in slots[::size]])
        for _ in range(num_padding):
            rows.append((0, 0, -1))
            starts.append(len(rows))
            tables.append([0])
        width = max(map(len, tables))
        padded = [page for table in tables for page in table + [0] * (width - len(table))]

        assert builder.build(plan.spans, [1] * num_padding) == len(rows)
        columns = (tensor[: len(rows)].tolist() for tensor in (batch.token_ids, batch.positions, batch.slots))
        assert list(zip(*columns, strict=True)) == rows
        assert batch.sizes.tolist() == [len(tables), width]
        assert batch.query_starts[: len(starts)].tolist() == starts
        assert batch.block_table[: len(padded)].tolist() == padded
        driver.scheduler.advance(plan, driver.runner.run(plan))


@settings(max_examples=30)
@given(
    st.lists(st.tuples(st.sampled_from([0, 130, 260]), st.integers(1, 130)), min_size=1, max_size=5),
    st.sampled_from([0, 61, 128, 131]),
    st.sampled_from([512, 2048]),
    st.sampled_from([12, 99]),
)
def test_the_buffers_for_all_of_v4s_pools_say_what_a_loop_over_rows_would(prompts, chunk, pool, num_states):
    """With shared prefixes, forks, drafts, and pages that outlast their snapshots."""
    drafting = scripted_drafting(lambda prompt: fake_answer(prompt, 6), period=3)
    driver = Driver.fake(pool, V4_PAGE, rows=4, num_states=num_states, drafting=drafting, windows=V4_WINDOWS)
    tables = [each.table for each in driver.scheduler.cache.paged]
    builder = BatchBuilder(tables, pool, SideInput())
    for index, (shared, own) in enumerate(prompts):
        prompt = random_prompt(shared, seed=99) + random_prompt(own, index)
        driver.submit(str(index), prompt, chunk=chunk, max_tokens=6, n=1 + index % 2)

    while (plan := driver.scheduler.plan()).spans:
        written = builder.written(builder.build(plan.spans))
        for plain in (tensor_per_row, lists_per_row):
            for name, values in plain(plan.spans, tables).items():
                np.testing.assert_array_equal(written[name], values, name)
        driver.scheduler.advance(plan, driver.runner.run(plan))
    driver.finish()
