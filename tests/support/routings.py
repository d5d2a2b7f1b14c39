"""Every kind of routing, for 18 experts, and every activation."""

import torch

from kvrelay_kernels.weights import GELU, IDENTITY, SILU, Activation, Routing

_BIAS, _SCALES = torch.rand(2, 18, generator=torch.Generator().manual_seed(0))
ROUTINGS = {
    "one": Routing(1, normalize=False),
    "normalized": Routing(4, normalize=True, scales=_SCALES),
    "all": Routing(18, normalize=False),
    "sigmoid": Routing(3, normalize=False, score="sigmoid"),
    "sqrtsoftplus": Routing(3, normalize=True, score="sqrtsoftplus", bias=_BIAS, scales=_SCALES),
    "grouped": Routing(4, normalize=True, score="sigmoid", bias=_BIAS - 1, num_groups=6, top_groups=2),
}
ACTIVATIONS = [IDENTITY, SILU, GELU, Activation("clamped_silu", 0.8, 1.7, 0.6), Activation("soft_cap", 1.5)]
