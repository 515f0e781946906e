"""Find layers that look ahead in a causal model, which would learn to read their targets."""

import torch
from torch import Tensor, nn

from revformer.errors import ConfigError
from revformer.models.layers import Sublayer
from revformer.reversible.replay.undo import undoing
from revformer.reversible.trials import begin_trial, noise_like
from revformer.torch_private import is_sharded

# The first position that is changed. Blocks of 64 or 128 tokens end between these.
_BORDERS = 1, 37, 150, 260


def check_causal(model: nn.Module) -> None:
    """Change the later inputs of each user's layer that must be causal, and watch earlier outputs.

    A sharded layer cannot run alone, so whoever shards one checks it first.
    """
    for sublayer in model.modules():
        if isinstance(sublayer, Sublayer) and sublayer.causal_within and not sublayer.is_trusted:
            weights = [*sublayer.parameters()]
            if not any(is_sharded(p) or nn.parameter.is_lazy(p) for p in weights):
                _check(sublayer, sublayer.causal_within)


def _check(sublayer: Sublayer, max_len: int) -> None:
    weight = sublayer.norm.weight
    x = noise_like(weight.new_empty(2, min(max_len, _BORDERS[-1] + 1), len(weight)))

    @undoing
    def run(x: Tensor) -> Tensor:
        begin_trial(sublayer, x.device)  # with the same dropout masks every time
        return sublayer.train()(x).float()

    expected, tolerance = run(x), 1e-4 if x.element_size() >= 4 else 2e-2
    for border in {min(border, x.shape[1] - 1) for border in _BORDERS} - {0}:
        changed = run(torch.cat([x[:, :border], noise_like(x, seed=1)[:, border:]], 1))
        if (changed - expected)[:, :border].abs().max() > tolerance * expected.abs().max():
            raise ConfigError(
                f"The model is causal, but its layer {type(sublayer.layer).__name__} looks ahead: "
                f"the tokens from position {border} on change its earlier outputs, so it could "
                "read its targets. Make it obey config.causal."
            )
