"""A wrong wiring only lowers acceptance, so these compare the draft logits with transformers'."""

import functools

import pytest
import torch

from kvrelay import Sampling
from kvrelay_core.errors import SetupError
from support import gguf_models
from support.checkpoints import random_prompt, with_tensors
from support.drafters import FEW_TOKENS, DraftLog, make_mtp, mtp_oracle
from support.engine import Driver, load, pod_settings
from support.oracle import tokens_of_transformers
from support.ranks import threaded_ranks
from support.tiers import empty_pools

pytestmark = pytest.mark.slow

PROMPT = random_prompt(38)  # past the sparse layers' budget, and not a whole number of their groups
MAIN = ["qwen3_5_text", "qwen4_exp_text", "deepseek_v3", "deepseek_v4"]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    @functools.cache
    def make(family):
        folder = make_mtp(tmp_path_factory.mktemp(family), family)
        return folder, mtp_oracle(folder)

    return make


def answers(driver, prompt, **options):
    job = driver.run(prompt, **FEW_TOKENS | {"max_tokens": 14, "logprobs": 2} | options)
    return [driver.tokens(job, choice) for choice in range(options.get("n", 1))], driver.report(job)


@pytest.mark.parametrize("family", [*MAIN, "qwen3_5_moe_text", "qwen3_next", "glm4_moe", "glm4_moe_lite"])
def test_four_drafts_have_the_oracles_logits_after_rejections_hits_and_forks(made, family):
    folder, oracle = made(family)
    routes = {"return_routed_experts": family == "glm4_moe"}
    driver, plain = Driver.real(folder, mtp=True, **routes), Driver.real(folder, draft_tokens=0, **routes)
    log, prompt = DraftLog(driver.scheduler), random_prompt(driver.scheduler.cache.page_size + 22)
    for options in ({"chunk": 25}, {"seed": 1, "n": 2, "max_tokens": 8}):
        tokens, report = answers(driver, prompt, **options)
        assert (tokens, report) == answers(plain, prompt, **options)
        log.assert_agrees(oracle, every=3)
    assert report.cached_tokens > 0
    assert 0 < log.counts.accepted_tokens < log.counts.drafted_tokens


@pytest.mark.parametrize("family", MAIN)
async def test_so_do_those_after_a_transfer(cluster, made, family):
    cluster.folder, oracle = made(family)
    _, decode, router = await cluster.pair(mtp=True, local_prefill_tokens=0, chunk_size=16)
    log = DraftLog(decode.scheduler)
    answer = await router.client.generate(PROMPT, Sampling(max_tokens=8, seed=1, **FEW_TOKENS))
    assert answer.trace.placement == "remote"
    log.assert_agrees(oracle, every=2)
    await cluster.idle()


@pytest.mark.parametrize("family", ["qwen3_5_text", "deepseek_v3"])
async def test_so_do_those_of_a_next_turn_that_a_tier_gives_back(cluster, made, family):
    cluster.folder, oracle = made(family)
    decode = await cluster.pod("decode", mtp=True, host_cache_mib=16)
    router, log = await cluster.router(decode), DraftLog(decode.scheduler)
    sampling = Sampling(max_tokens=14, seed=1, **FEW_TOKENS)
    first = await router.client.generate(PROMPT, sampling)
    await empty_pools(cluster)
    log.rounds.clear()
    second = await router.client.generate((*PROMPT, *first.token_ids)[:49], sampling)
    assert (second.trace.cache_tier, second.usage.cached_tokens) == ("host", 48)
    log.assert_agrees(oracle, every=3)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen4_exp_text", {"tensor_parallel": 2}),
        ("deepseek_v3", {"tensor_parallel": 2}),
        ("qwen4_exp_text", {"kernels": "reference"}),
        ("deepseek_v3", {"kernels": "reference"}),
        ("qwen4_exp_text", {"kernels": "triton", "draft_tokens": 2}),
        ("deepseek_v3", {"kernels": "triton", "draft_tokens": 2}),
    ],
    ids=str,
)
def test_so_do_those_of_ranks_and_of_the_other_kernels(made, family, settings):
    folder, oracle = made(family)
    with threaded_ranks(folder, pod_settings(mtp=True, **settings)) as ranks:
        driver = Driver.real(folder, ranks=ranks, mtp=True, **settings)
        log = DraftLog(driver.scheduler)
        driver.submit("job", PROMPT[:14], max_tokens=20, **FEW_TOKENS)
        log.stop_after_first_round(driver)
        log.assert_agrees(oracle)


async def test_the_drafts_of_a_briefly_trained_layer_are_accepted_through_real_pods(cluster, made, tmp_path):
    folder, _ = made("qwen3_5_text")
    oracle, answer = mtp_oracle(folder), tokens_of_transformers(folder, PROMPT, 40)
    tokens, layer = [*PROMPT, *answer], oracle.mtp.layers[0]
    hidden, optimizer = oracle.hidden(tokens[:-2]).detach(), torch.optim.Adam(layer.parameters(), 0.02)
    for _ in range(40):
        logits = oracle.layer(hidden, tokens[1:-1])[0]
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits[-len(answer) :], torch.tensor(answer)).backward()
        optimizer.step()
    names = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "eh_proj": "fc"}
    names |= {"post_norm": "norm", "mtp_block": "layers.0"}
    parts = ((*name.split(".", 1), value) for name, value in layer.state_dict().items())
    trained = {f"mtp.{names[module]}.{rest}": value for module, rest, value in parts}
    cluster.folder = with_tensors(folder, tmp_path, lambda tensors: tensors.update(trained))

    _, _, router = await cluster.pair(mtp=True, local_prefill_tokens=0)
    ours = await router.client.generate(PROMPT, Sampling(temperature=0, max_tokens=40, ignore_eos=True))
    assert (ours.token_ids, ours.trace.placement) == (answer, "remote")
    metrics = await router.metrics()
    drafted, accepted = (
        metrics(f"kvrelay_pod_draft_{name}_total", source="mtp", position="1")
        for name in ("tokens", "accepted")
    )
    assert accepted >= max(3, 0.9 * drafted)


@pytest.mark.parametrize("shape", ["qwen3_5_moe_text", "glm4_moe"])
def test_a_gguf_file_has_the_same_layer(tmp_path, shape):
    options = {
        key: value for key, value in gguf_models.SHAPES[shape].items() if key not in ("unused", "converter")
    }
    folder = make_mtp(tmp_path, shape, **gguf_models._SIZES | options)
    driver = Driver.real(gguf_models.convert(folder, tmp_path / "f32.gguf"), mtp=True)
    log = DraftLog(driver.scheduler)
    driver.run(PROMPT, **FEW_TOKENS)
    log.assert_agrees(mtp_oracle(folder), every=9)


def test_each_draft_reaches_the_lane_before_the_next_is_guessed(made):
    driver = Driver.real(made("qwen4_exp_text")[0], mtp=True)
    log, lane, windows = DraftLog(driver.scheduler), driver.runner.context.side_input.lane, []
    lane.prefetch = lambda window: windows.append((window, sum(len(rows) for _, rows in log.rounds.values())))
    driver.submit("job", PROMPT, **FEW_TOKENS)
    driver.step()
    driver.step()
    ((tokens, (guesses, _)),) = log.rounds.items()
    assert [count for _, count in windows] == [0, 1, 2, 3, 4]
    assert [window for window, _ in windows[:4]] == [[*tokens, *guesses[:count]][-3:] for count in range(4)]


def test_pods_differ_by_their_mtp_layer_only_if_they_use_it(made, tmp_path):
    folder, _ = made("qwen3_5_text")
    other = with_tensors(folder, tmp_path, lambda tensors: tensors["mtp.fc.weight"].add_(1))
    assert load(folder).identity == load(other).identity
    ours = load(folder, mtp=True).identity
    assert ours.difference(load(other, mtp=True).identity).startswith("weights")
    assert "with --mtp against" in ours.difference(load(folder).identity)


def test_a_model_without_the_layer_is_refused_in_one_line(made, tiny):
    for family in ("qwen3_5_text", "deepseek_v3", "deepseek_v4"):
        with pytest.raises(SetupError, match=r"^--mtp needs an MTP layer, and the weights of .* have none$"):
            load(made(family)[0].parent / "plain", mtp=True)
    with pytest.raises(SetupError, match=r"^--mtp needs an MTP layer, and .* is a llama model"):
        load(tiny, mtp=True)
