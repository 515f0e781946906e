"""Sequence to sequence: a reversible encoder, and a reversible decoder that attends to it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Unpack

from revformer.attention.padding import as_mask
from revformer.kernels.linear import linear
from revformer.models.config import ModelConfig
from revformer.models.decoding import Sampling, decode, left_pad
from revformer.models.options import ModelOptions
from revformer.models.stack import REFORMER, Stack
from revformer.models.token_model import TokenModel
from revformer.reversible.budget import parse_budget


class EncoderDecoder(TokenModel):
    """A sequence-to-sequence model: a reversible encoder, and a decoder that attends to it.

    It maps a source `[batch, source_length]` and the decoder's tokens `[batch, length]` to logits
    `[batch, length, vocab_size]`. Both sides share the embeddings and the settings.

    Args:
        vocab_size: The number of token ids.
        **options: The model's other settings. `ModelConfig` explains each.

    Examples:
        >>> model = revformer.EncoderDecoder(256, dim=64, depth=2, heads=2)
        >>> source, target = torch.randint(256, (2, 50)), torch.randint(256, (2, 21))
        >>> model(source, target[:, :-1], targets=target[:, 1:]).backward()
        >>> model.generate(source, start_token=0, max_new_tokens=5).shape
        torch.Size([2, 5])
    """

    def __init__(self, vocab_size: int = 256, **options: Unpack[ModelOptions]) -> None:
        config = ModelConfig.from_options(vocab_size=vocab_size, **{**REFORMER, **options})
        super().__init__(replace(config, causal=False))
        self.decoder = Stack(replace(config, causal=True), cross_attention=True)
        self.head = self._output_layer(self.decoder)
        self.memory_budget = config.memory_budget

    def _read(self, name: str) -> Any:
        return self._whole_budget if name == "memory_budget" else super()._read(name)

    def _adjust(self, name: str, value: Any) -> None:
        if name == "memory_budget":  # both stacks await the backward pass, so each gets half
            budget, self._whole_budget = parse_budget(value, "model.memory_budget"), value
            value = budget and f"{budget // 2 or 1}B"
        super()._adjust(name, value)

    def forward(
        self,
        source: Tensor,
        tokens: Tensor,
        source_mask: Tensor | None = None,
        mask: Tensor | None = None,
        targets: Tensor | None = None,
        reduction: str = "mean",
    ) -> Tensor:
        """Return the logits of the decoder's `tokens` or, given unshifted `targets`, the loss."""
        mask = as_mask(mask, tokens.shape)
        hidden = self.decoder(self.embed(tokens, mask), mask, **self._encode(source, source_mask))
        if targets is None:
            return linear(self.head, hidden)
        return self.score(self.head, hidden, mask, targets, reduction)

    def generate(
        self,
        source: Tensor | Sequence[Sequence[int] | Tensor],
        start_token: int,
        max_new_tokens: int = 100,
        temperature: float = 0.0,
        *,
        source_mask: Tensor | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        stop_token: int | None = None,
        seed: int | None = None,
    ) -> Tensor:
        """Return the tokens that follow `start_token`. The rest is as in a language model."""
        source, source_mask = left_pad(source, source_mask, self._device())
        sampling = Sampling(temperature, top_k, top_p, stop_token, seed)
        steps = self.stream(source, source_mask, start_token, max_new_tokens, sampling)
        return torch.cat([source[:, :0], *(tokens[:, None] for tokens in steps)], -1)

    def stream(
        self,
        source: Tensor,
        source_mask: Tensor | None,
        start_token: int,
        max_new_tokens: int,
        sampling: Sampling,
    ) -> Iterator[Tensor]:
        caches = self.decoder.new_caches(max_new_tokens) if self.decoder._can_cache() else None
        context: dict[str, Any] = {}

        def hidden(tokens: Tensor, _: Tensor | None) -> Tensor:
            if not context:
                context.update(self._encode(source, source_mask))
            return self.decoder(self.embed(tokens, caches=caches), None, caches, **context)[:, -1]

        start = source.new_full((len(source), 1), start_token, dtype=torch.long)
        return decode(self, hidden, self.head, start, None, max_new_tokens, sampling, bool(caches))

    def _encode(self, source: Tensor, mask: Tensor | None) -> dict[str, Any]:
        mask = as_mask(mask, source.shape)
        return {"context": self.stack(self.embed(source, mask), mask), "context_mask": mask}
