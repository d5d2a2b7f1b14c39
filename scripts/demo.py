"""`make demo`: starts a router and two pods, streams one answer through them, and stops them."""

import re
import subprocess
import sys
import threading
from collections.abc import Iterable

from kvrelay import Client, Sampling
from kvrelay_core.checkpoint import open_checkpoint
from kvrelay_core.errors import SetupError

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = (
    "I keep a small vegetable garden behind my house, with tomatoes, beans, lettuce and a few herbs. "
    "The summers here are hot and dry, the soil is sandy, and I can only water in the evening after work. "
    "Last year half of the plants wilted by August. Give me three short tips to help them this year."
)


def ask(address: str) -> None:
    print(f"\n> {QUESTION}\n")
    with Client(address) as client:
        for delta in client.stream(
            [{"role": "user", "content": QUESTION}], Sampling(temperature=0, max_tokens=300)
        ):
            print(delta.text, end="", flush=True)
    trace = delta.trace
    if trace is None or trace.placement != "remote":
        sys.exit(f"\nThe prompt did not go through the prefill pod: {trace}")
    print(
        f"\n\nThe prefill pod {trace.prefill_pod} computed the prompt, and sent the KV pages of "
        f"{trace.transferred_tokens} tokens to the decode pod {trace.decode_pod}, which wrote the answer."
    )


def echo(lines: Iterable[str], until: str | None = None) -> str | None:
    """Pass the server's log on. Return the first group of the first line that matches `until`."""
    for line in lines:
        if "request_id=" not in line:  # those would break into the answer
            print(line, end="", file=sys.stderr)
        if until and (match := re.search(until, line)):
            return match[1]
    return None


def main() -> None:
    try:
        open_checkpoint(MODEL, weights=True)  # here, where a progress bar has the terminal
    except SetupError as error:
        sys.exit(str(error))
    command = [sys.executable, "-m", "kvrelay", "serve", MODEL, "--port=0", "--http-port=0"]
    command.append("--local-prefill-tokens=0")  # so that the prompt goes through the prefill pod
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr
            address = echo(server.stderr, until=r"gRPC on (\S+),")
            if address is None:
                sys.exit(1)
            threading.Thread(target=echo, args=[server.stderr], daemon=True).start()
            ask(address)
        finally:
            server.terminate()
            server.wait()
    print(f"\nTo keep a server running: .venv/bin/kvrelay serve {MODEL}")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
