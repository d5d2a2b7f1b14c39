import asyncio
import json

import pytest
from aiohttp import web

from kvrelay.batch.runner import run_batch
from kvrelay.batch.sender import Server
from kvrelay_core import http


class Desk:
    """A server that answers a prompt with itself, and two files to run against it."""

    def __init__(self, folder):
        self.source, self.target = folder / "in.jsonl", folder / "out.jsonl"
        self.url = None
        self.prompts = []  # of every try, as they came
        self.before = {}  # by prompt: an async function of the request, which may give another reply

    @staticmethod
    def line(name, **fields):
        request = {"custom_id": name, "method": "POST", "url": "/v1/completions", "body": {"prompt": name}}
        return json.dumps(request | fields, ensure_ascii=False)

    def write(self, *names):
        self.source.write_text("".join(f"{self.line(name)}\n" for name in names))

    def results(self):
        return [json.loads(line) for line in self.target.read_text().splitlines()]

    def answers(self):
        return [(each["custom_id"], each["response"]["body"].get("prompt")) for each in self.results()]

    async def run(self, concurrency=4, timeout_s=60, retry_s=0):
        server = Server(self.url, None, None, timeout_s, retry_s)
        return await asyncio.to_thread(run_batch, self.source, self.target, server, concurrency)

    async def answer(self, request):
        body = await request.json()
        self.prompts.append(body["prompt"])
        other = await self.before[body["prompt"]](request) if body["prompt"] in self.before else None
        return web.json_response(body) if other is None else other


@pytest.fixture
async def desk(tmp_path):
    desk, app = Desk(tmp_path), web.Application()
    app.add_routes([web.get("/v1/models", http.say_ok), web.post("/v1/completions", desk.answer)])
    async with http.listen(app, "127.0.0.1", 0) as desk.url:
        yield desk
