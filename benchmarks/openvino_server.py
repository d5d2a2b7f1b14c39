"""Puts OpenVINO GenAI's continuous batching behind as much of OpenAI's API as `kvrelay bench` uses.

It runs in the environment that openvino.py makes. It sends a space for each token, and so spares OpenVINO the
cost of turning tokens into text.
"""

import argparse
import asyncio
import itertools
import json

import openvino_genai as genai
from aiohttp import web


class Server:
    def __init__(self, model: str, threads: int, precision: str) -> None:
        scheduling = genai.SchedulerConfig()
        scheduling.cache_size, scheduling.max_num_batched_tokens = 1, 2048  # the first is in GB
        properties = {"INFERENCE_NUM_THREADS": threads} | (
            {} if precision == "auto" else {"INFERENCE_PRECISION_HINT": precision}
        )
        self._pipeline = genai.ContinuousBatchingPipeline(model, scheduling, "CPU", properties)
        self._request_ids = itertools.count()

    async def complete(self, request: web.Request) -> web.StreamResponse:
        body = await request.json()
        prompt, count = self._pipeline.get_tokenizer().encode(body["prompt"]).input_ids, body["max_tokens"]
        config = genai.GenerationConfig(max_new_tokens=count, ignore_eos=True)
        handle = self._pipeline.add_request(next(self._request_ids), prompt, config)
        await (response := web.StreamResponse()).prepare(request)

        async def send(event: object) -> None:
            await response.write(f"data: {json.dumps(event)}\n\n".encode())

        for index in range(count):
            await asyncio.sleep(0)  # the other requests send their tokens, and new ones join
            while not handle.can_read():
                self._pipeline.step()
            (output,) = handle.read().values()
            if len(output.generated_ids) != 1:
                raise RuntimeError(f"a step gave {len(output.generated_ids)} tokens")
            await send(
                {"choices": [{"text": " ", "finish_reason": "length" if index == count - 1 else None}]}
            )
        await send({"usage": {"prompt_tokens": prompt.shape[1], "completion_tokens": count}})
        return response

    async def models(self, request: web.Request) -> web.Response:
        return web.json_response({"data": [{"id": "openvino"}]})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "--precision", "--host"):
        parser.add_argument(name)
    for name in ("--threads", "--port"):
        parser.add_argument(name, type=int)
    args, app = parser.parse_args(), web.Application()
    server = Server(args.model, args.threads, args.precision)
    app.router.add_post("/v1/completions", server.complete)
    for path in ("/v1/models", "/health"):
        app.router.add_get(path, server.models)
    web.run_app(app, host=args.host, port=args.port)


if __name__ == "__main__":
    main()
