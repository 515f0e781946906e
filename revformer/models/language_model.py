"""One language model over any stack, and its two presets."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from revformer.attention.padding import as_mask
from revformer.errors import require_choice
from revformer.models.config import ModelConfig
from revformer.models.decoding import Sampling, decode, left_pad
from revformer.models.layers import Linear
from revformer.models.stack import PERFORMER, REFORMER, Stack, automatic_chunks

if TYPE_CHECKING:
    from revformer.data.tokenizer import Tokenizer

IGNORED = -100


class LanguageModel(nn.Module):
    """Embeddings, a reversible stack and an output layer."""

    tokenizer: "Tokenizer"  # attached by `revformer.load`

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.vocab_size = config.vocab_size or 256
        self.embedding = nn.Embedding(self.vocab_size, config.dim)
        self.stack = Stack(config)
        self.head = Linear(config.dim, self.vocab_size)

    @property
    def memory(self) -> str:
        return self.stack.memory

    @memory.setter
    def memory(self, memory: str) -> None:
        self.stack.memory = memory

    def forward(
        self,
        tokens: Tensor,
        mask: Tensor | None = None,
        targets: Tensor | None = None,
        reduction: str = "mean",
    ) -> Tensor:
        """Return logits [batch, length, vocab_size] or, given `targets`, the loss in nats.

        `targets[i]` is scored against `logits[i]`, unshifted. Targets of -100 and targets at
        padding are ignored. `mask` is True at real tokens.
        """
        mask = as_mask(mask, tokens.shape)
        hidden = self.stack(self.embed(tokens, mask), mask)
        if targets is None:
            return self.head(hidden)
        require_choice(("mean", "sum"), reduction=reduction)
        if targets.shape != tokens.shape:
            raise ValueError(
                f"targets has shape {tuple(targets.shape)} and tokens {tuple(tokens.shape)}; "
                "pass one target for each token."
            )
        targets = targets.long() if mask is None else targets.long().masked_fill(~mask, IGNORED)
        total = self._summed_loss(hidden.flatten(0, 1), targets.flatten())
        return total if reduction == "sum" else total / (targets != IGNORED).sum().clamp(min=1)

    def embed(self, tokens: Tensor, mask: Tensor | None = None) -> Tensor:
        if tokens.dim() != 2 or tokens.numel() == 0 or tokens.is_floating_point():
            raise ValueError(
                f"tokens is {tokens.dtype} of shape {tuple(tokens.shape)}; pass integers of shape "
                "[batch, length], with at least one token."
            )
        tokens = tokens.long() if mask is None else tokens.long().masked_fill(~mask, 0)
        try:
            return self.embedding(tokens)
        except IndexError:
            raise IndexError(
                f"The tokens range from {int(tokens.min())} to {int(tokens.max())}, but "
                f"vocab_size={self.vocab_size} allows 0 to {self.vocab_size - 1}."
            ) from None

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
        prompt, mask = left_pad(prompt, mask, self.head.weight.device)
        sampling = Sampling(temperature, top_k, top_p, stop_token, seed)
        steps = self.stream(prompt, mask, max_new_tokens, sampling)
        return torch.cat([prompt, *(tokens[:, None] for tokens in steps)], -1)

    def stream(
        self, prompt: Tensor, mask: Tensor | None, max_new_tokens: int, sampling: Sampling
    ) -> Iterator[Tensor]:
        """Yield the next token of every row, [batch], as soon as it is drawn."""
        if not self.config.causal:
            raise ValueError("A model with causal=False cannot generate; train with causal=True.")
        caches = self.stack.new_caches(prompt.shape[1] + max(max_new_tokens - 1, 0))

        def hidden(tokens: Tensor, mask: Tensor | None) -> Tensor:
            return self.stack(self.embed(tokens, mask), mask, caches)

        return decode(self, hidden, self.head, prompt, mask, max_new_tokens, sampling)

    def _summed_loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        def loss(hidden: Tensor, targets: Tensor) -> Tensor:
            logits = self.head(hidden)
            logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
            return F.cross_entropy(logits, targets, ignore_index=IGNORED, reduction="sum")

        # A piece also reads the whole output matrix, so it should have as many rows as that.
        automatic = min(automatic_chunks(hidden, self.vocab_size), len(hidden) // hidden.shape[1])
        chunks = self.config.loss_chunks or automatic
        if chunks <= 1:
            return loss(hidden, targets)
        pieces = zip(hidden.chunk(chunks), targets.chunk(chunks), strict=True)
        return torch.stack(
            [checkpoint(loss, *piece, use_reentrant=False) for piece in pieces]
        ).sum()


class ReformerLM(LanguageModel):
    """A language model with LSH attention. The options are the fields of `ModelConfig`."""

    def __init__(self, vocab_size: int = 256, **options: Any) -> None:
        super().__init__(ModelConfig.from_options(vocab_size=vocab_size, **REFORMER | options))


class PerformerLM(LanguageModel):
    """A language model with FAVOR+ attention. The options are the fields of `ModelConfig`."""

    def __init__(self, vocab_size: int = 256, **options: Any) -> None:
        super().__init__(ModelConfig.from_options(vocab_size=vocab_size, **PERFORMER | options))
