"""Frozen processes, silent networks, restarts and drains, with real processes and signals."""

import asyncio
import signal
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from benchmarks import chaos
from benchmarks import tiny as toy
from benchmarks.relay import Relay
from kvrelay import Client, Sampling
from support.checkpoints import random_prompt
from support.cluster import until
from support.processes import wait_until

LONG = Sampling(max_tokens=3000, seed=1, ignore_eos=True)


async def test_a_short_chaos_run_loses_nothing(tmp_path):
    hybrid, windowed = (toy.make_tiny(tmp_path / name, name) for name in ("qwen3_5_text", "gemma3_text"))
    outcome = await chaos.play(hybrid, windowed, num_requests=64, num_faults=8, seed=1)
    assert (outcome.problems, set(outcome.faults.values())) == ([], {2})
    assert (
        min(outcome.migrations, outcome.num_damages, outcome.tier_hits.total(), outcome.accepted_drafts) > 0
    )


async def test_silent_networks_are_noticed_at_both_ends_and_the_pods_are_used_again(cluster):
    pods = [await cluster.pod(role) for role in ("prefill", "decode", "decode", "decode")]
    relays = [await cluster.enter_async_context(Relay(pod.port).listening()) for pod in pods[:2]]
    behind = [
        SimpleNamespace(role=pod.role, address=relay.address)
        for pod, relay in zip(pods, relays, strict=False)
    ]
    streaming, receiving = await cluster.router(behind[1], pods[2]), await cluster.router(behind[0], pods[3])
    sampling, prompt = Sampling(max_tokens=30, seed=1, ignore_eos=True), random_prompt(200)
    gate = pods[1].hold_at(10)
    pods[0].allow(0)
    requests = asyncio.gather(
        *(router.client.generate(prompt, sampling) for router in (streaming, receiving))
    )
    await until(lambda: pods[0].is_held and pods[1].is_held)
    for relay in relays:
        relay.flowing.clear()
    gate.set()
    pods[0].allow(None)
    moved, local = await requests
    assert (moved.trace.migrations, local.trace.placement) == (1, "local")
    for answer in (moved, local):
        await cluster.assert_undisturbed(answer, prompt, sampling)  # so the pods have let go, too

    for relay in relays:
        relay.flowing.set()
    await until(lambda: streaming.view(behind[1]).ready and receiving.view(behind[0]).ready)
    assert (await receiving.client.generate(random_prompt(99, 1), sampling)).trace.placement == "remote"


def test_pods_free_what_a_frozen_router_left_and_a_new_router_finds_their_caches(processes, tiny):
    pod = processes.start("decode", tiny, "--threads=1")
    first, second = (processes.start("router", tiny, "--decode", pod.address()) for _ in range(2))
    prompt = random_prompt(200)
    with Client(first.address()) as client:
        stream = client.stream(prompt, Sampling(ignore_eos=True, n=16))
        next(stream)
        first.suspend()
        pod.logged("Decode ended")
        wait_until(lambda: not second.pods()[0]["pages"]["held"])
    first.kill()
    with Client(processes.start("router", tiny, "--decode", pod.address()).address()) as client:
        assert client.generate(prompt, Sampling(max_tokens=1)).usage.cached_tokens == 192


@pytest.mark.parametrize("drain_seconds", [0, 100])
def test_a_rolling_restart_under_load_fails_no_request(processes, tiny, drain_seconds):
    """With no time to drain, streams are handed over. With enough, they finish where they are."""
    server = processes.start("serve", tiny, f"--drain-seconds={drain_seconds}")
    prompt, answers, rolling = random_prompt(200), [], True
    with Client(server.address()) as client, ThreadPoolExecutor() as threads:

        def keep_asking():
            while rolling:
                answers.append(client.generate(prompt, LONG))

        load = [threads.submit(keep_asking) for _ in range(3)]
        try:
            for pod in server.children():
                wait_until(lambda: any(each["running"] for each in server.pods() if each["role"] == "decode"))
                pod.terminate()
                wait_until(lambda pod=pod: not pod.is_running())
                wait_until(lambda: [each["ready"] for each in server.pods()] == [True, True])
        finally:
            rolling = False
        for each in load:
            each.result()
        assert len({answer.token_ids for answer in answers}) == 1
        assert any(answer.trace.migrations for answer in answers) == (not drain_seconds)
        assert server.log().count("with exit code 0") == 2

        if drain_seconds:
            stream = client.stream(prompt, LONG)
            next(stream)
            server.terminate()
            assert (len(list(stream)), server.wait()) == (2999, 0)


def test_a_pod_whose_event_loop_hangs_exits_and_serve_replaces_a_frozen_one(processes, tiny, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import signal, time\nsignal.signal(signal.SIGUSR1, lambda *_: time.sleep(999))\n"
        "from kvrelay.process import run_router\nrun_router._MAX_SECONDS_AWAY = 1\n"
    )
    server = processes.start("serve", tiny, env={"PYTHONPATH": str(tmp_path)})
    with Client(server.address()) as client:
        stream = client.stream([5], LONG)
        next(stream)
        prefill, decode = sorted(server.children(), key=lambda pod: "decode" in pod.cmdline())
        decode.send_signal(signal.SIGUSR1)
        prefill.suspend()
        assert list(stream)[-1].trace.migrations == 1
    server.logged("The event loop has stalled")
    server.logged("Killing the prefill pod")
    assert "Error in sitecustomize" not in server.log()
    wait_until(lambda: [pod["ready"] for pod in server.pods()] == [True, True])
