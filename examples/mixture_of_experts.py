"""A mixture of experts in place of the feed-forward layer, with a loss that balances them.

python -m revformer.train imports=[examples/mixture_of_experts.py] model.feed_forward=moe \\
    +model.options.experts=4 hydra.run.dir=moe
python -m revformer.generate moe --import examples/mixture_of_experts.py --prompt "def "
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import revformer


@revformer.register("feed_forward", "moe")
class MixtureOfExperts(nn.Module):
    """Each token goes to its two likeliest experts, and none is ever dropped."""

    # A token's output depends on that token alone, so chunks and cached generation are safe.
    position_wise = True

    def __init__(self, config, index: int) -> None:
        super().__init__()
        count, hidden = config.options.get("experts", 4), config.ff_dim or 2 * config.dim
        if count < 2:
            raise revformer.ConfigError(f"model.options.experts={count} is too few; use 2 or more.")
        self.balance = config.options.get("balance", 0.01)
        self.router = nn.Linear(config.dim, count, bias=False)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(config.dim, hidden), nn.GELU(), nn.Linear(hidden, config.dim))
            for _ in range(count)
        )

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, -2)
        chances = self.router(tokens).float().softmax(-1)
        weights, chosen = chances.topk(2)
        out = torch.zeros_like(tokens)
        # An expert without tokens runs too, so that DDP finds a gradient for every parameter.
        for number, expert in enumerate(self.experts):
            rows, ranks = (chosen == number).nonzero(as_tuple=True)
            outputs = expert(tokens[rows]) * weights[rows, ranks, None]
            out = out.index_add(0, rows, outputs.to(out.dtype))

        # The Switch Transformer's loss (Fedus et al. 2022) is 1 when the load is even.
        load = F.one_hot(chosen, len(self.experts)).float().mean((0, 1))
        revformer.add_auxiliary_loss(self.balance * len(load) * (load * chances.mean(0)).sum())
        return out.view_as(x)
