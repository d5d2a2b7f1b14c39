"""Pods of several ranks, as real processes on gloo."""

import signal
from dataclasses import replace

import pytest
import torch

from kvrelay import Client, Sampling
from kvrelay_core.completion import join_deltas
from support.checkpoints import make_small, make_tiny, random_prompt
from support.oracle import tokens_of_transformers
from support.processes import has_ended, wait_until
from support.sides import DEVICE_NAME

GREEDY = Sampling(temperature=0, max_tokens=12, ignore_eos=True)


@pytest.mark.parametrize(("family", "transport"), [("llama", "nixl"), ("qwen4_exp_text", "auto")])
def test_pods_of_one_and_of_two_ranks_give_the_tokens_of_transformers(processes, tmp_path, family, transport):
    folder = make_tiny(tmp_path / "model", family)
    pods = {
        (role, size): processes.start(role, folder, f"--tensor-parallel={size}", f"--transfer={transport}")
        for role in ("prefill", "decode")
        for size in (1, 2)
    }
    routers = [
        processes.start(
            "router",
            folder,
            f"--prefill={pods['prefill', first].address()}",
            f"--decode={pods['decode', second].address()}",
            "--prefill-chunk-size=64",
        )
        for first, second in ((1, 2), (2, 1), (2, 2))
    ]
    for seed, router in enumerate(routers):
        wait_until(lambda router=router: all(pod["ready"] for pod in router.pods()))
        with Client(router.address()) as client:
            answer = client.generate(prompt := random_prompt(150, seed), GREEDY)
        assert (answer.trace.placement, answer.trace.transferred_tokens) == ("remote", 149)
        assert answer.token_ids == tokens_of_transformers(folder, prompt, 12)
    for pod in pods.values():
        for member in (pod, *pod.children()):
            assert {each.laddr.ip for each in member.net_connections()} <= {"127.0.0.1", "::ffff:127.0.0.1"}

    # The others go with rank 0, whether it drains or is killed.
    for role, number in (("prefill", signal.SIGTERM), ("decode", signal.SIGKILL)):
        (follower,) = pods[role, 2].children()
        pods[role, 2].send_signal(number)
        assert pods[role, 2].wait() == (0 if number == signal.SIGTERM else -number)
        wait_until(lambda follower=follower: has_ended(follower))
        assert "ERROR" not in pods[role, 2].log()


def test_triton_ranks_give_the_tokens_of_transformers_over_nixl(processes, tmp_path):
    if DEVICE_NAME == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("NCCL needs a GPU for each rank")
    folder, prompt = (
        make_small(tmp_path / "model", "qwen4_exp_text", linear_num_key_heads=2),
        random_prompt(14),
    )
    flags = ["--kernels=triton", f"--device={DEVICE_NAME}", "--kv-cache-tokens=256", "--page-size=4"]
    flags += ["--state-cache-mib=1", "--tensor-parallel=2", "--transfer=nixl", "--local-prefill-tokens=0"]
    with Client(processes.start("serve", folder, *flags).address()) as client:
        answer = client.generate(prompt, replace(GREEDY, max_tokens=4))
    assert (answer.trace.placement, answer.token_ids) == ("remote", tokens_of_transformers(folder, prompt, 4))


def test_when_a_rank_dies_or_freezes_its_pod_exits_and_the_stream_goes_on_elsewhere(processes, tiny):
    pods = [processes.start("decode", tiny, "--tensor-parallel=2", "--draft-tokens=0") for _ in range(3)]
    router = processes.start("router", tiny, *(f"--decode={pod.address()}" for pod in pods))
    wait_until(lambda: all(pod["ready"] for pod in router.pods()))
    sampling = Sampling(max_tokens=400, temperature=1, seed=1, logprobs=0, ignore_eos=True)
    with Client(router.address()) as client:
        stream, deltas = client.stream([5, 6], sampling), []
        for number, words in ((signal.SIGKILL, "rank"), (signal.SIGSTOP, "rank 1 is frozen")):
            deltas.append(next(stream))
            busy = wait_until(
                lambda: [each["address"] for each in router.pods() if each["ready"] and each["running"]]
            )
            (pod,) = (pod for pod in pods if [pod.address()] == busy)
            (follower,) = pod.children()
            follower.send_signal(number)
            assert (pod.wait(), words in pod.log(), "Traceback" in pod.log()) == (1, True, False), pod.log()
            wait_until(lambda follower=follower: has_ended(follower))
        answer, expected = join_deltas([*deltas, *stream]), client.generate([5, 6], sampling)
    assert (answer.trace.migrations, answer.choices) == (2, expected.choices)


def test_a_size_that_does_not_fit_gets_one_line(processes, tiny):
    done = processes.run(
        "serve", tiny, "--tensor-parallel=4", "--prefill-pods=0", "--port=0", "--http-port=0"
    )
    (line,) = done.stderr.splitlines()[-1:]
    assert (done.returncode, "Traceback" in done.stderr) == (1, False)
    assert line.endswith("num_attention_heads of 6. The sizes that divide the model are 1, 2, 6")
