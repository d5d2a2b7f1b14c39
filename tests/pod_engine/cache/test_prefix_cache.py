from hypothesis import given
from hypothesis import strategies as st

from pod_engine.cache.prefix_cache import PrefixCache


def hold(cache, path):
    """Lock a path, a letter for each page, inserting what is missing."""
    node = cache.root
    for depth in range(1, len(path) + 1):
        name = path[:depth].encode()
        node = cache.find(name) or cache.insert(node, name, start=name)
    cache.lock(node)
    return node


def test_the_least_recently_used_leaf_goes_first():
    cache = PrefixCache()
    for path in ("ab", "ac", "d", "ab"):
        cache.unlock(hold(cache, path))
    assert [node.hash for node in cache.evict(4)] == [b"ac", b"d", b"ab", b"a"]


@given(st.lists(st.one_of(st.text("ab", min_size=1, max_size=4), st.integers(-3, 3)), max_size=50))
def test_eviction_spares_locked_pages_leaves_no_orphan_and_is_announced(moves):
    cache, held, stored, announced = PrefixCache(), [], set(), set()
    for move in moves:
        if isinstance(move, str):
            held.append(hold(cache, move))
            stored |= {move[:depth].encode() for depth in range(1, len(move) + 1)}
        elif move < 0 and held:
            cache.unlock(held.pop(move % len(held)))
        elif move > 0:
            stored -= {node.hash for node in cache.evict(min(move, cache.num_evictable_pages))}
        else:
            added, evicted = cache.changes.take()
            announced = announced - set(evicted) | set(added)
            assert announced == stored
        locked = {node.hash[:depth] for node in held for depth in range(1, node.depth + 1)}
        assert locked <= stored
        assert cache.num_evictable_pages == len(stored - locked)
        assert all(cache.find(name) and (len(name) == 1 or name[:-1] in stored) for name in stored)
