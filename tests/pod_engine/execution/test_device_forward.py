"""Whole models on the Triton back end: on the GPU if there is one, else in the interpreter."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks.gpu.logprobs import Scored, error_of_wrong_pages, judge
from kvrelay_core.checkpoint import open_checkpoint
from kvrelay_core.request import Failure
from kvrelay_kernels.triton import launch
from pod_engine.execution.device_forward import DeviceForward
from support.checkpoints import make_small, random_prompt
from support.engine import Driver, load, scripted_drafting
from support.grammars import AllowAll
from support.sides import DEVICE_NAME, needs_gpu

TRITON = {
    "device": DEVICE_NAME,
    "kernels": "triton",
    "dtype": "float32",
    "kv_cache_tokens": 256,
    "page_size": 4,
}
RULES = {
    "plain": {"max_tokens": 7},
    "sampled": {
        "max_tokens": 6,
        "temperature": 0.9,
        "top_k": 9,
        "seed": 5,
        "repetition_penalty": 1.5,
        "n": 2,
    },
    "scored": {"max_tokens": 2, "logprobs": 2, "prompt_logprobs": 1, "logit_bias": {7: 2.0}},
}


@pytest.fixture(scope="module", params=["llama", "qwen4_exp_text"])
def small(request, tmp_path_factory):
    return make_small(tmp_path_factory.mktemp("small"), request.param)


def with_routes(folder):
    return {"return_routed_experts": "num_experts" in open_checkpoint(str(folder), weights=False).config}


def run_together(driver):
    for index, (name, params) in enumerate(RULES.items()):
        driver.submit(name, random_prompt(11 - 3 * index, index), chunk=14, **params)
    driver.finish()
    tokens = [driver.token_ids(name, choice) for name in RULES for choice in (0, 1)]
    entries = driver.scores("scored") + [token.logprobs for token in driver.tokens("scored")]
    return tokens, torch.tensor([(entry.logprob, *entry.top_logprobs[:1]) for entry in entries])


def test_a_mixed_batch_gives_the_native_tokens_with_one_upload_and_one_wait_a_step(small, monkeypatch):
    native = Driver.real(small, dtype="float32", **with_routes(small))
    expected_tokens, expected_logprobs = run_together(native)
    driver, calls = Driver.real(small, draft_tokens=0, **TRITON, **with_routes(small)), []
    forward = driver.runner.forward
    if not forward.context.device.is_gpu:  # a GPU has captured all of its buckets
        forward.buckets = [1, 4]
        forward.capture()

    def note(owner, name):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments: calls.append(name) or method(*arguments))

    for owner, name in (
        (forward._staging, "pack"),
        (forward._staging, "upload"),
        (forward.context.device, "wait"),
    ):
        note(owner, name)
    tokens, logprobs = run_together(driver)
    assert tokens == expected_tokens
    for job in [*zip(RULES, (0, 1, 0), strict=True)] if driver.scheduler.routes else []:
        assert driver.routes(*job).tolist() == native.routes(*job).tolist()
    torch.testing.assert_close(logprobs, expected_logprobs, atol=1e-3, rtol=0)
    assert [call for call in calls if call != "pack"] == ["upload", "wait"] * len(driver.forwards)
    assert " ".join(calls).count("upload pack wait") == driver.num_overlapped > 1


def test_drafts_are_verified_in_a_padded_graph(small):
    prompt, native = random_prompt(6), Driver.real(small, dtype="float32")
    expected = native.token_ids(native.run(prompt, max_tokens=9))
    driver = Driver.real(small, **TRITON)
    driver.scheduler.drafting = drafting = scripted_drafting(
        lambda _: expected, 5, driver.runner.context.side_input
    )
    assert driver.token_ids(driver.run(prompt, max_tokens=9)) == expected
    assert 0 < drafting.counts.accepted_tokens < drafting.counts.drafted_tokens


def test_a_bucket_has_the_same_buffers_and_launches_for_every_batch(tmp_path, monkeypatch):
    """A graph replays the launches of the padding that it was captured with."""
    model, launches = load(make_small(tmp_path, "qwen4_exp_text"), **TRITON, return_routed_experts=True), []
    forward = model.runner.forward
    staged = forward._staging._on_device.untyped_storage().data_ptr()

    def describe(value):
        if not isinstance(value, torch.Tensor):
            return value
        return value.data_ptr() if value.untyped_storage().data_ptr() == staged else value.shape

    def record(kernel, grid, *arguments, **constants):
        launches[-1].append((kernel, grid, [*map(describe, arguments)], constants))

    monkeypatch.setattr(launch, "_start", record)
    forward._graphs.clear()
    driver = Driver(model.scheduler, None)
    for index in range(3):
        driver.submit(str(index), [5])
    spans = model.scheduler.plan().spans
    spans[0].drafts = [6, 7]
    spans[0].sequence.allocation.grow(3)
    for own, padding in (([], [1] * 8), (spans, [])):
        launches.append([])
        forward.prepare(own, padding)
        forward._prepared()
    assert launches[0] == launches[1]
    assert len(launches[0]) > 30


def test_a_lane_that_does_not_answer_fails_the_step_and_not_the_pod(tmp_path):
    driver = Driver.real(make_small(tmp_path, "qwen4_exp_text"), **TRITON)
    driver.runner.forward._backend._port._gave_up[0] = 1
    assert "did not answer" in driver.of_type(driver.run([5]), Failure)[0].message
    driver.runner.context.side_input.lane.wait(0)
    assert len(driver.tokens(driver.run([5], max_tokens=1))) == 1


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({}, id="native"),
        *(
            pytest.param(TRITON | {"cuda_graphs": graphs}, id=f"graphs {graphs}", marks=needs_gpu)
            for graphs in ("on", "off")
        ),
    ],
)
def test_in_bfloat16_log_probabilities_are_about_as_near_to_float32_as_transformers(small, settings):
    """The native kernels show, with no GPU, that the limit allows for honest rounding."""
    driver = Driver.real(small, **settings | {"dtype": "bfloat16"})
    prompts = {str(seed): random_prompt(length, seed) for seed, length in enumerate((37, 20, 5))}
    for name, prompt in prompts.items():
        driver.submit(name, prompt, chunk=14, max_tokens=24, temperature=1, seed=int(name), logprobs=4)
    driver.finish()
    answers = [Scored(prompt, [t.logprobs for t in driver.tokens(name)]) for name, prompt in prompts.items()]
    oracle = AutoModelForCausalLM.from_pretrained(small, dtype=torch.bfloat16, experts_implementation="eager")
    judgement = judge(oracle, answers)
    assert max(judgement.errors) <= judgement.limit < error_of_wrong_pages(oracle, answers[2]), judgement


@needs_gpu
def test_a_step_neither_waits_for_the_gpu_nor_compiles(small, monkeypatch):
    import triton

    driver = Driver.real(small, **TRITON | {"dtype": "bfloat16"})
    forward = driver.runner.forward
    driver.scheduler.cache.paged[0].allocator.__dict__.pop("free")  # filling freed pages with NaN would wait
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **_: pytest.fail("a step compiled"))

    def finish():
        torch.cuda.set_sync_debug_mode("default")
        DeviceForward.finish(forward)
        torch.cuda.set_sync_debug_mode("error")

    forward.finish = finish
    try:
        torch.cuda.set_sync_debug_mode("error")
        tokens, _ = run_together(driver)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert list(map(len, tokens)) == [7, 0, 6, 6, 2, 0]


def test_steps_are_planned_ahead_with_a_grammar_and_beside_a_late_one(tmp_path):
    folder = make_small(tmp_path, "llama")
    driver = Driver.real(folder, draft_tokens=0, **TRITON)
    only_seven = AllowAll(size := open_checkpoint(str(folder), weights=False).vocab_size)
    only_seven.mask = lambda *_, **__: (1 << 7).to_bytes(size // 8 + 1, "little")
    assert driver.token_ids(driver.run([1], matcher=only_seven, max_tokens=3)) == [7] * 3
    assert driver.num_overlapped == 2

    driver.is_late = lambda: True
    driver.submit("slow", [1], matcher=only_seven, max_tokens=1)
    driver.submit("plain", [2], max_tokens=3)
    driver.finish()
    assert (driver.token_ids("slow"), driver.num_overlapped) == ([7], 3)
