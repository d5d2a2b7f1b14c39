"""Grammars' processes for tests: shared real ones, and one that is played on the test's own thread."""

from types import SimpleNamespace

import numpy as np

from decode_service.grammars import new_pool
from pod_engine.sampling.grammar_host import Constraint, GrammarHost
from router_service.chat.grammar_check import Checker

_pools = {}


def pool_for(checkpoint):
    """The pods of all tests share one for each model. It starts no process until a grammar comes."""
    if checkpoint.path not in _pools:
        _pools[checkpoint.path] = new_pool(checkpoint)
    return _pools[checkpoint.path]


def allowed_next(matcher, stop_id):
    bits = np.frombuffer(matcher.mask([], [stop_id], may_stop=True), np.uint8)
    return np.unpackbits(bits, bitorder="little").view(np.bool_)


class InlineProcess:
    """`is_late()` is asked at each wait. If it says yes, the replies don't come then."""

    error, cost_s = None, 0.0

    def __init__(self, matcher, params, is_late):
        self.host = GrammarHost(SimpleNamespace(compile=lambda _: matcher))
        self.host.compile(Constraint("given", params.stop_token_ids, params.min_tokens))
        self.is_late, self.has_finished = is_late, False

    def send(self, *calls):
        self.replies, self.has_finished = [call(self.host) for call in calls], False

    def wait(self, num_replies, deadline):
        return self.has_finished or not self.is_late()


class AllowAll:
    """In place of a grammar."""

    error = None

    def __init__(self, vocab_size):
        self.copy, self.advance, self.improve_drafts = lambda: self, lambda token_id: None, list
        self.mask = lambda *_, **__: b"\xff" * (vocab_size // 8 + 1)


def checked(request):
    """The request as a router sends it on, but checked in this process."""
    return request.with_format(Checker().check(request.reply_format.body).applied_to(request.reply_format))
