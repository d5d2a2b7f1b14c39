"""A grammar's process is frozen, to stand in for a grammar that takes any time at all."""

import asyncio
from dataclasses import replace

import pytest

from kvrelay import RequestError, Sampling
from kvrelay_core.grammar_processes.process import GrammarProcess
from pod_engine.sampling.grammar_host import GrammarHost
from support.chats import TEXT
from support.cluster import until

SLOW = Sampling(regex="([a-f]{2}-[0-9],){8}", seed=1, n=2, logprobs=1)


class Watcher:
    """Sees the calls to the pod's processes, and can freeze one as it is asked for its third masks."""

    def __init__(self, monkeypatch):
        self.num_compiles, self.rounds_left, self.frozen = 0, 0, None
        send = GrammarProcess.send

        def watch(process, *calls):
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
    assert (await generate("a", SLOW)).choices == expected.choices
    assert not slow.done()
    watcher.frozen.resume()
    assert (await slow).choices == expected.choices

    (await watcher.freeze(generate("a", SLOW))).cancel()
    await until(lambda: not watcher.frozen.is_running())

    doomed = await watcher.freeze(generate("a", replace(SLOW, n=1)))
    watcher.frozen.kill()
    with pytest.raises(RequestError, match="the process that worked on the schema, regex, choice or tools"):
        await doomed

    watcher.num_compiles = 0
    status, reply = await router.post(TEXT, prompt=["a", "b", "c"], guided_choice=["yes", "no"])
    assert (status, watcher.num_compiles) == (200, 1)
    assert {choice["text"] for choice in reply["choices"]} <= {"yes", "no"}
    await cluster.idle()
