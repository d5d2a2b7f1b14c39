"""What a model's layers say that they cache. Layers that say the same form a cache group."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple


@dataclass(frozen=True)
class KVSpec:
    """One layer's keys and values for a token, on all ranks together."""

    num_heads: int
    head_dim: int
    window: int | None = None  # a token attends only to so many, itself included
    # Beside its heads, or with none, it may keep an entry of `entry_dim` for every `entry_tokens` tokens:
    # an indexer's key, a latent, or a compressed group. Every rank has the same.
    entry_dim: int = 0
    entry_tokens: int = 1
    holds_bytes: bool = False  # its entries aren't in the model's dtype
    of_draft_model: bool = False

    @property
    def entry_width(self) -> int:
        return -(-self.entry_dim // self.entry_tokens)


def expert_bytes(num_experts: int) -> int:
    return 1 if num_experts <= 256 else 2


@dataclass
class RouteSpec:
    """A token's routed experts: `top_k` for each layer that has experts, side by side in one entry."""

    num_model_layers: int
    top_k: int
    num_experts: int
    layers: list[int] = field(default_factory=list)

    @property
    def num_bytes(self) -> int:
        return len(self.layers) * self.top_k * expert_bytes(self.num_experts)


class CacheLayer(NamedTuple):
    group: int
    layer: int  # within the group's pool


class StateField(NamedTuple):
    """Some columns of a recurrent state."""

    start: int  # in a rank's own state. It is the same on every rank
    width: int  # for each head
    num_heads: int  # on all ranks together; 0 for `width` columns that every rank holds


class CacheSpec:
    """Filled in as the layers are built. The paged groups come first, and then the state, if there is one."""

    def __init__(self, num_ranks: int = 1) -> None:
        self.paged: dict[KVSpec, int] = {}  # the number of layers in each group
        self.state_fields: list[StateField] = []
        self.state_width = 0  # on one rank
        self.routes: RouteSpec | None = None  # of a model with experts
        self.route_group: int | None = None  # if they are kept
        self.drafter_has_state = False
        self._num_ranks = num_ranks
        self._is_drafter = self._has_own_groups = False

    @property
    def has_lookback(self) -> bool:
        """Whether a prefix needs more than full pages."""
        return bool(self.state_width or any(spec.window for spec in self.paged))

    @property
    def lagging_group(self) -> int | None:
        """A draft model's, if all that it caches is one full group."""
        own = [(number, spec.window) for number, spec in enumerate(self.paged) if spec.of_draft_model]
        return own[0][0] if len(own) == 1 and not own[0][1] and not self.drafter_has_state else None

    @contextlib.contextmanager
    def for_drafter(self, *, own_groups: bool) -> Iterator[None]:
        """The layers that are built meanwhile are a drafter's. Their routes are no part of a reply."""
        state_width, self._is_drafter, self._has_own_groups = self.state_width, True, own_groups
        yield
        self._is_drafter = self._has_own_groups = False
        self.drafter_has_state = self.state_width > state_width

    def add_kv(self, spec: KVSpec) -> CacheLayer:
        spec = replace(spec, of_draft_model=self._has_own_groups)
        self.paged[spec] = self.paged.get(spec, 0) + 1
        return CacheLayer(list(self.paged).index(spec), self.paged[spec] - 1)

    def add_routes(self, layer: int, spec: RouteSpec) -> int:
        """Note a layer with experts, and return its number among those. All must give the same `spec`."""
        if self._is_drafter:
            return 0
        self.routes = self.routes or spec
        self.routes.layers.append(layer)
        return len(self.routes.layers) - 1

    def keep_routes(self) -> None:
        """Once the layers are built: give them the last paged group. Transfers sum whole words of 4 bytes."""
        assert self.routes
        width = -(-self.routes.num_bytes // 4) * 4
        self.route_group = self.add_kv(KVSpec(0, 0, entry_dim=width, holds_bytes=True)).group

    def add_state(self, widths: Sequence[int], num_heads: int = 0) -> slice:
        """Fields of these widths, side by side. With `num_heads`, each is so wide for every head."""
        start = end = self.state_width
        for width in filter(None, widths):
            self.state_fields.append(StateField(end, width, num_heads))
            end += width * (num_heads // self._num_ranks or 1)
        self.state_width = -(-end // 16) * 16  # whole cache lines
        return slice(start, end)
