"""Real routers, servicers, transfers, schedulers and caches on the simulated network. No weights."""

import asyncio
import contextlib
import gc
import random
from types import SimpleNamespace

import torch

from decode_service.request import Shared
from decode_service.servicer import DecodeServicer
from kvrelay_core.api import TokenLogprobs
from kvrelay_core.completion import join_deltas
from kvrelay_core.report import Identity
from kvrelay_core.request import SamplingParams
from kvrelay_core.settings import RouterSettings
from kvrelay_kernels.device import Device
from kvtransfer.inline import InlineTransport
from kvtransfer.receiver import Channels
from kvtransfer.shard import Shard, Shards
from pod_engine.cache.spec import StateField
from pod_engine.execution.stores import StateStore
from pod_engine.models.side_input import SideInput
from pod_engine.ranks.cache_sharding import CacheSharding, Section
from pod_engine.serving.pod import Pod
from pod_engine.serving.server import PodServicer
from prefill_service.servicer import PrefillServicer
from router_service.chat.reply_format import ReplyFormat
from router_service.request.answer import Answer
from router_service.request.origin import Origin
from router_service.request.served_model import Request
from router_service.router import Router
from support.engine import Driver, assert_only_snapshots_hold_states, fake_answer, scripted_drafting
from support.sim_network import Network, VirtualLoop

LETTERS = "abc"  # the stand-in's three tokens


def simulate(scenario, *arguments):
    """An error in any task or callback fails it, and so does an hour with no end."""
    errors = []

    async def main():
        asyncio.get_running_loop().set_exception_handler(lambda _, context: errors.append(context))
        async with asyncio.timeout(3600), asyncio.TaskGroup() as tasks:
            result = await scenario(tasks, *arguments)
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                task.cancel()
        return result

    with contextlib.closing(VirtualLoop()) as loop:
        result = loop.run_until_complete(main())
        loop.run_until_complete(asyncio.sleep(10))
        loop.run_until_complete(loop.shutdown_asyncgens())
        gc.collect(1)
    assert not errors
    return result


class SimStore:
    in_pieces, sharding = False, CacheSharding([Section(0, 8)], 1)

    def __init__(self, pool):
        self._pool = pool

    def read(self, slots, spans):
        return torch.from_numpy(self._pool[slots])

    def write(self, slots, spans, data):
        assert (self._pool[slots] == -1).all(), "a transfer would overwrite a live page"
        self._pool[slots] = data.view(torch.int64).numpy()


class SimPod:
    def __init__(self, world, role, address):
        drafting = scripted_drafting(lambda prompt: fake_answer(prompt, 20)) if world.drafts else None
        self.driver = Driver.fake(
            world.pool_tokens, world.page_size, "page", world.rows, world.num_states, drafting, world.windows
        )
        self.role, self.address, self._world = role, address, world
        runner, identity = (
            self.driver.runner,
            Identity("config", "int64", "none", world.page_size, "", "", ""),
        )
        context = SimpleNamespace(side_input=SideInput(), device=Device())
        model = SimpleNamespace(
            scheduler=self.driver.scheduler,
            runner=SimpleNamespace(context=context, forward=runner, run=self._forward),
            identity=identity,
            max_tokens=999 if all(world.windows) else world.pool_tokens,
            vocab_size=len(LETTERS),
            shares_cores=False,
            **dict.fromkeys(("checkpoint", "warm_up_rows", "stall_limits")),
        )
        stores = [SimStore(pool) for pool in runner.pools]
        if world.num_states:
            stores.append(StateStore(torch.from_numpy(runner.states)[:, None], [StateField(0, 1, 0)], 0, 1))
        transport = InlineTransport(Shards(Shard(stores, Device())))
        self.pod = pod = Pod(role, model)
        # Real time has no place here, so the pod measures the time that the world gives each step.
        self._step_ms, self._record = 0.0, pod.engine._cost.record
        pod.engine._cost.record = lambda _, *counts: self._record(self._step_ms, *counts)
        pod.thread, self._has_commands, send = self, asyncio.Event(), pod.engine.send
        pod.engine.send = lambda command: (send(command), self._has_commands.set())
        self._task = world.tasks.create_task(pod.run())
        world.network.hosts[address] = {"Watch": PodServicer(pod).Watch}
        if role == "prefill":
            world.network.hosts[address]["Lease"] = PrefillServicer(pod, transport).Lease
        else:
            shared = Shared(pod, transport, Channels(world.network.dialer(address)), grammars=None)
            world.network.hosts[address]["Serve"] = DecodeServicer(shared).Serve

    async def run(self):
        """In place of the engine's thread."""
        while self.pod.engine.apply_commands(wait=False):
            self._has_commands.clear()
            await (
                asyncio.sleep(self._step_ms / 1000) if self.pod.engine.step() else self._has_commands.wait()
            )

    def kill(self, notice_s):
        self._task.cancel()
        del self._world.network.hosts[self.address]
        self._world.network.cut(self.address, notice_s)

    def compute(self, plan):
        """How many ms the step takes, and its results."""
        return 10, self.driver.runner.run(plan)

    def _forward(self, plan):
        self._step_ms, results = self.compute(plan)
        for result in results:
            result.scores = tuple(
                TokenLogprobs(token_id=at, logprob=0.0, top_token_ids=(), top_logprobs=())
                for at in result.scores
            )
        return results


class World:
    pod_type, rows = SimPod, 6

    def __init__(
        self,
        tasks,
        seed,
        *,
        pool_tokens=96,
        page_size=4,
        num_states=0,
        windows=(None,),
        drafts=False,
        damage_chance=0,
    ):
        self.tasks, self.random = tasks, random.Random(seed)
        self.pool_tokens, self.page_size, self.num_states, self.drafts = (
            pool_tokens,
            page_size,
            num_states,
            drafts,
        )
        self.windows = windows
        self.network = Network(self.random, damage_chance)
        self.pods, self.routers = {}, {}

    def start_pod(self, role, address):
        self.pods[address] = self.pod_type(self, role, address)

    async def start_router(self, name, **settings):
        model = SimpleNamespace(checkpoint=SimpleNamespace(config_hash="config"))
        router, started = (
            Router(model, RouterSettings(**settings), self.network.dialer(name)),
            asyncio.Event(),
        )

        async def run():
            async with asyncio.TaskGroup() as tasks:
                await router.fleet.connect([(pod.role, pod.address) for pod in self.pods.values()], tasks)
                started.set()

        router.task, self.routers[name] = self.tasks.create_task(run()), router
        await started.wait()
        return router

    async def ask(self, router, prompt, *, stop=(), read_s=0.0, **params):
        """Returns the completion, once it has been checked against the stand-in's own answer."""
        request, deltas = Request(tuple(prompt), SamplingParams(**params), stop, ReplyFormat()), []
        answer = Answer(router.registry.mint_request_id(), request, lambda token: LETTERS[token].encode())
        async with contextlib.aclosing(router.generate(answer, Origin("grpc"))) as stream:
            async for delta in stream:
                deltas.append(delta)
                await asyncio.sleep(read_s)
        done, lengths = join_deltas(deltas), []
        assert len(done.choices) == request.params.n
        for index, choice in enumerate(done.choices):
            expected = fake_answer(prompt, request.params.max_tokens, index)
            text = "".join(LETTERS[token] for token in expected)
            text, matched, _ = text.partition(stop[0]) if stop else (text, "", "")
            lengths.append(len(text + matched))
            assert (list(choice.token_ids), choice.text) == (expected[: lengths[-1]], text)
        scored = range(len(prompt) - 1) if params.get("prompt_logprobs") is not None else ()
        assert [entry.token_id for entry in done.prompt_logprobs] == list(scored)
        assert done.usage.completion_tokens == sum(lengths)
        assert done.usage.cached_tokens < len(prompt)
        return done

    async def assert_settles(self):
        await asyncio.sleep(20)
        for pod in self.pods.values():
            load = pod.driver.scheduler.load()
            assert (load.running, load.waiting, load.pages.held, pod.pod._listeners) == (0, 0, 0, {})
            assert not pod.pod.meters.jobs._open
            assert_only_snapshots_hold_states(pod.driver.scheduler.cache)
        for router in self.routers.values():
            assert (router.chunk_policies._prompts, router.dispatcher._suspects_turn.locked()) == ({}, False)
            for view in router.registry.pods:
                assert (view.ready, view.assignments, view.num_sequences, view.backlog_tokens) == (
                    True,
                    {},
                    0,
                    0,
                )
                assert not view._coming
                assert view.cached == self.pods[view.address].pod._cached
