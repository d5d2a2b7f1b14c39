"""Grammars on a real pod. A frozen process stands in for a grammar that takes any time at all."""

import asyncio
import json
import shutil
from dataclasses import replace

import pytest

from kvrelay import RequestError, Sampling
from kvrelay_core.grammar_processes import process as process_module
from kvrelay_core.grammar_processes.process import GrammarProcess
from pod_engine.sampling.grammar_host import GrammarHost
from router_service.chat.grammar_check import Checker
from support.chats import TEXT
from support.cluster import until

SLOW = Sampling(regex="([a-f]{2}-[0-9],){8}", seed=1, n=2, logprobs=1)


class Watcher:
    """Counts the calls to grammars' processes, and can freeze one as it is asked for its third masks."""

    def __init__(self, monkeypatch):
        self.num_checks, self.num_compiles, self.rounds_left, self.frozen = 0, 0, 0, None
        send = GrammarProcess.send

        def watch(process, *calls):
            self.num_checks += calls[0].func is Checker.check
            self.num_compiles += calls[0].func is GrammarHost.compile
            self.rounds_left -= calls[0].func is GrammarHost.advance
            if calls[0].func is GrammarHost.advance and not self.rounds_left:
                process._child.suspend()
                self.frozen = process._child
            send(process, *calls)

        monkeypatch.setattr(GrammarProcess, "send", watch)

    async def freeze(self, request):
        self.rounds_left, self.frozen = 3, None
        task = asyncio.create_task(request)
        await until(lambda: self.frozen)
        return task


async def test_a_slow_grammar_delays_only_its_own_request_and_ends_with_it(cluster, monkeypatch):
    router, watcher = await cluster.router(await cluster.pod("decode")), Watcher(monkeypatch)
    generate = router.client.generate
    expected = await generate("a", SLOW)

    slow = await watcher.freeze(generate("a", SLOW))
    assert len((await generate("b", Sampling(max_tokens=9, ignore_eos=True))).token_ids) == 9
    assert (await generate("b", Sampling(choice=["yes", "no"]))).text in ("yes", "no")
    assert not slow.done()
    watcher.frozen.resume()
    assert (await slow).choices == expected.choices

    (await watcher.freeze(generate("a", SLOW))).cancel()
    await until(lambda: not watcher.frozen.is_running())

    doomed = await watcher.freeze(generate("a", replace(SLOW, n=1)))
    watcher.frozen.kill()
    with pytest.raises(RequestError, match="the process that worked on the schema, regex, choice or tools"):
        await doomed
    await cluster.idle()


async def test_a_pod_that_stops_lets_go_of_its_grammars(cluster, monkeypatch):
    router, watcher = await cluster.router(pod := await cluster.pod("decode")), Watcher(monkeypatch)
    slow = await watcher.freeze(router.client.generate("a", SLOW))
    await pod.stop()
    await until(lambda: not watcher.frozen.is_running())
    slow.cancel()


async def test_a_list_is_checked_and_compiled_once_for_all_its_prompts_and_choices(cluster, monkeypatch):
    router, watcher = await cluster.router(await cluster.pod("decode")), Watcher(monkeypatch)
    status, reply = await router.post(TEXT, prompt=["a", "b", "c"], n=8, guided_choice=["yes", "no"])
    assert (status, len(reply["choices"]), watcher.num_checks, watcher.num_compiles) == (200, 24, 1, 1)
    assert {choice["text"] for choice in reply["choices"]} <= {"yes", "no"}
    await cluster.idle()


async def test_a_crowd_with_one_grammar_shares_a_process_and_keeps_its_tokens(cluster, monkeypatch):
    router, watcher = await cluster.router(pod := await cluster.pod("decode")), Watcher(monkeypatch)
    samplings = [replace(SLOW, seed=seed, max_tokens=9) for seed in range(12)]
    expected = [(await router.client.generate("a", each)).choices for each in samplings]

    gate, watcher.num_compiles = pod.hold_at(0), 0
    crowd = asyncio.gather(*(router.client.generate("a", each) for each in samplings))
    await until(lambda: len(pod.pod._listeners) == 12)
    gate.set()
    assert ([answer.choices for answer in await crowd], watcher.num_compiles) == (expected, 1)
    await cluster.idle()


async def test_a_compile_past_its_deadline_is_refused_by_name(cluster, monkeypatch):
    router = await cluster.router(await cluster.pod("decode"))
    monkeypatch.setattr(process_module, "MAX_CPU_S", 0.2)
    schema = {"type": "object", "properties": {f"p{index}": {"type": "string"} for index in range(5000)}}
    with pytest.raises(RequestError, match=r"schema.* can't be enforced: .* over 0.2 s of CPU time"):
        await router.client.generate("a", Sampling(json_schema=json.dumps(schema)))
    assert (await router.client.generate("a", Sampling(choice=["yes", "no"]))).text in ("yes", "no")
    await cluster.idle()


async def test_a_pod_without_a_tokenizer_says_so_and_prints_no_traceback(cluster, tiny, tmp_path, capfd):
    cluster.folder = shutil.copytree(tiny, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer.json"))
    router = await cluster.router(await cluster.pod("decode"), folder=tiny)
    for _ in range(2):
        with pytest.raises(RequestError, match=r"cannot compile grammars: .* --tokenizer"):
            await router.client.generate("a", SLOW)
    assert "Traceback" not in capfd.readouterr().err
