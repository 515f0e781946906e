"""What the inputs that read files share."""

import math

from revformer.data.config import DataConfig
from revformer.data.corpus import check_options, open_corpus
from revformer.data.tokenizer import IdTokenizer, Measurements, Tokenizer
from revformer.errors import ConfigError
from revformer.runs.config import RunConfig, Scoring
from revformer.runs.layers import Layer, Rank
from revformer.runs.tasks.base import Input, Objective, Opened
from revformer.runs.tasks.rows import check_channels, check_row


class Files(Input):
    """`scored` is the split to validate on."""

    def __init__(self, config: RunConfig, data: Opened, scoring: Scoring) -> None:
        super().__init__(config, data, scoring)
        assert data.corpus is not None
        self.corpus, self.scored = data.corpus, data.corpus.split(scoring.split)

    @classmethod
    def open(
        cls, config: RunConfig, tokenizer: Tokenizer, scoring: Scoring, goal: type[Objective]
    ) -> Opened:
        def for_ids(fitting: IdTokenizer) -> Tokenizer:
            size = config.model.vocab_size
            spare = goal.special_tokens.required if goal.special_tokens else 0
            return IdTokenizer(max(1, size - spare)) if size else fitting

        is_settled = tokenizer.definition or config.resume or config.init_from
        reading, numbers = goal.reading(config), config.data.numbers
        if not goal.takes_measurements or (numbers == "auto" and config.model.vocab_size):
            numbers = "tokens"
        if isinstance(tokenizer, Measurements) and not goal.takes_measurements:
            raise ConfigError(
                f"task={config.task.name} needs tokens, and the run of init_from reads "
                "measurements; train that with data.numbers=tokens."
            )
        if is_settled and reading.columns and not isinstance(tokenizer, IdTokenizer):
            raise ConfigError("This model reads text, and no table; set data.text_field.")
        how = reading, None if is_settled else for_ids, scoring.trained_on, numbers
        corpus, layers = open_corpus(config.data, tokenizer, *how), []
        if corpus.tokenizer.own_separator is None:
            corpus.tokenizer.use_separator(config.data.separator)
        if shape := corpus.row_shape:
            check_channels(config, shape, corpus.label)
            check_row(config, math.prod(shape), corpus.label, not scoring.trained_on)
            kind = "measurements" if isinstance(corpus.tokenizer, Measurements) else "tokens"
            layers.append(
                Layer(Rank.DATA, "the rows", {"data.row_shape": shape, "data.numbers": kind})
            )
        return Opened(corpus.tokenizer, corpus.fingerprint, corpus, layers)

    def check_trainable(self) -> None:
        super().check_trainable()
        data, names = self.config.data, ("text_field", "encoding", "token_dtype")
        given = {n: f"data.{n}" for n in names if getattr(data, n) != getattr(DataConfig, n)}
        if self.corpus.fingerprint != self.scoring.trained_on:
            check_options(self.corpus.formats, self.corpus.label, given)

    def describe(self) -> str:
        return self.corpus.describe()

    def scored_share(self) -> float:
        """The fraction of the split that `trainer.eval_tokens` allows to be scored."""
        size = len(self.scored.tokens)
        return min(1, (self.scoring.limit or size) / size)
