"""Real pods and routers on loopback sockets, inside the test's process so that it can hold them up."""

import asyncio
import contextlib
import json
import threading
from functools import partial

import aiohttp

from decode_service import servicer as decode
from kvrelay import AsyncClient
from kvrelay_core import rpc
from kvrelay_core.access import Guard
from kvrelay_core.checkpoint import open_checkpoint
from kvrelay_core.settings import RouterSettings
from kvrelay_core.wire import from_proto
from kvrelay_protos.v1 import pod_pb2_grpc
from kvtransfer.messages import Frame
from kvtransfer.opening import open_transport
from kvtransfer.tiers.opening import open_tiers
from pod_engine.execution.engine_thread import StallLimits
from pod_engine.serving.pod import Pod
from pod_engine.serving.server import serve_pod
from prefill_service.servicer import PrefillServicer
from router_service.request.served_model import ServedModel
from router_service.router import Router
from router_service.server import listen
from support.engine import assert_only_snapshots_hold_states, load, pod_settings
from support.grammars import pool_for
from support.metrics import Metrics
from support.ranks import threaded_ranks

DEADLINE_S = 60


async def until(condition):
    async with asyncio.timeout(DEADLINE_S):
        while not condition():  # noqa: ASYNC110 (the state is another thread's, and has no event)
            await asyncio.sleep(0.002)


class RunningPod:
    def __init__(self, role, model, settings, ranks):
        self.role, self._model, self._settings = role, model, settings
        self.pod = Pod(role, model)
        self.transport = open_transport(role, settings, model.stores, self.pod.context.device, ranks)
        self.pod.thread.stall_limits = StallLimits(looks=999)  # a test may hold the engine
        self.scheduler, self.cache = model.scheduler, model.scheduler.cache
        self.forwards = []  # the prefill tokens of each that had any
        self.tamper = None  # an async function from a frame to the frames to send instead
        self.may_crash = False
        self.reseals = True  # so that what `tamper` does gets past the checksum
        self.before_step = lambda plan: None  # on the engine's thread
        self.is_held = False
        self._limit, self._gate = None, threading.Event()
        self._changed = threading.Condition()
        run = model.runner.run

        def run_when_allowed(plan):
            self.before_step(plan)
            if plan.num_prefill:
                with self._changed:
                    while self._limit is not None and len(self.forwards) >= self._limit:
                        self.is_held = True
                        self._changed.wait()
                self.forwards.append(plan.num_prefill)
            return run(plan)

        model.runner.run = run_when_allowed

    def allow(self, num_forwards):
        """Hold the engine inside its next prefill forward after so many in all. None lets it run."""
        with self._changed:
            self._limit, self.is_held = num_forwards, False
            self._changed.notify()

    def hold_at(self, num_generated):
        """Hold the engine before any step for a choice with so many tokens. Set the result to let it go."""
        gate, self.is_held = threading.Event(), False

        def hold(plan):
            if any(span.sequence.num_generated >= num_generated for span in plan.spans):
                self.is_held = True
                gate.wait()

        self.before_step, self._gate = hold, gate
        return gate

    async def start(self, host, port, secret, tls=None):
        address = asyncio.Future()
        open_tiers(self.pod, self._model, self._settings, self.transport, rpc.Dialer(secret, tls))
        add_service = (
            partial(
                decode.add_service,
                transport=self.transport,
                dialer=rpc.Dialer(secret, tls),
                pool=pool_for(self.pod.checkpoint),
            )
            if self.role == "decode"
            else self._add_prefill_service
        )
        self._task = asyncio.create_task(
            serve_pod(self.pod, host, port, add_service, address.set_result, Guard.of_pod(secret, tls))
        )
        await until(lambda: address.done() or self._task.done())
        self.address = address.result() if address.done() else self._task.result()
        self.port = int(self.address.rpartition(":")[2])

    async def stop(self):
        self._task.cancel()
        self.pod.engine.stop()  # so that at most one more step runs
        self.allow(None)
        self._gate.set()
        await asyncio.wait([self._task])
        assert self._task.cancelled() or self.may_crash, self._task.exception()

    @property
    def stopped(self):
        return self._task.done()

    def _add_prefill_service(self, pod, server):
        running = self

        class TamperedContext:
            def __init__(self, context):
                self._context, self.abort = context, context.abort

            async def write(self, frame):
                if running.tamper:  # the decode pod would wait so long for a frame that is dropped
                    running.transport.loan_s = min(running.transport.loan_s, 2)
                for replacement in await running.tamper(frame) if running.tamper else [frame]:
                    if running.tamper and running.reseals:
                        replacement.checksum = from_proto(Frame, replacement).sealed().checksum
                    await self._context.write(replacement)

        class Servicer(PrefillServicer):
            async def Lease(self, messages, context):
                await super().Lease(messages, TamperedContext(context))

        pod_pb2_grpc.add_PrefillServicer_to_server(Servicer(pod, self.transport), server)
        return "kvrelay.internal.v1.Prefill"


class RunningRouter:
    def __init__(self, router, addresses):
        self.router = router
        self.addresses = addresses
        self.client = AsyncClient(addresses.grpc)

    def view(self, pod):
        (view,) = (view for view in self.router.registry.pods if view.address == pod.address)
        return view

    async def get(self, path):
        async with aiohttp.request("GET", f"http://{self.addresses.http}{path}") as response:
            return response.status, await response.json()

    async def post(self, path, **body):
        """The status, and the reply: an object, or the list of a stream's events."""
        async with aiohttp.request("POST", f"http://{self.addresses.http}{path}", json=body) as response:
            if response.content_type != "text/event-stream":
                return response.status, await response.json()
            *events, rest = (await response.text()).split("\n\n")
            if not events[0].startswith("event: "):
                assert events.pop() == "data: [DONE]"
            parsed = [json.loads(event.rpartition("\n")[2].removeprefix("data: ")) for event in events]
            names = [event.rpartition("\n")[0].removeprefix("event: ") for event in events]
            assert (names, rest) == ([each.get("type", "") for each in parsed], "")
            return response.status, parsed

    async def metrics(self):
        async with aiohttp.request("GET", f"http://{self.addresses.http}/metrics") as response:
            return Metrics(await response.text())


class Cluster(contextlib.AsyncExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.settings = {}  # for every pod
        self._pods, self._routers = [], []

    async def pod(self, role, *, host="127.0.0.1", port=0, folder=None, secret=None, tls=None, **settings):
        folder, settings = folder or self.folder, self.settings | settings
        ranks = self.enter_context(threaded_ranks(folder, own := pod_settings(**settings), role))
        pod = RunningPod(role, load(folder, ranks, **settings), own, ranks)
        await pod.start(host, port, secret, tls)
        self.push_async_callback(pod.stop)
        self._pods.append(pod)
        return pod

    async def router(self, *pods, folder=None, guard=None, secret=None, tls=None, **settings):
        model = ServedModel(open_checkpoint(str(folder or self.folder), weights=False))
        settings = {"local_prefill_tokens": 64} | settings  # placement by cost would depend on measured times
        settings.setdefault("return_routed_experts", self.settings.get("return_routed_experts", False))
        router, started = Router(model, RouterSettings(**settings), rpc.Dialer(secret, tls)), asyncio.Future()

        async def serve():
            async with (
                listen(router, "127.0.0.1", 0, 0, guard or Guard()) as addresses,
                asyncio.TaskGroup() as tasks,
            ):
                await router.fleet.connect([(pod.role, pod.address) for pod in pods], tasks)
                started.set_result(addresses)

        async def stop():
            await running.client.close()
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task

        task = asyncio.create_task(serve())
        running = RunningRouter(router, await started)
        running.stop = stop
        self.push_async_callback(stop)
        self._routers.append(router)
        return running

    async def pair(self, **settings):
        """A prefill pod, a decode pod and their router. Each takes the settings that are its own."""
        own = {name: settings.pop(name) for name in vars(RouterSettings()) if name in settings}
        prefill, decode = await self.pod("prefill", **settings), await self.pod("decode", **settings)
        return prefill, decode, await self.router(prefill, decode, **own)

    async def idle(self):
        """Wait until every page and every counter is back at its idle value."""

        def is_idle(load):
            busy = load.running or load.waiting or load.backlog_tokens or load.pages.held
            return not busy and load.pages.free + load.pages.cached == load.pages.total

        pods = [running.pod for running in self._pods if not running.stopped]
        views = [view for router in self._routers for view in router.registry.pods]
        await until(lambda: not any(view.assignments for view in views))
        await until(
            lambda: all(is_idle(pod.load) and not pod._listeners and not pod._job_ids for pod in pods)
        )
        await until(lambda: not any(router.admission.num_requests for router in self._routers))
        assert not any(
            router.chunk_policies._prompts or router.dispatcher._suspects_turn.locked()
            for router in self._routers
        )
        for running in self._pods:
            if not running.stopped:
                assert_only_snapshots_hold_states(running.cache)

    async def undisturbed(self, prompt, sampling):
        """The answer of a cold decode pod that has nothing else to do."""
        async with Cluster(self.folder) as other:
            other.settings = {name: self.settings[name] for name in self.settings.keys() - {"transfer"}}
            router = await other.router(await other.pod("decode", draft_tokens=0))
            return await router.client.generate(prompt, sampling)

    async def assert_undisturbed(self, answer, prompt, sampling):
        expected = await self.undisturbed(prompt, sampling)
        assert (answer.choices, answer.prompt_logprobs) == (expected.choices, expected.prompt_logprobs)
        await self.idle()
