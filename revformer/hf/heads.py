"""A pretrained model with a new head: the one that transformers has for it, or a linear one."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from revformer.attention.padding import Packing, as_mask
from revformer.errors import ConfigError, UnsupportedError
from revformer.hf.body import Pretrained
from revformer.hf.merging import merge_in_place
from revformer.hf.probes import ignores_padding, outputs_of, probe_tokens
from revformer.hf.weights import Kind, Placement
from revformer.models.config import ModelConfig
from revformer.models.readouts import Labels, Numbers, Readout, mean_of
from revformer.reversible.replay.saved import store_all
from revformer.reversible.replay.undo import undoing
from revformer.reversible.trials import noise_like
from revformer.streaming.tensor import read_into_memory


def kind_for(config: ModelConfig, readout: Readout) -> Kind:
    if config.head == "mean":
        return Kind("body")
    settings: dict[str, Any] = {
        "id2label": dict(enumerate(readout.labels)),
        "label2id": {name: number for number, name in enumerate(readout.labels)},
    }
    if readout.is_per_token:
        return Kind("tagger", settings)
    problems = {Labels: "multi_label_classification", Numbers: "regression"}
    problem = problems.get(type(readout), "single_label_classification")
    return Kind("classifier", settings | {"problem_type": problem})


class PretrainedWithHead(Pretrained):
    """Under `model.head=native`, `base` is transformers' own classifier or tagger. Otherwise it is
    an encoder, the encoder of a pair, or a language model without its head, and `head` is ours."""

    def __init__(
        self,
        config: ModelConfig,
        readout: Readout,
        placement: Placement | None = None,
        base: Any = None,
    ) -> None:
        super().__init__(config, placement, kind_for(config, readout), base)
        self.readout, self.labels = readout, readout.labels
        self.head: nn.Linear | None = None
        self._new: list[str] = []
        self._takes_padding = ignores_padding(
            self.base, partial(self._padded, self.base, self._output)
        )
        if config.head == "native":
            parts = self.base.named_children()
            self._new = [n for n, m in parts if m is not self.base.base_model and [*m.parameters()]]
            for module in self.head_modules:
                read_into_memory(module)
            readout.start(self._last_layer)
            self._adapt([*self._new, *self._fresh_modules])
            return
        with torch.no_grad():
            width = outputs_of(self.base, probe_tokens(self.base)).shape[2]
        self._adapt()
        self.head = nn.Linear(width, len(self.labels)).to(self.base.device)
        readout.start(self.head)

    def forward(
        self,
        tokens: Tensor,
        mask: Tensor | None = None,
        targets: Tensor | None = None,
        reduction: str = "mean",
    ) -> Tensor:
        return self.readout.on(self, tokens, mask, targets, reduction)

    def head_outputs(self, tokens: Tensor, mask: Tensor | None) -> Tensor:
        if self.head is None:
            return self._call(self.base, "logits", tokens, mask)
        read = self.hidden_states if self.readout.is_per_token else self.mean_hidden_state
        return self.readout.apply_head(self.head, read(tokens, mask))

    def hidden_states(self, tokens: Tensor, mask: Tensor | None = None) -> Tensor:
        """[batch, length, dim] in fp32, with zeros at padding."""
        body = self.unwrapped.base_model if self.config.head == "native" else self.base
        return self._call(body, "last_hidden_state", tokens, as_mask(mask, tokens.shape))

    def mean_hidden_state(self, tokens: Tensor, mask: Tensor | None = None) -> Tensor:
        return mean_of(self.hidden_states(tokens, mask), mask)

    @property
    def head_modules(self) -> list[nn.Module]:
        return [self.head] if self.head else [*map(self.unwrapped.get_submodule, self._new)]

    @property
    def _last_layer(self) -> nn.Linear:
        return [
            m for part in self.head_modules for m in part.modules() if isinstance(m, nn.Linear)
        ][-1]

    def prepare_for_tracing(self) -> None:
        """Makes `base` a plain transformers model in fp32, with its adapter merged in."""
        self.base = merge_in_place(self.base) if self.config.lora_rank else self.base.float()

    def random_input(self, batch: int, length: int) -> Tensor:
        return torch.randint(self.tokenizer.base_size, (batch, length))

    def probe_loss(self, is_plain: bool) -> Tensor:
        tokens = probe_tokens(self.base)[:1]
        outputs = (
            outputs_of(self.base, tokens)
            if is_plain
            else self._call(self.base, self._output, tokens, None)
        ).float()
        return (outputs - noise_like(outputs)).square().mean()

    def require_trainable(self, is_sharded: bool) -> None:
        if is_sharded and not self._takes_padding:
            raise ConfigError(
                f"Padding changes the outputs of {self.source.name}, so rows of each length run "
                "apart, which FSDP cannot follow; use trainer.strategy=ddp."
            )

    def complete_settings(self, settings: Any) -> None:
        """A decoder finds the end of a row by the token of padding."""
        text = settings.get_text_config()
        if self.config.head == "native" and getattr(text, "pad_token_id", None) is None:
            ends = getattr(text, "eos_token_id", None) or 0
            text.pad_token_id = settings.pad_token_id = ends[0] if isinstance(ends, list) else ends

    def prepare_for_transformers(self) -> None:
        if self.head is not None:
            raise UnsupportedError(
                "transformers has no class for model.head=mean, which this run has; try "
                "--format onnx, or train with model.head=native."
            )
        self.readout.fold_into(self._last_layer)

    @property
    def _output(self) -> str:
        return "logits" if self.config.head == "native" else "last_hidden_state"

    @undoing
    def _call(self, model: Any, output: str, tokens: Tensor, mask: Tensor | None) -> Tensor:
        if self.config.memory == "store":
            store_all()
        if mask is None or self._takes_padding:
            return self._padded(model, output, tokens, mask)
        packing, results = Packing(mask), dict[int, Tensor]()
        lengths, tokens = mask.sum(1).clamp(min=1), packing.pack(tokens)
        for length in lengths.unique().tolist():
            rows = (lengths == length).nonzero()[:, 0]
            found = self._padded(model, output, tokens[rows, :length], None)
            if found.dim() == 3:
                found = F.pad(found, (0, 0, 0, tokens.shape[1] - length))
            results |= zip(rows.tolist(), found, strict=True)
        found = torch.stack([results[row] for row in range(len(tokens))])
        return packing.unpack(found) if found.dim() == 3 else found

    def _padded(self, model: Any, output: str, tokens: Tensor, mask: Tensor | None) -> Tensor:
        """With the padding at the end, where it shifts no position."""
        inputs: dict[str, Any] = {"use_cache": False}
        if packing := None if mask is None else Packing(mask):
            padding = getattr(self.base.config.get_text_config(), "pad_token_id", None) or 0
            tokens = packing.pack(tokens).masked_fill(~packing.mask, padding)
            inputs["attention_mask"] = packing.mask
        border = getattr(getattr(self, "tokenizer", None), "segment_end", None)
        if border is not None and getattr(self.base.config, "type_vocab_size", 0) > 1:
            is_end = (tokens == border).long()
            inputs["token_type_ids"] = (is_end.cumsum(1) - is_end).clamp(max=1)
        found = getattr(model(input_ids=tokens, **inputs), output).float()
        return packing.unpack(found) if packing and found.dim() == 3 else found
