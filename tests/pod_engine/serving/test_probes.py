import asyncio

from aiohttp.test_utils import TestClient, TestServer

from pod_engine.serving.pod import Pod
from pod_engine.serving.server import http_app
from support.engine import load


async def test_a_pod_is_alive_throughout_and_ready_only_between_its_start_and_its_drain(tiny):
    pod, listening = Pod("decode", load(tiny)), asyncio.Event()
    async with TestClient(TestServer(http_app(pod, listening))) as client:

        async def probe():
            alive, ready = await client.get("/health"), await client.get("/ready")
            return alive.status, ready.status, (await ready.json())["status"]

        assert await probe() == (200, 503, "starting")
        listening.set()
        assert await probe() == (200, 200, "ok")
        await pod.drain()
        assert await probe() == (200, 503, "draining")
