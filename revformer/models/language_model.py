"""One language model over any stack, and its presets."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Unpack

from revformer.attention.padding import Packing, as_mask
from revformer.errors import InputError
from revformer.kernels.linear import linear
from revformer.models.caches import Carry
from revformer.models.config import ModelConfig
from revformer.models.decoding import Sampling, at_last_token, decode, left_pad
from revformer.models.head import IGNORED
from revformer.models.options import ModelOptions
from revformer.models.sequence_shard import SequenceShard
from revformer.models.slices import Carries, continuing, in_slices
from revformer.models.stack import DELTA, PERFORMER, REFORMER
from revformer.models.token_model import TokenModel, checked_targets, reduce
from revformer.torch_private import is_sharded, is_traced


class LanguageModel(TokenModel):
    """Embeddings, a reversible stack and an output layer."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.head = self._output_layer(self.stack)

    def forward(
        self,
        tokens: Tensor,
        mask: Tensor | None = None,
        targets: Tensor | None = None,
        reduction: str = "mean",
        *,
        documents: Tensor | None = None,
    ) -> Tensor:
        """Return logits `[batch, length, vocab_size]` or, given `targets`, the loss in nats.

        Args:
            tokens: Integers of shape `[batch, length]`.
            mask: `[batch, length]`, true at real tokens and false at padding.
            targets: `[batch, length]`. Each is scored against the logits at its own position, so
                shift them yourself. Targets of -100 and targets at padding are ignored.
            reduction: "mean", "sum", or "none" for `[batch, length]` with zeros where ignored.
            documents: Integers of shape `[batch, length]`. Each run of equal ones is a document,
                and does not see the others.
        """
        mask = as_mask(mask, tokens.shape)
        if targets is not None and self._is_sliced(tokens):
            targets = checked_targets(targets, tokens.shape, mask, reduction)
            losses = in_slices(self, tokens, mask, documents, targets)
            return losses if reduction == "none" else reduce(losses.sum(), targets, reduction)
        is_shared = getattr(self.stack, "_sequence_group", None) is not None
        if is_shared and targets is not None and reduction != "none" and documents is None:
            return self._loss_of_shards(tokens, mask, targets, reduction)
        hidden = self.hidden_states(tokens, mask, documents=documents)
        if targets is None:
            return linear(self.head, hidden)
        return self.score(self.head, hidden, mask, targets, reduction)

    def hidden_states(
        self, tokens: Tensor, mask: Tensor | None = None, *, documents: Tensor | None = None
    ) -> Tensor:
        if self._is_sliced(tokens):
            return in_slices(self, tokens, as_mask(mask, tokens.shape), documents, None)
        return super().hidden_states(tokens, mask, documents=documents)

    def _loss_of_shards(
        self, tokens: Tensor, mask: Tensor | None, targets: Tensor, reduction: str
    ) -> Tensor:
        """No rank ever holds the embeddings or the logits of a whole sequence."""
        shard = SequenceShard(self.stack._sequence_group, tokens.shape[1])
        targets = checked_targets(targets, tokens.shape, mask, reduction)
        if mask is not None:
            packing = Packing(mask)
            tokens, mask = packing.pack(tokens), packing.mask
            targets = packing.pack(targets).masked_fill(~mask, IGNORED)
        hidden = self.stack._on_shard(self.embed(tokens, shard=shard), mask, shard, None, {})
        own = self.score(self.head, hidden, None, shard.cut(targets, IGNORED), "sum")
        return reduce(shard.sum(own), targets, reduction)

    def _on_slice(
        self, group: Any, tokens: Tensor, start: int, before: Carries, targets: Tensor | None = None
    ) -> tuple[Tensor, Carries]:
        """Its hidden states or losses, and what it leaves to the next slice.

        `group` has the ranks that share it, if any do.
        """
        shard = None if group is None else SequenceShard(group, tokens.shape[1])
        carries = [Carry(start, tensors, {}, shard) for tensors in before]
        result = self.stack(self.embed(tokens, caches=carries, shard=shard), None, carries)
        if targets is not None:
            own = shard.cut(targets, IGNORED) if shard else targets
            result = self.score(self.head, result, None, own, "none")
        return shard.gather(result) if shard else result, [carry.after for carry in carries]

    def _is_sliced(self, tokens: Tensor) -> bool:
        """Under FSDP a short input is too, since another rank's may be longer."""
        if not (size := self.config.slice_len) or is_traced() or tokens.dim() != 2:
            return False
        return tokens.shape[1] > size or any(map(is_sharded, self.parameters()))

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
            prompt: Tokens `[batch, length]`, or a list of prompts of any lengths, which are padded
                on the left with zeros.
            max_new_tokens: The most tokens to add to each row.
            temperature: Divides the logits. 0 always takes the likeliest token.
            mask: `[batch, length]`, true at the prompt's real tokens.
            top_k: Sample only among this many of the likeliest tokens.
            top_p: Sample only among the likeliest tokens that have this much probability together.
            stop_token: A row repeats this token once it has drawn it. Generation ends when all
                have.
            seed: Sample from a generator with this seed, rather than from torch's default one.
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
        if self._is_sliced(prompt):
            if self.stack.positions:
                self.stack.positions.check_length(prompt.shape[1] + max_new_tokens - 1)
            last = continuing(self, mask)
            return decode(self, last, self.head, prompt, mask, max_new_tokens, sampling, True)
        longest = prompt.shape[1] + max(max_new_tokens - 1, 0)
        caches = self.stack.new_caches(longest) if self.stack._can_cache() else None

        def hidden(tokens: Tensor, mask: Tensor | None) -> Tensor:
            x = self.embed(tokens, mask, caches=caches)
            return at_last_token(self.stack(x, mask, caches), mask)

        return decode(self, hidden, self.head, prompt, mask, max_new_tokens, sampling, bool(caches))


class ReformerLM(LanguageModel):
    """A causal language model whose layers alternate LSH attention and local attention.

    It maps tokens `[batch, length]` to logits `[batch, length, vocab_size]`, or with `targets` to
    the loss.

    Args:
        vocab_size: The number of token ids.
        **options: The model's other settings. `ModelConfig` explains each.

    Examples:
        >>> model = revformer.ReformerLM(256, dim=64, depth=2, heads=2)
        >>> tokens = torch.randint(256, (2, 100))
        >>> model(tokens).shape
        torch.Size([2, 100, 256])
        >>> model(tokens[:, :-1], targets=tokens[:, 1:]).backward()
    """

    def __init__(self, vocab_size: int = 256, **options: Unpack[ModelOptions]) -> None:
        super().__init__(ModelConfig.from_options(vocab_size=vocab_size, **{**REFORMER, **options}))


class PerformerLM(LanguageModel):
    """A causal language model whose layers alternate FAVOR+ attention and local attention.

    It maps tokens `[batch, length]` to logits `[batch, length, vocab_size]`, or with `targets` to
    the loss.

    Args:
        vocab_size: The number of token ids.
        **options: The model's other settings. `ModelConfig` explains each.

    Examples:
        >>> model = revformer.PerformerLM(256, dim=64, depth=2, heads=2)
        >>> tokens = torch.randint(256, (2, 100))
        >>> model(tokens).shape
        torch.Size([2, 100, 256])
        >>> model(tokens[:, :-1], targets=tokens[:, 1:]).backward()
    """

    def __init__(self, vocab_size: int = 256, **options: Unpack[ModelOptions]) -> None:
        super().__init__(
            ModelConfig.from_options(vocab_size=vocab_size, **{**PERFORMER, **options})
        )


class DeltaLM(LanguageModel):
    """A causal language model whose layers alternate the gated delta rule and local attention.

    It maps tokens `[batch, length]` to logits `[batch, length, vocab_size]`, or with `targets` to
    the loss.

    Args:
        vocab_size: The number of token ids.
        **options: The model's other settings. `ModelConfig` explains each.

    Examples:
        >>> model = revformer.DeltaLM(256, dim=64, depth=2, heads=2)
        >>> tokens = torch.randint(256, (2, 100))
        >>> model(tokens).shape
        torch.Size([2, 100, 256])
        >>> model(tokens[:, :-1], targets=tokens[:, 1:]).backward()
    """

    def __init__(self, vocab_size: int = 256, **options: Unpack[ModelOptions]) -> None:
        super().__init__(ModelConfig.from_options(vocab_size=vocab_size, **{**DELTA, **options}))


class MaskedLM(LanguageModel):
    """A language model that looks both ways, for filling in masked tokens.

    It maps tokens `[batch, length]` to logits `[batch, length, vocab_size]`, or with `targets` to
    the loss. Give it a target of -100 wherever nothing is masked.

    Args:
        vocab_size: The number of token ids, with one for the mask.
        **options: The model's other settings. `ModelConfig` explains each.

    Examples:
        >>> model = revformer.MaskedLM(257, dim=64, depth=2, heads=2)
        >>> tokens, is_masked = torch.randint(256, (2, 100)), torch.rand(2, 100) < 0.15
        >>> targets = tokens.masked_fill(~is_masked, -100)
        >>> model(tokens.masked_fill(is_masked, 256), targets=targets).backward()
    """

    def __init__(self, vocab_size: int = 256, **options: Unpack[ModelOptions]) -> None:
        settings = {**REFORMER, "causal": False, **options}
        super().__init__(ModelConfig.from_options(vocab_size=vocab_size, **settings))
