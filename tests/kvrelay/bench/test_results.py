import json
from pathlib import Path

import pytest

from kvrelay.bench.results import Spread, Targets, load_run, summarize
from kvrelay.bench.targets import Record
from kvrelay_core.errors import SetupError

SAVED = Path(__file__).with_name("format_1.json")


def test_the_figures_of_a_small_run_worked_out_by_hand():
    records = [
        Record(sent=0, arrivals=[1, 1.25, 1.5], prompt_tokens=10, output_tokens=3),
        Record(sent=1, arrivals=[2, 2.5, 4], prompt_tokens=30, output_tokens=5),  # it had a stall
        Record(sent=0.5, arrivals=[3.5], prompt_tokens=30, output_tokens=1),  # it began late
        Record(sent=0.5, arrivals=[9], error="lost"),
    ]
    result = summarize("batch", None, records, Targets(first_token_ms=1000, gap_ms=500))
    assert (result.requests, result.failed, result.first_error, result.seconds) == (4, 1, "lost", 4)
    assert result.first_token_ms == Spread(mean=5000 / 3, p50=1000, p99=3000, max=3000)
    assert result.gap_ms == Spread(mean=625, p50=250, p99=1500, max=1500)
    assert (result.prompt_tokens_per_s, result.output_tokens_per_s) == (70 / 3.5, 9 / 4)
    assert (result.stream_tokens_per_s, result.goodput_per_s) == (6 / 2.5, 1 / 4)


def test_beside_long_prompts_only_the_gaps_that_overlap_them_count_and_those_count_whole():
    long = Record(sent=10, arrivals=[14], prompt_tokens=100, output_tokens=1)
    live = Record(sent=0, arrivals=[1, 9.5, 10.5, 11, 17, 40])
    result = summarize("stall", None, [long], Targets(first_token_ms=9000), beside=[live])
    assert result.gap_ms == Spread(mean=2500, p50=1000, p99=6000, max=6000)
    assert (result.first_token_ms.mean, result.output_tokens, result.goodput_per_s) == (4000, 2, 0)


def test_stall_has_no_goodput_if_every_live_stream_failed():
    long, live = Record(sent=0, arrivals=[1]), Record(sent=0, arrivals=[0.1], error="lost")
    assert summarize("stall", None, [long], Targets(), beside=[live]).goodput_per_s == 0


@pytest.mark.parametrize(("wait", "goodput"), [(0.1, 1), (2, 0.8)])
def test_poisson_goodput_is_at_most_the_rate_offered(wait, goodput):
    records = [Record(sent=sent, arrivals=[sent + wait]) for sent in range(4)]
    assert summarize("poisson", 1, records, Targets()).goodput_per_s == goodput


def test_a_run_in_which_all_fail_has_no_figures():
    result = summarize("single", None, [Record(error="down")], Targets())
    assert (result.failed, result.first_token_ms, result.output_tokens_per_s) == (1, None, 0)


def test_a_file_in_the_first_format_opens_whole(tmp_path):
    load_run(SAVED).save(tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads(SAVED.read_text())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "format"),
        ({"results": [{}]}, "results.0.workload"),
        ({"targets": {"gap": 1}}, "targets.gap"),
    ],
)
def test_another_kind_of_file_is_refused(tmp_path, change, message):
    (tmp_path / "run.json").write_text(json.dumps(json.loads(SAVED.read_text()) | change))
    with pytest.raises(SetupError, match=f"run.json .* {message}"):
        load_run(tmp_path / "run.json")
