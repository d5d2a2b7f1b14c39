"""What tests/test_families.py doesn't show of DeepSeek's models: real sizes, V4's boundaries and layouts."""

import itertools
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from kvrelay_core.checkpoint import open_checkpoint
from kvrelay_core.errors import SetupError
from kvrelay_core.ranks import Ranks
from kvrelay_core.request import ChunkPolicy
from kvrelay_kernels.formats import FORMATS
from kvrelay_kernels.native.backend import NativeBackend
from pod_engine.loading.outline import build_model, outline
from pod_engine.loading.rank_loader import kv_shapes
from pod_engine.loading.sources import open_weights
from pod_engine.models.layers.rope import RotationTables
from support.checkpoints import copy_with, make_tiny, random_prompt, with_tensors
from support.deepseek import V3, V4_FLASH
from support.engine import Driver, load, scripted_drafting
from support.families import SHAPES, make_shape
from support.meta import build_on_meta, checkpoint_of
from support.oracle import assert_matches_transformers, load_oracle
from support.quantized import integers, quantize, with_act_order

PROMPT = random_prompt(300)
PARAMS = {"max_tokens": 6, "logprobs": 3}


def slot_bytes(build):
    return [shape.slot_bytes for shape in kv_shapes(build.cache, torch.bfloat16, Ranks(), quantized=False)]


def test_v3_asks_for_exactly_the_tensors_that_transformers_has_and_caches_only_latents():
    build = build_on_meta(V3, rank=7, num_ranks=8)
    assert (build.weights.untaken, build.weights.num_stored) == ({}, pytest.approx(671.0e9, abs=0.05e9))
    assert slot_bytes(build) == [70_272]


def test_v4_flash_asks_for_exactly_the_tensors_that_transformers_has_and_caches_6880_bytes_a_token():
    build = build_on_meta(V4_FLASH, rank=7, num_ranks=8)
    assert (build.weights.untaken, build.weights.num_stored) == ({}, pytest.approx(284.3e9, abs=0.05e9))
    assert [spec.window for spec in build.cache.paged] == [128, None, None, None]
    assert slot_bytes(build) == [43 * 1024, 5376, 1344, 160]
    assert 4 * build.cache.state_width == 435 * 1024


@pytest.mark.parametrize("config", [V3, V4_FLASH], ids=lambda config: config["model_type"])
def test_a_released_config_builds_the_same_model_as_the_form_that_transformers_gives_it(config):
    """`build_on_meta` reads the latter."""

    def built(checkpoint):
        build = outline(checkpoint, rank=7, num_ranks=8)
        build = replace(build, rotations=RotationTables(build.config, 2, torch.device("cpu")))
        return repr(build_model(checkpoint, build)).splitlines()

    saved = checkpoint_of(config)
    assert built(replace(saved, config=config)) == built(saved)


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """In DeepSeek's layout, and its twin in the one that transformers saves."""
    return make_shape(tmp_path_factory.mktemp("released"), "deepseek_v4", 1)


@pytest.fixture(scope="module")
def expected(v4):
    driver = Driver.real(v4, draft_tokens=0)
    return driver.tokens(driver.run(PROMPT, **PARAMS))


@pytest.mark.parametrize(
    "ends", [(3, 4, 5, 127, 128, 129, 255, 256, 257), (127, 257), (129, 255), (128, 256)]
)
def test_chunks_that_end_on_before_and_after_a_group_give_the_same_bits(v4, expected, ends):
    driver = Driver.real(v4)
    driver.submit("job", PROMPT, chunk=1, **PARAMS)
    for start, end in zip((0, *ends), ends, strict=False):
        policy = driver.policies["job"]
        policy.current = ChunkPolicy(end - start, end - start)
        driver.step()
        assert driver.forwards[-1] == {"job": end - start}
    policy.current = ChunkPolicy(0, 0)
    driver.finish()
    assert driver.tokens("job") == expected


def test_the_prefix_cache_has_each_chunk_while_its_prompt_is_still_running(v4, expected):
    for num_chunks, cached in ((1, 128), (2, 256)):
        driver = Driver.real(v4)
        driver.submit("first", PROMPT + random_prompt(300, seed=1), chunk=140)
        for _ in range(num_chunks):
            driver.step()
        driver.submit("second", PROMPT[: cached + 1], max_tokens=1)
        driver.step()
        assert driver.report("second").cached_tokens == cached
        driver.scheduler.cancel("first")
        assert driver.tokens(driver.run(PROMPT, **PARAMS)) == expected


def test_rejected_drafts_that_finish_groups_leave_the_window_and_the_state_as_they_were(v4):
    def after_each_step(driver):
        driver.submit("job", PROMPT[:250], max_tokens=12)
        seen, context = {}, driver.runner.context
        while driver.step() and driver.scheduler._running:
            (sequence,) = driver.scheduler._running
            own, length = sequence.allocation, sequence.num_computed
            window = context.pools[0].read(own.pages[0].index.read(length - 8, length))
            seen[length] = window.tolist(), context.states[own.state.current].nan_to_num().tolist()
        return seen

    plain, drafted = Driver.real(v4, draft_tokens=0), Driver.real(v4)
    expected = after_each_step(plain)
    drafted.scheduler.drafting = scripted_drafting(lambda _: plain.token_ids("job"), period=1)
    assert after_each_step(drafted) == expected
    counts = drafted.scheduler.drafting.counts
    assert (counts.accepted_tokens, counts.drafted_tokens > 20, max(expected)) == (0, True, 260)


def test_the_released_layout_stays_packed(released):
    checkpoint = open_checkpoint(str(released[0]), weights=True)
    assert {
        "embed.weight",
        "hc_head_fn",
        "layers.1.attn.indexer.wq_b.scale",
        "layers.0.ffn.gate.tid2eid",
    } <= set(load_file(released[0] / "model.safetensors"))
    build = outline(checkpoint)
    build = replace(build, weights=open_weights(checkpoint, build.config), backend=NativeBackend(1))
    (_, attention), (_, moe) = build_model(checkpoint, build).blocks[2:4]

    def formats(*matrices):
        return {part.format for matrix in matrices for part in matrix.parts}

    assert formats(moe.experts.gate_up, moe.experts.down) == {FORMATS["MXFP4"]}
    assert formats(
        *(attention.latent, attention.query_latent.down, attention.queries, attention.selector.queries),
        *(attention.group_outputs, attention.output, moe.shared.gate_up, moe.shared.down),
    ) == {FORMATS["fp8"]}


def test_v3s_maps_of_the_latent_are_cut_from_integers_in_activation_order(tmp_path):
    """kv_b_proj is taken apart by head, and one half is transposed."""
    sizes = dict.fromkeys(("q_lora_rank", "kv_lora_rank", "v_head_dim"), 64)
    plain = make_tiny(tmp_path / "plain", "deepseek_v3", **SHAPES["deepseek_v3"][0] | sizes)
    packed, twin = with_act_order(*quantize(plain, tmp_path, {r".*(b|o)_proj": integers(32)}), tmp_path, 32)
    assert_matches_transformers(packed, PROMPT[:20], 2, oracle_folder=twin)


@pytest.mark.parametrize("family", ["deepseek_v3", "deepseek_v4"])
def test_packed_experts_load_from_stacks_as_transformers_holds_them(tmp_path, family):
    """save_pretrained(save_original_format=False) writes these."""
    folder, is_v3 = make_shape(tmp_path, family, 1)[0], family == "deepseek_v3"
    gate, up, down = ("gate_proj", "up_proj", "down_proj") if is_v3 else ("w1", "w3", "w2")
    suffixes = {"weight": "", "weight_scale_inv" if is_v3 else "scale": "_scale_inv"}

    def stack(tensors):
        for stem in {name.partition(".experts.")[0] for name in tensors if ".experts." in name}:
            count = sum(name.startswith(f"{stem}.experts.") for name in tensors) // 6
            for (name, parts), (old, new) in itertools.product(
                {"gate_up_proj": (gate, up), "down_proj": (down,)}.items(), suffixes.items()
            ):
                own = [
                    tensors.pop(f"{stem}.experts.{at}.{part}.{old}") for at in range(count) for part in parts
                ]
                tensors[f"{stem}.experts.{name}{new}"] = torch.cat(own).unflatten(0, (count, -1))

    drivers = [Driver.real(each) for each in (folder, with_tensors(folder, tmp_path / "stacks", stack))]
    apart, stacked = (driver.tokens(driver.run(PROMPT[:20], **PARAMS)) for driver in drivers)
    assert stacked == apart


def test_the_names_of_transformers_modules_load_too(v4, tmp_path, expected):
    def as_in_memory(tensors):
        tensors.clear()
        tensors.update(load_oracle(v4).state_dict())

    driver = Driver.real(with_tensors(v4, tmp_path, as_in_memory))
    assert driver.tokens(driver.run(PROMPT, **PARAMS)) == expected


@pytest.mark.parametrize("family", ["deepseek_v3", "deepseek_v4"])
def test_int8_weights_stay_close(tmp_path, family):
    """A median, as experts and selections can flip."""
    folder, scores = make_shape(tmp_path, family, 0)[0], []
    for rounding in ("none", "int8"):
        driver = Driver.real(folder, quantize=rounding)
        scores.append(
            torch.tensor([each.logprob for each in driver.scores(driver.run(PROMPT, prompt_logprobs=0))])
        )
    assert 0 < (scores[0] - scores[1]).abs().median() < 0.05 * scores[0].std()


def test_the_default_page_grows_to_128_and_any_other_must_hold_whole_entries(v4):
    assert [load(v4, **own).identity.page_size for own in ({}, {"page_size": 256})] == [128, 256]
    with pytest.raises(SetupError, match="--page-size must be a multiple of 128, not 64"):
        load(v4, page_size=64)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("layers.0.ffn.gate.tid2eid", 4, "tid2eid with a number that is not from 0 to 3"),
        ("layers.1.ffn.experts.2.w3.scale", 255, r"layers.1.ffn.experts.2.w3.scale .* has a NaN"),
        ("layers.1.attn.wo_a.scale", 255, r"layers.1.attn.wo_a.scale .* gives a scale that is NaN"),
    ],
)
def test_a_damaged_tensor_is_named(released, tmp_path, name, value, message):
    def damage(tensors):
        tensors[name].view(torch.uint8)[0, 0] = value

    with pytest.raises(SetupError, match=message):
        load(with_tensors(released[0], tmp_path, damage))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"compress_ratios": [0, 4]}, "compress_ratios must list 4 layers"),
        ({"compress_ratios": [0, 4, 8, 4]}, "compress_ratios.2 must be 0, 4 or 128, not 8"),
        ({"o_groups": 3}, "o_groups must divide num_attention_heads"),
        ({"num_key_value_heads": 2}, "num_key_value_heads must be 1"),
        ({"index_head_dim": 4}, "a rope that is wider than index_head_dim"),
    ],
)
def test_a_config_that_cannot_work_is_refused_by_its_field(released, tmp_path, changes, message):
    with pytest.raises(SetupError, match=message):
        load(copy_with(released[0], tmp_path, **changes))
