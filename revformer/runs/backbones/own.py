"""One of our models, whose sizes and tokenizer the config names."""

import math
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from revformer.data.bpe import default_vocab_size
from revformer.data.config import BPE
from revformer.data.corpus import Corpus
from revformer.data.images import is_image
from revformer.data.tokenizer import Tokenizer
from revformer.errors import ConfigError
from revformer.models.classifier import model_with
from revformer.models.language_model import LanguageModel
from revformer.models.readouts import Readout
from revformer.runs.backbones.base import Backbone, Build, Depth, Labelled, Plan, SpecialTokens
from revformer.runs.backbones.tokenizers import named_tokenizer, require_same, stored_tokenizer
from revformer.runs.config import RunConfig
from revformer.runs.layers import Layer, Rank
from revformer.training.checkpoints.format import Checkpoint, find_checkpoint

_SLICE_LEN = {"cpu": 1 << 14, "cuda": 1 << 17}  # to score models that were trained without slices
_LONGEST_TABLE_ROW = 256  # numbers in a row whose places each have a meaning of their own
_LONGEST_FOR_FULL = 512  # tokens, up to which full attention is the fastest
_LONGEST_BY_DEFAULT = 1 << 16
_SHAPES = {1e7: (64, 2), 1e8: (128, 4), math.inf: (256, 6)}  # dim and depth, up to so many tokens


class OwnBackbone(Backbone):
    has_weights = False

    def check(self, stated: Mapping[str, Any]) -> None:
        if self.role == "chat model":
            raise ConfigError("task.name=chat needs a chat template; give a model.pretrained.")

    def tokenizer(self, start: Checkpoint | None) -> Tokenizer:
        """For a BPE that is still to be trained, this gives bytes."""
        config, data = self.config, self.config.data
        was_trained = (
            start and start.config.get("data", {}).get("tokenizer") == data.tokenizer == BPE
        )
        if start and (config.resume or was_trained):
            return require_same(data, stored_tokenizer(start), start)
        if config.init_from:
            source = find_checkpoint(Path(config.init_from).expanduser(), needs="settings")
            return require_same(data, stored_tokenizer(source), source)
        if data.tokenizer in (None, BPE):  # a separator may then be an id, which the task checks
            return Tokenizer()
        (tokenizer := named_tokenizer(data.tokenizer)).use_separator(data.separator)
        return tokenizer

    def layers_for_data(
        self, tokenizer: Tokenizer | None, special: SpecialTokens | None, corpus: Corpus | None
    ) -> Iterator[Layer]:
        model, data = self.config.model, self.config.data
        if model.positions in ("axial", "learned") and data.seq_len > (model.max_len or math.inf):
            raise ConfigError(
                f"A length of {data.seq_len} is beyond the model.max_len={model.max_len} of these "
                f"{model.positions} positions; use a shorter one."
            )
        yield Layer(Rank.DATA, "data.seq_len", {"model.max_len": data.seq_len})
        if special and not model.channels:
            size = self._count_tokens(tokenizer, special) if tokenizer else self._guess_tokens()
            yield Layer(Rank.DATA, "the tokenizer", {"model.vocab_size": size})
        if corpus and model.ngrams:
            rows = model.count_ngram_rows(len(corpus.splits["train"].tokens))
            yield Layer(Rank.DATA, "the size of the data", {"model.ngram_rows": rows})
        if corpus and corpus.row_shape and not corpus.reading.label_field:
            shape = data.row_shape or corpus.row_shape
            longest = math.inf if is_image(shape) else _LONGEST_TABLE_ROW
            if math.prod(shape) <= min(data.seq_len, longest):  # rotary ones know only distances
                yield Layer(Rank.DATA, "the shape of the rows", {"model.positions": "learned"})

    def _count_tokens(self, tokenizer: Tokenizer, special: SpecialTokens) -> int:
        """Also tells the tokenizer how many special ids there are."""
        base, known = tokenizer.base_size, tokenizer.n_special
        size = self.config.model.vocab_size or base + max(special.wanted, known)
        if size < (least := base + max(special.required, known)):
            raise ConfigError(
                f"model.vocab_size={size} is less than the {least} tokens of this task; use null "
                "to derive it."
            )
        tokenizer.n_special = size - base
        return size

    def _guess_tokens(self) -> int:
        if (data := self.config.data).tokenizer == BPE:
            return data.vocab_size or default_vocab_size(sys.maxsize)
        return self.config.model.vocab_size or named_tokenizer(data.tokenizer).base_size

    def plan_for(self, data: Labelled) -> Plan:
        """Small data wants a small model, much noise, and tokens that carry whole n-grams."""
        settings, stride = _input_settings(data)
        if data.template and self.config.is_derived("model.template") and not self.config.init_from:
            settings = {"model.template": data.template}  # whose places are no neighbours
            stride = data.longest / data.template.count(-1)
        tokens, length = data.tokens / stride, data.usual / stride
        dim, depth = next(shape for most, shape in _SHAPES.items() if tokens <= most)
        dim = dim if self.config.is_derived("model.dim") else self.config.model.dim
        settings |= {
            "model.dim": dim,
            "model.depth": depth,
            "model.heads": math.gcd(dim, 2 if dim <= 64 else 4),
            "model.ff_dim": 2 * dim,
            "model.pattern": ["full"] if length <= _LONGEST_FOR_FULL else ["delta", "local"],
            "model.gate_noise": 0.0,
            "model.embedding_std": 0.2,
            "model.dropout": 0.1,
            "model.memory": "auto",
            "data.seq_len": min(max(1024, 1 << data.longest.bit_length()), _LONGEST_BY_DEFAULT),
            "task.smoothing": 0.1 if data.has_classes else 0.0,
            "task.tagged_tokens": "all" if data.is_tagged else "last",
            "trainer.batch_size": _batch_size(data.records, tokens),
            "trainer.micro_batch_tokens": int(8192 * stride),
        }
        if data.is_aligned and length <= _LONGEST_TABLE_ROW and not data.is_tagged:
            settings["model.positions"] = "learned"  # rotary ones know only distances
        if self.config.optim.name == "muon":
            settings["optim.lr"] = 0.01
        return Plan(settings, 4e6 * stride, epochs=(3, 30), fewest_steps=400, warmup=20)

    def language_model(self) -> nn.Module:
        return LanguageModel(self.config.model)

    def with_head(self, readout: Readout) -> nn.Module:
        return model_with(readout, **vars(self.config.model))

    def prepare_for_scoring(self, model: Any, device: torch.device) -> None:
        if isinstance(model, LanguageModel) and model.stack._can_slice() and not model.slice_len:
            model.slice_len = _SLICE_LEN[device.type]

    def smaller_model(self) -> str:
        model = vars(self.config.model)
        names = ["dim", "depth", "vocab_size", "ff_dim", "head_dim"]
        names += ["max_len"] * (model["positions"] == "learned")
        return f"Lower one of {', '.join(f'model.{n}={model[n]}' for n in names if model[n])}."

    def skeleton(self, build: Build, depth: int | None = None) -> nn.Module:
        try:
            with torch.device("meta"):
                return build(self._with_depth(depth))
        except RuntimeError as error:
            raise ConfigError(
                f"A dry run builds the model without values, which failed ({error}); create the "
                'tensors that a constructor reads with device="cpu", or try trainer.steps=1.'
            ) from error

    def depth(self, skeleton: nn.Module) -> Depth:
        model = self.config.model
        return Depth(model.depth, len(model.pattern), model.depth)

    def stand_in(self, build: Build, device: torch.device, depth: int | None) -> nn.Module:
        return build(self._with_depth(depth)).to(device)

    def stages_of_budget(self) -> tuple[dict[str, Any], ...]:
        return {"model.memory": "reversible"}, {"model.memory": "store"}

    def _with_depth(self, depth: int | None) -> RunConfig:
        return self.config.with_flags({"model.depth": depth} if depth else {})


def _input_settings(data: Labelled) -> tuple[dict[str, Any], float]:
    """Also returns how many steps or tokens of a record make one place of the model."""
    if not data.channels:
        orders = [2, 3, 4, 6] if data.vocabulary <= 256 else [2]
        return {"model.ngrams": orders, "model.ngram_dropout": 0.5}, 1
    steps = max(1, 4 // data.channels) if data.longest > 16 else 1  # that hold a few numbers
    window, stride = 5 * steps if data.longest > 1 else 1, 1 if data.is_tagged else steps
    settings = {"model.input_window": window, "model.input_stride": stride}
    return settings | {"model.input_noise": 0.3}, stride


def _batch_size(records: int, tokens: float) -> int:
    """32 records, or fewer if they are few or long."""
    return int(max(4, min(32 if records >= 1000 else 16, 2**14 * records / tokens)))
