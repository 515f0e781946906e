"""A pretrained model with a new head: the one that transformers has for it, or a linear one."""

from typing import Any

import torch
from torch import Tensor, nn

from revformer.attention.padding import Packing, as_mask
from revformer.hf.body import Pretrained
from revformer.hf.weights import Kind, Placement
from revformer.models.config import ModelConfig
from revformer.models.readouts import Labels, Numbers, Readout, mean_of
from revformer.reversible.replay.saved import store_all
from revformer.reversible.replay.undo import undoing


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
        if config.head == "native":
            body, self.head = self.base.base_model, None
            self._new = [name for name, part in self.base.named_children() if part is not body]
            self._new = [n for n in self._new if [*self.base.get_submodule(n).parameters()]]
            readout.start(self.last_layer)
            settings = self.base.config.get_text_config()
            if getattr(settings, "pad_token_id", None) is None:  # by which a decoder finds its end
                settings.pad_token_id = self.base.config.pad_token_id = _some_end(settings)
            self._adapt([*self._new, *self.fresh_modules])
            return
        self._new = []
        with torch.no_grad():
            width = self.hidden_states(torch.full((1, 4), 5, device=self.base.device)).shape[2]
        self._adapt()
        self.head = nn.Linear(width, len(self.labels))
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
        body = self._unwrapped.base_model if self.config.head == "native" else self.base
        return self._call(body, "last_hidden_state", tokens, as_mask(mask, tokens.shape))

    def mean_hidden_state(self, tokens: Tensor, mask: Tensor | None = None) -> Tensor:
        return mean_of(self.hidden_states(tokens, mask), mask)

    @property
    def head_modules(self) -> list[nn.Module]:
        return [self.head] if self.head else [*map(self._unwrapped.get_submodule, self._new)]

    @property
    def last_layer(self) -> nn.Linear:
        return [
            m for part in self.head_modules for m in part.modules() if isinstance(m, nn.Linear)
        ][-1]

    def prepare_for_tracing(self) -> None:
        """Merges the adapter in, for good."""
        self.merge()

    def random_input(self, batch: int, length: int) -> Tensor:
        return torch.randint(self.tokenizer.base_size, (batch, length))

    @property
    def _unwrapped(self) -> Any:
        return self.base.get_base_model() if hasattr(self.base, "peft_config") else self.base

    @undoing
    def _call(self, model: Any, output: str, tokens: Tensor, mask: Tensor | None) -> Tensor:
        """With the padding at the end, where it shifts no position."""
        if self.config.memory == "store":
            store_all()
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


def _some_end(settings: Any) -> int:
    ends = getattr(settings, "eos_token_id", None) or 0
    return ends[0] if isinstance(ends, list) else ends
