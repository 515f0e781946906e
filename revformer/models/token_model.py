"""What all models of tokens share: embeddings, a stack, and the loss over a vocabulary."""

import math
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from revformer.attention.padding import as_mask
from revformer.errors import ConfigError, InputError, TokenRangeError, require_choice
from revformer.kernels.linear import is_bare, linear
from revformer.models.adjustable import Adjustable
from revformer.models.block import automatic_chunks
from revformer.models.caches import Carry, LayerCache
from revformer.models.config import ModelConfig
from revformer.models.documents import check_documents
from revformer.models.head import IGNORED, cross_entropy, tiled_losses
from revformer.models.layers import initialise
from revformer.models.ngrams import NgramEmbedding
from revformer.models.sequence_shard import SequenceShard
from revformer.models.stack import Stack
from revformer.reversible.sources.chunks import in_chunks
from revformer.torch_private import is_traced

if TYPE_CHECKING:
    from revformer.data.tokenizer import Tokenizer

REDUCTIONS = "mean", "sum", "none"


class TokenModel(Adjustable):
    tokenizer: "Tokenizer"  # attached by `revformer.load`

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.vocab_size = config.vocab_size or 256
        self.embedding = self._input_layer()
        table = config.count_ngram_rows(), config.dim, config.ngram_dropout
        self.ngrams = NgramEmbedding(config.ngrams, *table) if config.ngrams else None
        self.stack = Stack(config)

    @property
    def longest_input(self) -> float:
        """In tokens. Only a table of positions sets a limit."""
        return self.stack.positions.max_len if self.stack.positions else math.inf

    def prepare_for_tracing(self) -> None:
        return None

    def random_input(self, batch: int, length: int) -> Tensor:
        return torch.randint(self.vocab_size, (batch, length))

    def _read(self, name: str) -> Any:
        return getattr(self.stack, name)

    def _adjust(self, name: str, value: Any) -> None:
        for stack in self.children():
            if isinstance(stack, Stack):
                setattr(stack, name, value)

    def _device(self) -> torch.device:
        """Not by any one weight, since a quantized layer has none."""
        return next(self.parameters()).device

    def embed(
        self,
        tokens: Tensor,
        mask: Tensor | None = None,
        documents: Tensor | None = None,
        caches: Sequence[LayerCache | Carry] | None = None,
        shard: SequenceShard | None = None,
    ) -> Tensor:
        """The input of a stack that gets these `documents` or `caches`, or a `shard` of it."""
        if tokens.dim() != 2 or tokens.numel() == 0 or tokens.is_floating_point():
            raise InputError(
                f"tokens is {tokens.dtype} of shape {tuple(tokens.shape)}; pass integers of shape "
                "[batch, length], with at least one token."
            )
        tokens = tokens.long() if mask is None else tokens.long().masked_fill(~mask, 0)
        try:
            x = self.embedding(shard.cut(tokens) if shard else tokens)
        except IndexError:
            raise TokenRangeError(
                f"The tokens range from {int(tokens.min())} to {int(tokens.max())}, but "
                f"vocab_size={self.vocab_size} allows 0 to {self.vocab_size - 1}."
            ) from None
        if self.ngrams is None:
            return x
        check_documents(documents, tokens.shape)
        return x + self.ngrams(tokens, mask, documents, caches[0] if caches else None, shard)

    def hidden_states(
        self, tokens: Tensor, mask: Tensor | None = None, *, documents: Tensor | None = None
    ) -> Tensor:
        """[batch, length, dim] after the final norm, with zeros at padding."""
        mask = as_mask(mask, tokens.shape)
        packed = {} if documents is None else {"documents": documents}  # a user's stack has none
        return self.stack(self.embed(tokens, mask, documents), mask, **packed)

    def _input_layer(self) -> Any:
        if self.config.channels or self.config.template:
            raise ConfigError(
                "Only models with a head take model.channels and model.template; unset them."
            )
        return token_embedding(self.config)

    def _output_layer(self, stack: Stack) -> nn.Linear:
        head = nn.Linear(self.config.dim, self.vocab_size)
        if self.config.tie_embeddings:
            head.weight = self.embedding.weight
            # Or each token would start with a logit of about `scale` for itself.
            scale = self.config.dim * self.config.embedding_std
            initialise(stack.norm, weight=partial(nn.init.constant_, val=min(1, 4 / (scale or 1))))
            vars(head)["reset_parameters"] = partial(_reset_tied, head, self.embedding)
        return head

    def score(
        self, head: nn.Module, hidden: Tensor, mask: Tensor | None, targets: Tensor, reduction: str
    ) -> Tensor:
        """The cross-entropy of `head(hidden)`. Logits that would be large are never whole."""
        targets = checked_targets(targets, hidden.shape[:2], mask, reduction)
        shape, hidden, targets = targets.shape, hidden.flatten(0, 1), targets.flatten()
        config, how = self.config, "none" if reduction == "none" else "sum"

        def losses(hidden: Tensor, targets: Tensor) -> Tensor:
            return cross_entropy(linear(head, hidden), targets, "none")

        if is_traced() or (chunks := self._count_loss_chunks(hidden)) <= 1:
            total = cross_entropy(linear(head, hidden), targets, how)
        elif is_bare(head):
            rows = -(-len(hidden) // chunks) if config.loss_chunks or config.memory_budget else None
            total = tiled_losses(
                head, hidden, targets, how == "sum", may_sync=not config.causal, most_rows=rows
            )
        else:
            total = in_chunks(head, losses, [hidden, targets], chunks, self.stack.layers._deferred)
            total = total if reduction == "none" else total.sum()
        return total.view(shape) if reduction == "none" else reduce(total, targets, reduction)

    def _count_loss_chunks(self, hidden: Tensor) -> int:
        """A chunk also reads the whole output matrix, so it should have as many rows as that."""
        count = automatic_chunks(hidden, self.vocab_size, self.config.memory_budget)
        return self.config.loss_chunks or min(count, len(hidden) // hidden.shape[1])


def token_embedding(config: ModelConfig) -> nn.Embedding:
    embedding = nn.Embedding(config.vocab_size or 256, config.dim)
    initialise(embedding, weight=partial(nn.init.normal_, std=config.embedding_std))
    return embedding


def _reset_tied(head: nn.Linear, embedding: nn.Embedding) -> None:
    """`to_empty` gives each module a weight of its own, so the head is tied again."""
    head.weight = embedding.weight
    nn.init.uniform_(head.bias, -(head.in_features**-0.5), head.in_features**-0.5)


def checked_targets(
    targets: Tensor, shape: torch.Size, mask: Tensor | None, reduction: str
) -> Tensor:
    require_choice(REDUCTIONS, reduction=reduction)
    if targets.shape != shape:
        raise InputError(
            f"targets has shape {tuple(targets.shape)} and tokens {tuple(shape)}; "
            "pass one target for each token."
        )
    return targets.long() if mask is None else targets.long().masked_fill(~mask, IGNORED)


def reduce(total: Tensor, targets: Tensor, reduction: str) -> Tensor:
    return total / (targets != IGNORED).sum().clamp(min=1) if reduction == "mean" else total
