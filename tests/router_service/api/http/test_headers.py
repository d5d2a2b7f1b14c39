import logging

import aiohttp

from kvrelay_core.access import Guard, bearer
from support.chats import CHAT, HELLO

PAGE = "https://app.example"


async def ask(router, method, path, headers=(), **options):
    url = f"http://{router.addresses.http}{path}"
    async with aiohttp.request(method, url, headers=dict(headers), **options) as response:
        await response.read()
        return response


async def test_every_reply_has_an_id_of_its_own_and_a_503_says_when_to_retry(cluster, caplog):
    caplog.set_level(logging.INFO, "router_service")
    router, key = await cluster.router(guard=Guard(["key"]), failover_seconds=0.01), bearer("key")
    replies = [
        await ask(router, "GET", "/healthz"),
        await ask(router, "GET", "/v1/models"),
        await ask(router, "GET", "/nowhere", key),
        await ask(router, "POST", CHAT, key, json={}),
        await ask(router, "GET", "/readyz"),
        await ask(router, "POST", CHAT, key, json={"messages": HELLO}),
        await ask(router, "POST", "/v1/messages", key, json={"messages": HELLO, "stream": True}),
    ]
    assert [each.status for each in replies] == [200, 401, 404, 400, 503, 503, 503]
    assert ["Retry-After" in each.headers for each in replies] == [each.status == 503 for each in replies]
    ids = [each.headers["X-Request-Id"] for each in replies]
    assert len(set(ids)) == len(ids)
    assert {ids[3], ids[5]} <= {getattr(each, "fields", {}).get("request_id") for each in caplog.records}


async def test_only_a_listed_origin_passes_a_preflight_and_may_read_replies(cluster):
    async def preflight(router, origin):
        asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key"}
        reply = await ask(router, "OPTIONS", "/v1/messages", {"Origin": origin, **asked})
        return reply.status, reply.headers.get("Access-Control-Allow-Origin")

    listed = await cluster.router(guard=Guard(["key"]), cors_origins=[PAGE])
    assert await preflight(listed, PAGE) == (200, PAGE)
    assert await preflight(listed, f"{PAGE}.evil") == (403, None)
    assert await preflight(await cluster.router(cors_origins=["*"]), PAGE) == (200, PAGE)
    assert await preflight(await cluster.router(), PAGE) == (405, None)
    refusal = await ask(listed, "POST", CHAT, {"Origin": PAGE})
    assert (refusal.status, refusal.headers["Access-Control-Allow-Origin"]) == (401, PAGE)
    assert "Access-Control-Allow-Credentials" not in refusal.headers
