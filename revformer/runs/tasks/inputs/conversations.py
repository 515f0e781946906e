"""Conversations, of which the assistant's turns are scored."""

import textwrap
from itertools import groupby
from typing import Any

import numpy as np

from revformer.data.chats import decode_rows
from revformer.data.corpus import Split
from revformer.errors import DataError
from revformer.runs.tasks.base import Sample
from revformer.runs.tasks.inputs.records import Records


class Conversations(Records):
    """An example is one row of a conversation, cut to `data.seq_len` tokens and one more. Its label
    says which of them are scored."""

    # Of the records that `places` has seen: all, those that lose a part of their answers, and
    # those that have no row.
    _n_records = _n_cut = _n_skipped = 0

    def places(self, split: Split, records: Any) -> Any:
        """For each row with something to score: its record, its number in that, and its length."""
        places, end = [], self.config.data.seq_len + 1
        for record in records:
            rows = decode_rows(split.document(record), self.tokenizer.base_size)
            found = [(record, n, len(x[1:end])) for n, (_, x) in enumerate(rows) if x[1:end].any()]
            self._n_records += 1
            self._n_cut += bool(found) and any(scored[end:].any() for _, scored in rows)
            self._n_skipped += not found
            places += found
        if not places:
            longest, purpose = self.corpus.longest, "validate" if split is self.scored else "train"
            advice = f"use up to {longest}" if longest > end else "all have weight 0 or label false"
            raise DataError(
                f"In {self.corpus.label}, there is no answer to {purpose} on that begins within "
                f"data.seq_len={end - 1} tokens; {advice}."
            )
        return np.array(places)

    def scored_places(self) -> Any:
        places = self.places(self.scored, range(len(self.scored.records)))
        size = max(1, int(len(places) * self.scored_share()))
        return places[np.arange(size) * len(places) // size]

    def lengths_at(self, split: Split, places: Any) -> np.ndarray:
        return places[:, 2]

    def sample(self, split: Split, place: Any) -> Sample:
        row = decode_rows(split.document(place[0]), self.tokenizer.base_size)[place[1]]
        return Sample(*(x[: self.config.data.seq_len + 1] for x in row))

    def describe(self) -> str:
        """Also shows what is scored in one example."""
        tokenizer: Any = self.tokenizer
        pairs = zip(*self.sample(self.corpus.splits["train"], self._train[0]), strict=True)
        shown = ""
        for is_scored, run in groupby(pairs, lambda pair: pair[1]):
            text = tokenizer.original.decode([token for token, _ in run])
            text = text if len(text) <= 400 else f"{text[:200]} [...] {text[-200:]}"
            shown += f"⟦{text}⟧" if is_scored else text
        return (
            f"{super().describe()}\nOf {self._n_records:,} conversations to train and validate on, "
            f"{self._n_cut:,} are cut to data.seq_len={self.config.data.seq_len}, and "
            f"{self._n_skipped:,} skipped for having no answer to learn within it. The ⟦marked⟧ "
            f"tokens are scored:\n{textwrap.indent(shown.rstrip(), '  | ', bool)}"
        )
