"""What pods and routers say about cache tiers: the places that keep prefixes outside a pod's pool.

A tier keeps *blocks*: one cache group's page, or its state after that page. A *mark* on a page says that the
tier has all the blocks that it takes to go on from there. Routers hear only of marks, which are far fewer.
"""

from dataclasses import dataclass, field

MARK = 255  # in place of a group's number
# Where every page is of use by itself, one in so many has a mark. A restore tries the pages up to the next.
MARK_PERIOD = 8
PEER = "peer"  # the tier that stands for all other pods


@dataclass(frozen=True, order=True)
class Key:
    """Names a block or a mark. In their order, a mark comes after every block that it needs."""

    page: int
    group: int
    page_hash: bytes


@dataclass(frozen=True)
class Peer:
    """Another pod, which a router believes to have the first `num_pages` of a prompt."""

    address: str
    num_pages: int


@dataclass(frozen=True)
class FetchRequest:
    namespace: str  # the asking pod's: see `PodInfo.peer_namespace`
    keys: tuple[Key, ...]


@dataclass(frozen=True)
class Piece:
    """The next bytes of the block that a FetchRequest has at `index`."""

    index: int
    data: bytes
    checksum: bytes  # of the whole block


@dataclass(frozen=True)
class TierLoad:
    name: str
    used_bytes: int = 0
    budget_bytes: int = 0
    hit_tokens: int = 0  # these two since the pod started
    errors: int = 0
    token_ms: float = 0.0  # to read a token's pages; 0 until that is measured


@dataclass(frozen=True)
class TierReport:
    name: str
    token_ms: float  # infinite while the pod passes it over
    stored: tuple[bytes, ...] = ()  # the hashes of pages with a mark
    evicted: tuple[bytes, ...] = ()


@dataclass
class TierView:
    """The sum of one tier's reports."""

    token_ms: float = 0.0
    marks: set[bytes] = field(default_factory=set)

    def apply(self, report: TierReport) -> None:
        self.token_ms = report.token_ms
        self.marks.difference_update(report.evicted)
        self.marks.update(report.stored)
