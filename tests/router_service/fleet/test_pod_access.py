"""What keeps strangers from the pods, and tenants from each other."""

import asyncio
from dataclasses import replace

import grpc
import pytest
from smg_grpc_proto.generated import vllm_engine_pb2, vllm_engine_pb2_grpc

from kvrelay import Sampling
from support.chats import TEXT
from support.checkpoints import random_prompt
from support.cluster import until

SHORT = Sampling(max_tokens=2, ignore_eos=True)


async def test_routers_and_transfers_need_the_pods_secret(cluster, caplog):
    prefill, decode = await cluster.pod("prefill", secret="ours"), await cluster.pod("decode", secret="ours")
    router = await cluster.router(prefill, decode, secret="ours")
    assert (await router.client.generate(random_prompt(99), SHORT)).trace.placement == "remote"
    (status,) = (await (await cluster.router(decode, secret="theirs")).get("/status"))[1]["pods"]
    assert (status["ready"], "another --pod-secret" in status["error"]) == (False, True)

    lax = await cluster.router(prefill, await cluster.pod("decode"), secret="ours")
    assert (await lax.client.generate(random_prompt(99), SHORT)).trace.placement == "local"
    assert "failed: UNAUTHENTICATED" in caplog.text


async def test_no_client_can_name_a_peer(cluster):
    prefill, router = await cluster.pod("prefill"), await cluster.router(await cluster.pod("decode"))
    peer = {"remote_host": "127.0.0.1", "remote_port": prefill.port}
    status, _ = await router.post(TEXT, prompt=random_prompt(200), max_tokens=1, kv_transfer_params=peer)
    assert (status, prefill.forwards) == (200, [])
    async with grpc.aio.insecure_channel(router.addresses.grpc) as channel:
        request = vllm_engine_pb2.GenerateRequest(text="a", kv_transfer_params=peer)
        with pytest.raises(grpc.RpcError, match="kv_transfer_params is not supported"):
            await vllm_engine_pb2_grpc.VllmEngineStub(channel).Generate(request).read()


async def test_a_salt_keeps_prefixes_apart_on_both_pods_and_after_a_failover(cluster):
    prefill, first, second = [await cluster.pod(role) for role in ("prefill", "decode", "decode")]
    router, prompt = await cluster.router(prefill, first, second), random_prompt(200)

    async def hits(salt):
        return (await router.client.generate(prompt, replace(SHORT, cache_salt=salt))).usage.cached_tokens

    first.hold_at(1)
    moved = asyncio.create_task(router.client.generate(prompt, replace(SHORT, cache_salt="a", max_tokens=9)))
    await until(lambda: first.is_held)
    await first.stop()
    assert (await moved).trace.migrations == 1
    assert [await hits(salt) for salt in (None, "b", "a")] == [0, 0, 192]


async def test_a_client_may_ping_as_often_as_it_likes(cluster):
    """gRPC's default is to hang up on the third ping that no data follows. These are bare HTTP/2 frames."""
    router = await cluster.router(await cluster.pod("decode"))
    reader, writer = await asyncio.open_connection(*router.addresses.grpc.split(":"))
    settings, ping, goaway = 4, 6, 7

    def frame(kind, payload):
        return len(payload).to_bytes(3) + bytes([kind]) + bytes(5) + payload

    writer.write(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(settings, b""))
    for number in range(20):
        writer.write(frame(ping, number.to_bytes(8)))
        while True:
            head = await reader.readexactly(9)
            payload = await reader.readexactly(int.from_bytes(head[:3]))
            assert head[3] != goaway, payload
            if (head[3], payload) == (ping, number.to_bytes(8)):
                break
    writer.close()
