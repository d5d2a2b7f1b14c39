"""Gives each grammar a process, and waits for its late answers so that the engine need not."""

import asyncio
from dataclasses import replace
from functools import partial
from typing import Any

from kvrelay_core.checkpoint import Checkpoint
from kvrelay_core.grammar_processes.pool import GrammarPool
from kvrelay_core.request import SamplingParams
from pod_engine.sampling.grammar import SUBJECT
from pod_engine.sampling.grammar_host import Constraint, GrammarHost
from pod_engine.sampling.remote_grammar import RemoteGrammar
from pod_engine.serving.pod import Pod


def new_pool(checkpoint: Checkpoint) -> GrammarPool:
    # Only paths are left, which are small enough to send without a wait.
    files = replace(
        checkpoint, config={}, gguf=None, chat_template=None, tokenizer=checkpoint.tokenizer_files.path
    )
    return GrammarPool(partial(GrammarHost.of, files, checkpoint.vocab_size))


class OpenGrammar:
    """Starts to compile at once, and keeps its process until `close`."""

    def __init__(self, pod: Pod, pool: GrammarPool, constraint: Constraint) -> None:
        self.constraint = constraint
        self.num_users = 0
        self._pod = pod
        self._compiled = asyncio.Future[RemoteGrammar]()
        self._task = asyncio.create_task(self._run(pool))

    @property
    def has_failed(self) -> bool:
        return self._task.done() or (self._compiled.done() and self._compiled.result().failure is not None)

    async def compiled(self) -> RemoteGrammar:
        outcomes: list[asyncio.Future[Any]] = [self._compiled, self._task]
        await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
        if self._task.done():
            self._task.result()  # it ends early only with an error
        return self._compiled.result()

    def close(self) -> None:
        """Its jobs have been released, but the engine may use the process until it has heard so."""
        if self._compiled.done():
            self._pod.after_commands(self._task.cancel)
        else:
            self._task.cancel()

    async def _run(self, pool: GrammarPool) -> None:
        compile_it, is_late = partial(GrammarHost.compile, constraint=self.constraint), asyncio.Event()
        async with pool.start(SUBJECT, len(self.constraint.grammar), compile_it) as process:
            grammar = RemoteGrammar(process, partial(self._pod.call_on_loop, is_late.set))
            self._compiled.set_result(grammar)
            while await is_late.wait():
                is_late.clear()
                await pool.finish(process)
                if self.num_users:  # or the engine would touch a process that is about to be given back
                    self._pod.wake(grammar)


class Grammars:
    """Requests with the very same grammar share a compile and a process."""

    def __init__(self, pod: Pod, pool: GrammarPool) -> None:
        self._pod = pod
        self._pool = pool
        self._open: dict[Constraint, OpenGrammar] = {}

    def acquire(self, params: SamplingParams) -> OpenGrammar:
        constraint = Constraint(params.grammar, params.stop_token_ids, params.min_tokens)
        grammar = self._open.get(constraint)
        if not grammar or grammar.has_failed:
            grammar = self._open[constraint] = OpenGrammar(self._pod, self._pool, constraint)
        grammar.num_users += 1
        return grammar

    def release(self, grammar: OpenGrammar) -> None:
        grammar.num_users -= 1
        if not grammar.num_users:
            grammar.close()
            if self._open.get(grammar.constraint) is grammar:
                del self._open[grammar.constraint]
