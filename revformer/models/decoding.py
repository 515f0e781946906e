"""Sampling one token after another."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Integral

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from revformer.attention.padding import as_mask
from revformer.errors import ConfigError, InputError, InputTypeError, require_at_least


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None
    stop_token: int | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        require_at_least(0, temperature=self.temperature)
        require_at_least(1, top_k=self.top_k)
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise ConfigError(f"top_p={self.top_p} is out of range; use more than 0 and at most 1.")

    def draw(self, logits: Tensor, generator: torch.Generator | None) -> Tensor:
        """[batch, vocab_size] -> [batch]."""
        if self.temperature == 0:
            return logits.argmax(-1)
        logits, order = logits.float().sort(descending=True, stable=True)
        logits = ((logits - logits[:, :1]) / max(self.temperature, 1e-30))[:, : self.top_k]
        if self.top_p is not None:
            probabilities = logits.softmax(-1)
            likelier = probabilities.cumsum(-1) - probabilities
            logits = logits.masked_fill(likelier >= self.top_p, -math.inf)
        return order.gather(1, torch.multinomial(logits.softmax(-1), 1, generator=generator))[:, 0]


def decode(
    model: nn.Module,
    hidden: Callable[[Tensor, Tensor | None], Tensor],
    head: nn.Module,
    prompt: Tensor,
    mask: Tensor | None,
    max_new_tokens: int,
    sampling: Sampling,
    has_cache: bool,
) -> Iterator[Tensor]:
    """Yield new tokens. `hidden` gives [batch, dim] at each row's last real token. With a cache, it
    takes each token once; without, all every time."""
    require_at_least(0, max_new_tokens=max_new_tokens)
    generator = None
    if sampling.seed is not None:
        generator = torch.Generator(prompt.device).manual_seed(sampling.seed % 2**64)
    stopped = prompt.new_zeros(len(prompt), dtype=torch.bool)
    tokens = prompt
    for _ in range(max_new_tokens):
        with evaluating(model):  # not across the yield, where the caller's code runs
            drawn = sampling.draw(head(hidden(tokens, mask)), generator)
        if sampling.stop_token is not None:
            drawn = drawn.masked_fill(stopped, sampling.stop_token)
            stopped = drawn == sampling.stop_token
        yield drawn
        if sampling.stop_token is not None and stopped.all():
            return
        if has_cache:
            tokens, mask = drawn[:, None], None
        else:
            tokens = torch.cat([tokens, drawn[:, None]], 1)
            mask = None if mask is None else F.pad(mask, (0, 1), value=True)


def at_last_token(hidden: Tensor, mask: Tensor | None) -> Tensor:
    rows = torch.arange(len(hidden), device=hidden.device)
    return hidden[rows, -1 if mask is None else mask.cumsum(1).argmax(1)]


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode without gradients. Each submodule gets its own mode back."""
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        with torch.no_grad():
            yield
    finally:
        for module in training:
            module.training = True


def left_pad(
    prompt: Tensor | Sequence[Sequence[int] | Tensor], mask: Tensor | None, device: torch.device
) -> tuple[Tensor, Tensor | None]:
    """Bring any form of prompt to [batch, length] and a mask."""
    if not isinstance(prompt, Tensor):
        if len(prompt) == 0 or isinstance(prompt[0], Integral):
            prompt = torch.tensor(list(prompt), dtype=torch.long)
        elif isinstance(prompt[0], str):
            raise InputTypeError(
                "The prompt is text; pass tokens, from model.tokenizer.encode(text)."
            )
        else:
            rows = [
                torch.as_tensor(list(row) if isinstance(row, bytes) else row).long()
                for row in prompt
            ]
            prompt = pad_sequence(rows, batch_first=True, padding_side="left")
            real = [torch.ones_like(row, dtype=torch.bool) for row in rows]
            mask = pad_sequence(real, batch_first=True, padding_side="left")
    tokens = torch.atleast_2d(prompt).to(device)
    mask = as_mask(None if mask is None else torch.atleast_2d(mask).to(device), tokens.shape)
    if tokens.shape[1] == 0 or (mask is not None and not mask.any(1).all()):
        raise InputError("A prompt is empty; give each at least one token to continue from.")
    return tokens, mask
