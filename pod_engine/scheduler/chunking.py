"""Shares one forward's prefill budget among the sequences that want a chunk."""

from pod_engine.scheduler.plan import Span
from pod_engine.scheduler.sequence import Sequence

# A forward with no decode row skips most of its last layer. From this many tokens on, that saves more
# than the step that the decode row then needs to itself.
_WORTH_OWN_FORWARD = 512


def cut_chunks(queue: list[Sequence], *, contended: bool, page_size: int, max_tokens: int) -> list[Span]:
    """Serve `queue` in order. The budget is the smallest chunk size among those that take part."""
    spans, budget, used = [], max_tokens, 0
    pages_under_way: set[bytes] = set()
    for sequence in queue:
        policy = sequence.policy.current
        own_budget = min(budget, (policy.contended_size if contended else policy.size) or max_tokens)
        num_tokens = min(sequence.num_prefill_left, own_budget - used)
        if num_tokens <= 0:
            continue
        page = sequence.num_computed // page_size
        if (page + 1) * page_size <= sequence.num_readable:
            if sequence.hashes[page] in pages_under_way:
                continue  # it will find that page in the cache after this forward
            pages_under_way.add(sequence.hashes[page])
        # A layer with a window holds pages for a chunk at a time, and may have fewer in a crowded pool.
        wanted = min(sequence.num_computed + num_tokens + 1, sequence.num_slots_needed)
        room = sequence.allocation.make_room(wanted) - sequence.num_computed
        num_tokens = min(num_tokens, room)
        budget, used = own_budget, used + num_tokens
        decodes = (
            num_tokens < room
            and _can_decode(sequence, num_tokens)
            and (contended or num_tokens < _WORTH_OWN_FORWARD)
        )
        spans.append(Span(sequence, sequence.num_computed, num_tokens, decodes))
    return spans


def _can_decode(sequence: Sequence, num_tokens: int) -> bool:
    """A last chunk takes the decode row along, which saves a step, unless other choices must fork first."""
    forks = sequence.job.params.n > 1 and not sequence.prompt_done
    generates = sequence.job.kind != "export" and sequence.num_tokens_left > 0
    return num_tokens == sequence.num_prefill_left and generates and not forks
