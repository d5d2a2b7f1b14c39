"""Gives each request's grammar a process, and waits for its late answers so that the engine need not."""

import asyncio
from dataclasses import replace
from functools import partial

from kvrelay_core.grammar_processes.pool import GrammarPool
from kvrelay_core.request import SamplingParams
from pod_engine.sampling.grammar import SUBJECT
from pod_engine.sampling.grammar_host import Constraint, GrammarHost
from pod_engine.sampling.remote_grammar import RemoteGrammar
from pod_engine.serving.pod import Pod


class OpenGrammar:
    """Starts to compile at once, and keeps its process until `close`."""

    def __init__(self, pod: Pod, pool: GrammarPool, batch_id: str, constraint: Constraint) -> None:
        self.key = (batch_id, constraint)
        self.num_users = 0
        self._pod = pod
        self._compiled = asyncio.Future[RemoteGrammar]()
        self._task = asyncio.create_task(self._run(pool, constraint))

    async def compiled(self) -> RemoteGrammar:
        await asyncio.wait([self._compiled, self._task], return_when=asyncio.FIRST_COMPLETED)
        if self._task.done():
            self._task.result()  # it ends early only with an error
        return self._compiled.result()

    def close(self) -> None:
        """Its jobs have been released, but the engine may use the process until it has heard so."""
        if self._compiled.done():
            self._pod.after_commands(self._task.cancel)
        else:
            self._task.cancel()

    async def _run(self, pool: GrammarPool, constraint: Constraint) -> None:
        compile_it, is_late = partial(GrammarHost.compile, constraint=constraint), asyncio.Event()
        async with pool.start(SUBJECT, len(constraint.grammar), compile_it) as process:
            grammar = RemoteGrammar(process, partial(self._pod.call_on_loop, is_late.set))
            self._compiled.set_result(grammar)
            while await is_late.wait():
                is_late.clear()
                await pool.finish(process)
                if self.num_users:  # or the engine would touch a process that is about to be given back
                    self._pod.wake(grammar)


class Grammars:
    """The prompts of one client request share a compile and a process."""

    def __init__(self, pod: Pod) -> None:
        self._pod = pod
        files = replace(pod.checkpoint, config={})  # small enough to send without a wait
        self._pool = GrammarPool(partial(GrammarHost.of, files, pod.checkpoint.vocab_size))
        self._open: dict[tuple[str, Constraint], OpenGrammar] = {}

    def acquire(self, batch_id: str, params: SamplingParams) -> OpenGrammar:
        key = (batch_id, Constraint(params.grammar, params.stop_token_ids, params.min_tokens))
        if key not in self._open:
            self._open[key] = OpenGrammar(self._pod, self._pool, *key)
        grammar = self._open[key]
        grammar.num_users += 1
        return grammar

    def release(self, grammar: OpenGrammar) -> None:
        grammar.num_users -= 1
        if not grammar.num_users:
            self._open.pop(grammar.key).close()
