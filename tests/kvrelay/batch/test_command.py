import asyncio
import json
import signal

import pytest
import trustme

from kvrelay.batch.runner import run_batch
from kvrelay.batch.sender import Server
from kvrelay_core.access import Guard
from kvrelay_core.errors import SetupError
from kvrelay_core.tls import Tls
from support.cluster import until


async def test_it_resumes_after_ctrl_c_and_after_a_kill(desk, processes):
    async def hang(request):
        await asyncio.Event().wait()

    desk.write(*"abcde")
    for held, stop, status in [("b", signal.SIGINT, 130), ("d", signal.SIGKILL, -9)]:
        desk.before = {held: hang}
        words = "batch", desk.source, desk.target, "--url", desk.url, "--concurrency=1"
        run = processes.start_other(processes.program, *words)
        await until(lambda held=held: held in desk.prompts)
        run.send_signal(stop)
        assert await asyncio.to_thread(run.wait) == status
        if stop == signal.SIGINT:
            assert "1/5" in run.log()
            assert run.log().strip().splitlines()[-1].startswith("Interrupted: 1 of 5 are answered")
    desk.before = {}
    assert await desk.run(concurrency=1) == 0
    assert (desk.answers(), desk.prompts) == ([(name, name) for name in "abcde"], list("abbcdde"))


async def test_a_router_behind_tls_and_a_key_answers_on_each_route(cluster, templated, processes, tmp_path):
    authority, pem, ca = trustme.CA(), tmp_path / "server.pem", tmp_path / "ca.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.cert_pem.write_to_path(ca)
    cluster.folder = templated["qwen_json"]
    pod = await cluster.pod("decode")
    router = await cluster.router(pod, guard=Guard(["key"], Tls(pem, pem)), max_requests=2)
    messages = [{"role": "user", "content": "Hello"}]
    bodies = [
        ("/v1/chat/completions", {"messages": messages, "max_tokens": 3, "stream": True}),
        ("/v1/completions", {"prompt": "Hello", "max_tokens": 3}),
        ("/v1/responses", {"input": "Hello", "max_output_tokens": 3}),
        ("/v1/messages", {"messages": messages, "max_tokens": 3}),
        ("/v1/completions", {"prompt": "Hello", "temperature": -1}),
        ("/v1/messages", {"messages": messages, "max_tokens": 3, "model": "other"}),
    ]
    lines = [{"custom_id": str(name), "url": url, "body": body} for name, (url, body) in enumerate(bodies)]
    source, target = tmp_path / "in", tmp_path / "out"
    source.write_text("\n".join(map(json.dumps, lines)))

    url = f"https://{router.addresses.http}"
    for key, trusted, words in [("key", None, "not trusted"), ("wrong", ca, "key is missing or wrong")]:
        with pytest.raises(SetupError, match=words):
            await asyncio.to_thread(run_batch, source, target, Server(url, key, trusted, 60, 0), 1)
    options = f"--url={router.addresses.http}", "--api-key=key,next", f"--tls-ca={ca}", "--concurrency=3"
    done = await asyncio.to_thread(processes.run, "batch", source, target, *options)
    assert (done.returncode, done.stdout) == (1, "")
    assert "line 5 (4): HTTP 400: temperature" in done.stderr
    assert done.stderr.endswith(f"4 answered and 2 failed, in {target}.\n")

    results = [json.loads(line) for line in target.read_text().splitlines()]
    responses = [each["response"] for each in results]
    assert [each["status_code"] for each in responses] == [200, 200, 200, 200, 400, 404]
    kinds = [each["body"].get("object") or each["body"]["type"] for each in responses[:4]]
    assert kinds == ["chat.completion", "text_completion", "response", "message"]
    assert all(each["request_id"] for each in responses)
    assert (results[4]["error"]["param"], results[5]["error"]["code"]) == ("temperature", "not_found_error")
