"""A radix tree of whole pages, with locks and least-recently-used eviction."""

from collections import OrderedDict
from dataclasses import dataclass

from pod_engine.cache.changes import Changes


@dataclass(eq=False, slots=True)
class Node:
    """One page. Its hash covers the whole path to it, so one dict serves as every node's children."""

    hash: bytes
    parent: "Node | None"
    depth: int  # pages from the root, this one included
    start: int  # the page's first slot
    locks: int = 0  # its own holders, plus its locked children


class PrefixCache:
    def __init__(self) -> None:
        self.root = Node(b"", None, 0, 0)
        self._nodes: dict[bytes, Node] = {}
        # Oldest first. A child unlocks before its parent can, so the first node is always a leaf.
        self._unlocked: OrderedDict[Node, None] = OrderedDict()
        self.changes = Changes[bytes]()

    @property
    def num_evictable_pages(self) -> int:
        return len(self._unlocked)

    def find(self, page_hash: bytes) -> Node | None:
        return self._nodes.get(page_hash)

    def insert(self, parent: Node, page_hash: bytes, start: int) -> Node:
        """Take over a page. The caller locks it, or a page below it, before anything is evicted."""
        node = self._nodes[page_hash] = Node(page_hash, parent, parent.depth + 1, start)
        self._unlocked[node] = None
        self.changes.note(page_hash, stored=True)
        return node

    def lock(self, node: Node) -> None:
        """Keep a page and all before it."""
        while node.parent is not None:
            node.locks += 1
            if node.locks > 1:
                return
            del self._unlocked[node]
            node = node.parent

    def unlock(self, node: Node) -> None:
        while node.parent is not None:
            node.locks -= 1
            if node.locks > 0:
                return
            self._unlocked[node] = None
            node = node.parent

    def evict(self, num_pages: int) -> list[Node]:
        """Give up the least recently used pages."""
        nodes = [self._unlocked.popitem(last=False)[0] for _ in range(num_pages)]
        for node in nodes:
            del self._nodes[node.hash]
            self.changes.note(node.hash, stored=False)
        return nodes
