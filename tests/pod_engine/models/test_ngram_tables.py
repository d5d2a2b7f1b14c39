"""A qwen4_exp's table in each format, as the loader finds it and the lane serves it."""

import json
import os

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from kvrelay_core.errors import SetupError
from kvrelay_core.request import Failure
from kvrelay_kernels.lane import RowFormat
from support.checkpoints import EOS, copy_with, make_tiny, random_prompt, with_tensors
from support.engine import Driver, load, scripted_drafting
from support.oracle import assert_matches_transformers, load_oracle
from support.tables import IQ4_NL, ask, random_rows, row_ids, write_gguf

PLE = "model.layers.1.ple.ple_embedding"
SHARDS = [f"{PLE}.ngram_embedding.shard_{number}.weight" for number in range(12)]
SCALE = f"{PLE}.ngram_embedding.weight_scale"
PROMPT = random_prompt(70)
IQ4_ROWS = random_rows(RowFormat.IQ4_NL, 2304, 32)


def to_fp8(tensors):
    tensors |= {name: (tensors[name] / 0.01).to(torch.float8_e4m3fn) for name in SHARDS}
    tensors[SCALE] = torch.tensor([0.01])


def holding(rows):
    return lambda tensors: tensors.update(
        {n: part.clone() for n, part in zip(SHARDS, rows.chunk(12), strict=True)}
    )


def test_row_ids_equal_transformers(hybrid, tmp_path):
    folder = with_tensors(hybrid, tmp_path, holding(torch.arange(2304.0)[:, None].repeat(1, 32)))
    token_ids = [EOS, 5, *PROMPT[:20], EOS, 9, EOS, EOS, 330, 0, 7]
    embedding = load_oracle(folder).model.layers[1].ple.ple_embedding
    expected = embedding(torch.tensor([token_ids]), None)[0, :, ::32].long().tolist()
    lane = load(folder).runner.context.side_input.lane
    assert ask(lane, [(token_ids, 0, 23), (token_ids, 23, 29)]).view(np.float32)[:, :, 0].tolist() == expected
    assert row_ids(lane.tables[0], token_ids, EOS) == expected


@pytest.mark.parametrize("kernels", ["native", "reference"])
def test_an_fp8_table_gives_the_tokens_of_its_dequantized_twin(hybrid, tmp_path, kernels):
    fp8 = with_tensors(hybrid, tmp_path / "fp8", to_fp8)
    tensors = load_file(fp8 / "model.safetensors")
    twin = with_tensors(
        hybrid, tmp_path / "twin", holding(torch.cat([tensors[n].float() * 0.01 for n in SHARDS]))
    )
    assert_matches_transformers(fp8, PROMPT, 20, oracle_folder=twin, kernels=kernels)
    assert load(fp8).identity.difference(load(twin).identity).startswith("ngram table FP8")


def test_a_gguf_table_gives_the_tokens_of_its_dequantized_twin(hybrid, tmp_path):
    multipliers = load_file(hybrid / "model.safetensors")[f"{PLE}.layer_multipliers"].tolist()
    path = write_gguf(tmp_path / "t.gguf", IQ4_ROWS, layer_multipliers=multipliers, layers=[1], ngram_size=3)
    twin = with_tensors(
        hybrid, tmp_path / "twin", holding(torch.from_numpy(gguf.dequantize(IQ4_ROWS, IQ4_NL)))
    )
    assert_matches_transformers(hybrid, PROMPT, 20, oracle_folder=twin, ngram_table=path)
    other = write_gguf(tmp_path / "other.gguf", IQ4_ROWS[::-1].copy())
    identities = [load(hybrid, ngram_table=table).identity for table in (path, other)]
    assert identities[0].difference(identities[1]).startswith("ngram table IQ4_NL")


def test_with_a_gguf_table_the_checkpoints_own_table_files_may_be_absent(hybrid, tmp_path):
    tensors = load_file(hybrid / "model.safetensors")
    (copy_with(hybrid, tmp_path) / "model.safetensors").unlink()
    save_file({name: tensors[name] for name in tensors.keys() - SHARDS}, tmp_path / "rest.safetensors")
    files = {name: "table.safetensors" if name in SHARDS else "rest.safetensors" for name in tensors}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    path = write_gguf(tmp_path / "t.gguf", IQ4_ROWS)
    assert load(tmp_path, ngram_table=path).identity == load(hybrid, ngram_table=path).identity
    with pytest.raises(SetupError, match=r"table\.safetensors is missing"):
        load(tmp_path)


def test_a_checkpoint_file_may_be_far_larger_than_memory(hybrid, tmp_path):
    folder = with_tensors(hybrid, tmp_path, lambda tensors: [tensors.pop(name) for name in SHARDS])
    with (path := folder / "model.safetensors").open("rb") as file:
        header, data = json.loads(file.read(int.from_bytes(file.read(8), "little"))), file.read()
    size = 2**40
    header[SHARDS[0]] = {
        "dtype": "F32",
        "shape": [size // 128, 32],
        "data_offsets": [len(data), len(data) + size],
    }
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    os.truncate(path, path.stat().st_size + size)
    zeros = with_tensors(hybrid, tmp_path / "zeros", holding(torch.zeros(2304, 32)))
    assert_matches_transformers(folder, PROMPT, 5, oracle_folder=zeros, ngram_cache_mib=1)
    path.unlink()


def test_a_gguf_table_with_no_constants_gets_a_warning(hybrid, tmp_path, caplog):
    load(hybrid, ngram_table=write_gguf(tmp_path / "t.gguf", IQ4_ROWS))
    assert "has no hash constants" in caplog.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: to_fp8(tensors) or tensors.pop(SCALE), "lack the tensor .*weight_scale"),
        (lambda tensors: to_fp8(tensors) or tensors[SCALE].fill_(torch.nan), "must be a positive number"),
        (lambda tensors: tensors.update({SCALE: torch.ones(())}), "have the tensor .*weight_scale"),
        (lambda tensors: tensors.pop(SHARDS[4]), "lack the tensor .*shard_4"),
        (lambda tensors: tensors.pop(SHARDS[11]), "2112 rows, which don't cover head 15"),
        (lambda tensors: tensors.update({SHARDS[4]: torch.ones(9, 32)}), "shard 4 has 9 rows"),
        (lambda tensors: tensors.update({SHARDS[4]: torch.ones(192, 31)}), "calls for rows of 32"),
        (lambda tensors: tensors.update({SHARDS[4]: tensors[SHARDS[4]].half()}), "shard_4 is F16"),
        (lambda tensors: tensors.update({f"{PLE}.layer_multipliers": torch.ones(3)}), "is F32, not I64"),
    ],
)
def test_a_table_that_is_not_whole_is_refused(hybrid, tmp_path, change, message):
    with pytest.raises(SetupError, match=message):
        load(with_tensors(hybrid, tmp_path, change))


@pytest.mark.parametrize(
    ("rows", "constants", "keep", "message"),
    [
        (IQ4_ROWS, {}, -100, "is truncated"),
        (IQ4_ROWS, {}, 30, "is truncated"),
        (IQ4_ROWS, {}, 0, "is truncated"),
        (IQ4_ROWS[:2000], {}, None, "don't cover"),
        (np.ones((2304, 32), np.float32), {}, None, "is F32 .*not IQ4_NL rows of 32"),
        (IQ4_ROWS, {"layer_multipliers": [1, 3, 5]}, None, "another model's table: its layer_multipliers"),
    ],
)
def test_a_gguf_file_that_does_not_fit_is_refused(hybrid, tmp_path, rows, constants, keep, message):
    path = write_gguf(tmp_path / "t.gguf", rows, **constants)
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(SetupError, match=message):
        load(hybrid, ngram_table=path)


def test_settings_that_cannot_apply_are_refused(tiny, hybrid, tmp_path):
    two_tables = make_tiny(tmp_path, "qwen4_exp_text", ple_layer_ids=[1, 2])
    for folder, settings, message in [
        (hybrid, {"page_size": 6}, "--page-size must be a multiple of 4"),
        (hybrid, {"ngram_table": tmp_path / "absent"}, "cannot read .*absent"),
        (hybrid, {"ngram_cache_mib": 2**30}, "more than the .* available memory"),
        (two_tables, {"ngram_table": tmp_path}, "gives one table, and this model has 2"),
        (tiny, {"ngram_table": tmp_path}, "--ngram-table is for models with an n-gram table"),
        (tiny, {"state_cache_mib": 5}, "--state-cache-mib is for hybrid models"),
    ]:
        with pytest.raises(SetupError, match=message):
            load(folder, **settings)


def test_a_bad_row_fails_just_the_request_that_reaches_it_with_or_without_drafts(hybrid, tmp_path):
    sound = Driver.real(hybrid, draft_tokens=0)
    table, prompts = sound.runner.context.side_input.lane.tables[0], [(5, 6, 7), (8, 9)]
    answers = {prompt: sound.token_ids(sound.run(prompt)) for prompt in prompts}
    ids, others = (row_ids(table, [*prompt, *answers[prompt]], EOS) for prompt in prompts)
    row = min(set(ids[6]) - {*np.ravel(ids[:6]), *np.ravel(others)})  # of the answer's fourth token
    broken = with_tensors(
        hybrid, tmp_path, lambda tensors: tensors[SHARDS[row // 192]][row % 192].fill_(torch.nan)
    )
    for drafts in (False, True):
        driver = Driver.real(broken, draft_tokens=0)
        if drafts:
            driver.scheduler.drafting = scripted_drafting(answers.get, period=99)
        driver.submit("bad", prompts[0])
        driver.submit("good", prompts[1])
        driver.finish()
        assert (driver.token_ids("bad"), driver.token_ids("good")) == (
            answers[prompts[0]][:4],
            answers[prompts[1]],
        )
        (failure,) = driver.of_type("bad", Failure)
        assert f"row {row} of the n-gram table is damaged" in failure.message


def test_the_lane_fetches_a_straight_runs_rows_after_rejected_drafts_and_prefix_hits(hybrid):
    prompt, driver, checked = random_prompt(50), Driver.real(hybrid), []
    answer, lane, run = (
        driver.token_ids(driver.run(prompt, max_tokens=30)),
        driver.runner.context.side_input.lane,
        driver.runner.run,
    )
    driver.scheduler.drafting = drafting = scripted_drafting(
        lambda _: answer, 3, driver.runner.context.side_input
    )

    def run_and_compare(plan):
        (span,) = plan.spans
        results, token_ids = run(plan), span.sequence.token_ids[: span.end] + span.drafts
        fetched = lane.result(0, 0)[: span.end - span.start].copy()
        assert (fetched == ask(lane, [(token_ids, 0, span.end)])[span.start :]).all()
        checked.append(span.start)
        return results

    driver.runner.run = run_and_compare
    driver.run(prompt, max_tokens=30)
    assert checked[0] == 48
    assert 0 < drafting.counts.accepted_tokens < drafting.counts.drafted_tokens
