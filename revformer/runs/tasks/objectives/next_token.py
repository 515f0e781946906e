"""What a causal model learns: all next tokens, an assistant's answers, or given targets."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from os.path import commonprefix
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from revformer.data.chats import ChatReading, decode_rows
from revformer.data.corpus import Corpus
from revformer.data.images import image_grid, is_image
from revformer.data.records import Record
from revformer.data.tokenizer import IdTokenizer, Tokenizer
from revformer.errors import ConfigError
from revformer.models.head import IGNORED, token_accuracy
from revformer.models.slices import Slices
from revformer.runs.backbones.base import SpecialTokens
from revformer.runs.config import RunConfig, Scoring
from revformer.runs.layers import Layer, Rank
from revformer.runs.tasks.base import Objective, Opened, Sample
from revformer.runs.tasks.inputs.windows import Window, Windows
from revformer.runs.tasks.rows import Item, Results, batches, padded, to_device_of
from revformer.streaming.tensor import streamed_bytes
from revformer.torch_private import is_sharded

_MOST_READ = 1 << 36  # bytes of weights on disk, for a sample
_LARGEST_SAMPLE = 4096  # tokens of an image that a run still draws by itself


class NextTokens(Objective):
    causal = True

    def __init__(
        self, config: RunConfig, tokenizer: Tokenizer, scoring: Scoring | None = None
    ) -> None:
        super().__init__(config, tokenizer, scoring)
        # Nobody knows how many bytes bare ids stand for.
        self.metric = "loss" if isinstance(tokenizer, IdTokenizer) else "bpb"

    @classmethod
    def layers(cls, config: RunConfig, corpus: Corpus, scoring: Scoring) -> Iterator[Layer]:
        if config.model.ngrams:
            yield Layer(Rank.TASK, "model.ngrams", {"optim.clear_ngrams": True})

    @classmethod
    def special_tokens_for(cls, data: Opened) -> SpecialTokens:
        has_documents = data.corpus and data.corpus.has_documents
        return SpecialTokens(int(bool(has_documents) and data.tokenizer.own_separator is None))

    def targets_in(self, length: int) -> int:
        return length

    def batch(self, samples: list[Window]) -> dict[str, Any]:
        tokens, targets = _shifted([(x.tokens, len(x.scored)) for x in samples])
        if length := samples[0].row_length:
            tokens, targets, sizes = tokens.view(-1, length), targets.view(-1, length), {}
        else:
            spans = ((x.split.store, x.scored) for x in samples)
            sizes = {"bytes": sum(store.bytes_between(s.start, s.stop) for store, s in spans)}
        return self._started(tokens, targets) | documents_of(tokens, self) | sizes

    def measure(self, model: nn.Module, batch: Any) -> dict[str, Any]:
        totals = {"bytes": batch.pop("bytes")}
        if not self.scoring.by_position:
            return super().measure(model, batch) | totals
        losses, scored = model(**batch, reduction="none").double(), batch["targets"] != IGNORED
        for start, end in self._position_bins():
            totals[f"loss {end}"] = losses[:, start:end].sum()
            totals[f"count {end}"] = scored[:, start:end].sum()
        return totals | {"loss": losses.sum(), "count": scored.sum()}

    def metrics(self, totals: dict[str, Any]) -> dict[str, Any]:
        metrics = super().metrics(totals)
        if self.metric == "bpb":
            metrics["bpb"] = totals["loss"] / math.log(2) / max(totals["bytes"], 1)
        if self.scoring.by_position:
            metrics["by_position"] = [
                {"first": start + 1, "last": end, "loss": totals[f"loss {end}"] / count}
                for start, end in self._position_bins()
                if (count := totals[f"count {end}"])
            ]
        return metrics

    def sample(self, model: Any, examples: Windows) -> Any:
        shape, length = self.config.data.row_shape, examples.length
        if shape and is_image(shape) and math.prod(shape) == length <= _LARGEST_SAMPLE:
            return sample_images(model, shape, 16, temperature=1.0)
        prompt = examples.val(range(1))[0].tokens[1:][: max(1, min(64, length // 4))]
        count = int(min(256, length, model.longest_input - len(prompt)))
        return _marked_sample(model, self.tokenizer, prompt, count)

    def predict(self, model: Any, items: list[Item]) -> Results:
        """A record is scored as `evaluate` scores a file that holds it alone."""

        def scored_rows(item: Item) -> Iterator[tuple[np.ndarray, int]]:
            before = self.tokenizer.separator if self.tokenizer.definition else ord("\n")
            for window in self.rows_of(item.tokens):
                yield np.append(before, window), len(window)
                before = int(window[-1])

        def collate(rows: list[Any]) -> dict[str, Tensor]:
            return self._started(*_shifted(rows))

        totals = _summed_losses(model, self.config, [*map(scored_rows, items)], collate)
        sizes = (int(item.widths.sum()) for item in items)
        return [
            {
                "loss": loss / count if count else None,
                "bpb": loss / math.log(2) / size if count and size else None,
                "tokens": count,
                "bytes": size or None,
            }
            for size, (loss, count) in zip(sizes, totals, strict=True)
        ]

    def _position_bins(self) -> list[tuple[int, int]]:
        """Bins for a window's positions, two for each doubling of the position."""
        data = self.config.data
        length = min(data.seq_len, math.prod(data.row_shape or [data.seq_len]))
        ends = (round(2 ** (n / 2)) for n in range(2 * length.bit_length() + 1))
        return [*pairwise(sorted({0, *(min(end, length) for end in ends)}))]

    def _started(self, tokens: Tensor, targets: Tensor) -> dict[str, Any]:
        """A model that knows a start token needs it at the start of each row, and never says it."""
        if (start := self.tokenizer.start) is not None:
            tokens = tokens.index_fill(1, torch.tensor([0]), start)
            if start != self.tokenizer.separator:
                targets = targets.masked_fill(targets == start, IGNORED)
        return {"tokens": tokens, "targets": targets}


class Answers(Objective):
    """A sample's label says which of its tokens are scored."""

    @classmethod
    def reading(cls, config: RunConfig, has_labels: bool = True) -> ChatReading:
        return ChatReading.of(config.data.text_field)

    def batch(self, samples: list[Any]) -> dict[str, Tensor]:
        """Without a mask: in a causal model, padding on the right changes no real token."""
        targets = [np.where(is_scored, tokens, IGNORED)[1:] for tokens, is_scored in samples]
        return {
            "tokens": padded([tokens[:-1] for tokens, _ in samples], self.tokenizer.separator)[0],
            "targets": padded(targets, IGNORED)[0],
        }

    def sample(self, model: Any, examples: Any) -> str:
        ((tokens, is_scored),) = examples.val(range(1))
        return _marked_sample(model, self.tokenizer, tokens[: is_scored.argmax()], 100)

    def rows_of(self, tokens: np.ndarray) -> list[np.ndarray]:
        return [row[: self.config.data.seq_len] for row, _ in self._decoded(tokens)[-1:]]

    def predict(self, model: Any, items: list[Item]) -> Results:
        """The loss on the assistant's turns."""
        chats, end = [self._decoded(item.tokens) for item in items], self.config.data.seq_len + 1
        cut: Any = [[(tokens[:end], scored[:end]) for tokens, scored in rows] for rows in chats]
        totals = _summed_losses(model, self.config, cut, self.batch)
        return [
            {
                "loss": loss / count if count else None,
                "tokens": count,
                "truncated": any(scored[end:].any() for _, scored in rows),
            }
            for rows, (loss, count) in zip(chats, totals, strict=True)
        ]

    def _decoded(self, tokens: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        return decode_rows(tokens.astype(np.int64), self.tokenizer.base_size)


class Targets(Objective):
    """A sample's label has a target for each token. Most of them are ignored."""

    causal, special_tokens = True, None

    def targets_in(self, length: int) -> int:
        return length

    def batch(self, samples: list[Sample]) -> dict[str, Tensor]:
        tokens, targets = (torch.from_numpy(np.stack(rows)) for rows in zip(*samples, strict=True))
        return {"tokens": tokens, "targets": targets}

    def measure(self, model: Any, batch: Any) -> dict[str, Any]:
        """If the model goes in slices, the other positions never get logits."""
        tokens, targets, size = batch["tokens"], batch["targets"], model.slice_len or math.inf
        if tokens.shape[1] <= size or any(map(is_sharded, model.parameters())):
            return token_accuracy(model(tokens), targets)
        pairs = zip(Slices(model).read(tokens), targets.split(size, 1), strict=True)
        parts = [(hidden[part != IGNORED], part[part != IGNORED]) for hidden, part in pairs]
        hidden, targets = map(torch.cat, zip(*parts, strict=True))
        return token_accuracy(model.head(hidden), targets)

    def item_of(self, record: Record) -> Item:
        raise ConfigError(
            f"task={self.config.task.name} reads no records; call the model that revformer.load "
            "returns."
        )


def documents_of(tokens: Tensor, goal: Objective) -> dict[str, Tensor]:
    """A document's first input is the start token or, without one, the separator before it."""
    first = goal.tokenizer.separator if goal.tokenizer.start is None else goal.tokenizer.start
    return {"documents": (tokens == first).cumsum(1)} if goal.config.data.isolate_documents else {}


def sample_images(model: Any, shape: list[int], count: int, **sampling: Any) -> Any:
    """A grid of images, from a model that was trained on the rows of an array."""
    start = torch.full((count, 1), model.tokenizer.separator)
    rows = model.generate(start, math.prod(shape), **sampling)[:, 1:]
    return image_grid(rows.cpu().numpy(), shape, model.tokenizer)


def _shifted(rows: list[tuple[np.ndarray, int]]) -> tuple[Tensor, Tensor]:
    """Inputs and targets, from windows after their preceding tokens and how many of each count."""
    targets = [np.where(np.arange(len(row))[::-1] < count, row, IGNORED)[1:] for row, count in rows]
    return padded([row[:-1] for row, _ in rows])[0], padded(targets, IGNORED)[0]


def _summed_losses(
    model: Any, config: RunConfig, records: list[Iterable[Any]], collate: Callable[[list], Any]
) -> list[tuple[float, int]]:
    """For each record's rows: the loss, and the count of its targets."""
    totals = np.zeros((len(records), 2))
    rows = ((number, row) for number, own in enumerate(records) for row in own)
    for batch in batches(rows, config.trainer.micro_batch_size):
        inputs = to_device_of(model, collate([row for _, row in batch]))
        losses = model(**inputs, reduction="none").double().sum(1)
        counts = (inputs["targets"] != IGNORED).sum(1)
        np.add.at(totals, [n for n, _ in batch], torch.stack([losses, counts], 1).cpu().numpy())
    return [(loss, int(count)) for loss, count in totals.tolist()]


def _marked_sample(model: Any, tokenizer: Tokenizer, prompt: np.ndarray, count: int) -> str:
    """The prompt, and in ⟦brackets⟧ what the model adds."""
    if size := streamed_bytes(model):  # which each token reads anew
        count = min(count, max(8, _MOST_READ // size))
    whole = tokenizer.decode(model.generate(torch.from_numpy(prompt), count, temperature=0.7)[0])
    given = commonprefix([tokenizer.decode(prompt), whole])  # noqa: RUF071 (these are no paths)
    return f"{given}⟦{whole[len(given) :]}⟧"
