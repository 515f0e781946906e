"""A pretrained causal language model with the interface of ours, for the trainer."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from revformer.errors import ConfigError
from revformer.hf.attention import declare_unpacked
from revformer.hf.body import Pretrained
from revformer.hf.logits import defer_logits
from revformer.hf.lora import untrained_tokens
from revformer.hf.probes import isolates_documents, looks_ahead, outputs_of, probe_tokens
from revformer.hf.weights import Kind, Placement
from revformer.kernels.linear import is_bare
from revformer.models.config import ModelConfig
from revformer.models.decoding import Sampling
from revformer.models.documents import Packed, check_documents, find_documents
from revformer.models.head import IGNORED, cross_entropy
from revformer.models.token_model import checked_targets, reduce
from revformer.reversible.auxiliary import add_auxiliary_loss
from revformer.reversible.forwards import Forward
from revformer.reversible.replay.saved import store_all
from revformer.reversible.replay.undo import defer, undoing
from revformer.streaming.tensor import LARGE_HEAD
from revformer.torch_private import is_sharded


class PretrainedLM(Pretrained):
    """Given a `chat_tokenizer`, LoRA also trains the tokens of its template that need it."""

    def __init__(
        self,
        config: ModelConfig,
        chat_tokenizer: Any = None,
        placement: Placement | None = None,
        base: Any = None,
    ) -> None:
        super().__init__(config, placement, Kind("language model"), base)
        self._packs = isolates_documents(self.base)
        self._dim = self.base.get_input_embeddings().weight.shape[1]
        if config.lora_rank and chat_tokenizer:
            self.config = replace(
                config, trained_tokens=untrained_tokens(self.base, chat_tokenizer)
            )
        self._adapt()

    def forward(
        self,
        tokens: Tensor,
        mask: Tensor | None = None,
        targets: Tensor | None = None,
        reduction: str = "mean",
        *,
        documents: Tensor | None = None,
    ) -> Tensor:
        """As `ReformerLM.forward`."""
        check_documents(documents, tokens.shape)
        if targets is not None:
            targets = checked_targets(targets, tokens.shape, mask, reduction)
        has_shards = documents is not None and any(map(is_sharded, self.parameters()))
        is_short = tokens.shape[1] <= longest_packed(self._dim, tokens.device) or has_shards
        is_packed = self._packs and mask is None and is_short
        # To look for rows of one document waits for a GPU, so only where it changes the call.
        if documents is not None and (not is_packed or _router_weight(self.base.config)):
            documents = None if (documents == documents[:, :1]).all() else documents
        run = partial(self._run, is_summed=reduction != "none")
        if documents is None:
            result = run(mask, tokens, targets)
        elif is_packed:
            result = run(None, tokens, targets, Packed.of(documents).positions.long())
        else:
            # Under FSDP all ranks must call the model equally often, so one batch holds all.
            apart = find_documents(documents, mask, likeness=0 if has_shards else None).apart
            inputs = [tokens] if targets is None else [tokens, targets]
            # Only a router needs to know of padding on the right.
            is_masked = bool(_router_weight(self.base.config))
            result = apart(lambda *x: self._run(x[-1] if is_masked else None, *x[:-1]), *inputs)
            result = result if targets is None else result.masked_fill(targets == IGNORED, 0)
        if targets is None or reduction == "none":
            return result
        return reduce(result.sum(), targets, reduction)

    @undoing
    def _run(
        self,
        mask: Tensor | None,
        tokens: Tensor,
        targets: Tensor | None = None,
        positions: Tensor | None = None,
        is_summed: bool = False,
    ) -> Tensor:
        """The logits or, given `targets`, the loss at each position or their sum."""
        if self.config.memory == "store":
            store_all()
        call = partial(self.base, input_ids=tokens, use_cache=False)
        if positions is not None:
            call = partial(call, position_ids=positions)
        elif tokens.is_cuda:
            declare_unpacked()
        if targets is None:
            return call(attention_mask=mask).logits
        weight = _router_weight(self.base.config) if self.training else 0
        if weight and mask is None and positions is None:  # padding must not count as load
            mask = (targets != IGNORED).flip(1).cummax(1).values.flip(1)
        output = self._with_deferred_logits(partial(call, attention_mask=mask))
        if weight:
            add_auxiliary_loss(weight * output.aux_loss)
        how = "sum" if is_summed else "none"
        losses = cross_entropy(output.logits.flatten(0, 1), targets.flatten(), how)
        return losses if is_summed else losses.view_as(targets)

    @undoing
    def _with_deferred_logits(self, call: Callable[[], Any]) -> Any:
        if self.defers_logits and (head := self.base.get_output_embeddings()):
            # On disk, a large head gives whole logits in parts, and so with other rounding.
            defer_logits(head, self._deferred, is_bare(head) and head.weight.numel() > LARGE_HEAD)
        return call()

    def probe_loss(self, is_plain: bool) -> Tensor:
        tokens, targets = probe_tokens(self.base)[:, None]
        if not is_plain:
            return self(tokens, targets=targets)
        # In fp32, PyTorch's sum over a large vocabulary can be further off than ours.
        return F.cross_entropy(outputs_of(self.base, tokens)[0].double(), targets[0])

    def require_trainable(self, is_sharded: bool) -> None:
        if looks_ahead(self.base):
            raise ConfigError(
                f"In {self.source.name}, a token sees the later ones, so as a language model it "
                "would only learn to copy them. Take a causal model, or set task=classification, "
                "regression or tagging."
            )

    def hidden_states(self, tokens: Tensor, mask: Tensor | None = None) -> Tensor:
        """[batch, length, dim] after the final norm."""
        decoder = self.base.get_decoder()
        return decoder(input_ids=tokens, attention_mask=mask, use_cache=False).last_hidden_state

    @undoing
    def generate(
        self,
        prompt: Tensor,
        max_new_tokens: int = 100,
        temperature: float = 1.0,
        *,
        top_k: int | None = None,
        top_p: float | None = None,
        stop_token: int | None = None,
    ) -> Tensor:
        """Each row of `prompt`, followed by new tokens up to the end of a text or turn."""
        Sampling(temperature, top_k, top_p)  # checks them
        prompt = torch.atleast_2d(torch.as_tensor(prompt, device=self.base.device))
        room = int(min(self.longest_input, 2**62)) - prompt.shape[1]
        if room < 0:
            raise ConfigError(f"The prompt is {-room} tokens too long for this model; shorten it.")
        if min(max_new_tokens, room) < 1:
            return prompt
        if is_bare(head := self.base.get_output_embeddings()) and head.weight.is_cpu:
            defer(_InParts(head).remove)
        ends = [*self.tokenizer.stop_tokens, stop_token]
        drawing = {"temperature": temperature, "top_k": top_k or 0, "top_p": top_p or 1.0}
        return self.base.generate(
            input_ids=prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=min(max_new_tokens, room),
            do_sample=temperature > 0,
            eos_token_id=[token for token in ends if token is not None],
            pad_token_id=self.tokenizer.separator,
            **drawing if temperature else {},
        )


class _InParts(Forward):
    """For a product in 16 bits, oneDNN would first copy the whole head."""

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        head: Any = self.module
        logits = torch.cat([F.linear(args[0], part) for part in head.weight.split(4096)], -1)
        return logits if head.bias is None else logits + head.bias


def longest_packed(dim: int, device: torch.device) -> int:
    """Documents in one row need a mask of the length squared. Beyond this it outweighs a layer's
    activations, so they go apart. That makes a GPU's host wait, which a small mask is not worth."""
    return max(4 * dim, 0 if device.type == "cpu" else 4096)


def _router_weight(config: Any) -> float:
    """With which transformers adds the loss that balances a mixture of experts, or 0."""
    config = config.get_text_config()
    names = "router_aux_loss_coef", "aux_loss_coef", "moe_loss_weight"
    owners = config, getattr(config, "ffn_config", None)
    weights = (getattr(owner, name, None) for owner in owners for name in names)
    return next(filter(None, weights), 0) if getattr(config, "output_router_logits", False) else 0
