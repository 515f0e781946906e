"""One language model over any stack, and its presets."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from revformer.attention.padding import as_mask
from revformer.errors import InputError
from revformer.kernels.linear import linear
from revformer.models.config import ModelConfig
from revformer.models.decoding import Sampling, decode, left_pad
from revformer.models.slicing import sliced_loss
from revformer.models.stack import PERFORMER, REFORMER
from revformer.models.token_model import TokenModel


class LanguageModel(TokenModel):
    """Embeddings, a reversible stack and an output layer."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.head = nn.Linear(config.dim, self.vocab_size)

    def forward(
        self,
        tokens: Tensor,
        mask: Tensor | None = None,
        targets: Tensor | None = None,
        reduction: str = "mean",
    ) -> Tensor:
        """Return logits [batch, length, vocab_size] or, given `targets`, the loss in nats.

        `targets[i]` is scored against `logits[i]`, unshifted. Targets of -100 and targets at
        padding are ignored. `mask` is True at real tokens. With `slice_len`, the loss is taken
        slice by slice.
        """
        mask = as_mask(mask, tokens.shape)
        if targets is not None and tokens.shape[-1] > (self.config.slice_len or math.inf):
            return sliced_loss(self, tokens, mask, targets, reduction)
        hidden = self.stack(self.embed(tokens, mask), mask)
        if targets is None:
            return linear(self.head, hidden)
        return self.score(self.head, hidden, mask, targets, reduction)

    def generate(
        self,
        prompt: Tensor | Sequence[Sequence[int] | Tensor],
        max_new_tokens: int = 100,
        temperature: float = 1.0,
        *,
        mask: Tensor | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        stop_token: int | None = None,
        seed: int | None = None,
    ) -> Tensor:
        """Return each row of the prompt followed by its new tokens.

        Args:
            prompt: [batch, length] with an optional `mask`, or a list of prompts of any lengths,
                which are padded on the left with zeros.
            temperature: 0 always takes the likeliest token.
            stop_token: A row repeats this token once it has drawn it, and generation ends when
                all rows have.
            seed: Draw from a generator of its own rather than torch's default one.
        """
        prompt, mask = left_pad(prompt, mask, self._device())
        sampling = Sampling(temperature, top_k, top_p, stop_token, seed)
        steps = self.stream(prompt, mask, max_new_tokens, sampling)
        return torch.cat([prompt, *(tokens[:, None] for tokens in steps)], -1)

    def stream(
        self, prompt: Tensor, mask: Tensor | None, max_new_tokens: int, sampling: Sampling
    ) -> Iterator[Tensor]:
        """Yield the next token of every row, [batch], as soon as it is drawn."""
        if not self.config.causal:
            raise InputError("A model with causal=False cannot generate; train with causal=True.")
        longest = prompt.shape[1] + max(max_new_tokens - 1, 0)
        caches = self.stack.new_caches(longest) if self.stack._can_cache() else None

        def hidden(tokens: Tensor, mask: Tensor | None) -> Tensor:
            return self.stack(self.embed(tokens, mask), mask, caches)

        return decode(self, hidden, self.head, prompt, mask, max_new_tokens, sampling, bool(caches))


class ReformerLM(LanguageModel):
    """LSH and local attention in turn. The options are the fields of `ModelConfig`."""

    def __init__(self, vocab_size: int = 256, **options: Any) -> None:
        super().__init__(ModelConfig.from_options(vocab_size=vocab_size, **REFORMER | options))


class PerformerLM(LanguageModel):
    """FAVOR+ and local attention in turn. The options are the fields of `ModelConfig`."""

    def __init__(self, vocab_size: int = 256, **options: Any) -> None:
        super().__init__(ModelConfig.from_options(vocab_size=vocab_size, **PERFORMER | options))


class MaskedLM(LanguageModel):
    """A language model that looks both ways. Give it targets of -100 wherever nothing is masked."""

    def __init__(self, vocab_size: int = 256, **options: Any) -> None:
        options = REFORMER | {"causal": False} | options
        super().__init__(ModelConfig.from_options(vocab_size=vocab_size, **options))
