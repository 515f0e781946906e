"""Split a range of examples into micro-batches."""

from collections.abc import Sequence

from revformer.training.config import TrainerConfig
from revformer.training.task import Task


def micro_batches(
    task: Task, config: TrainerConfig, indices: range, is_training: bool
) -> list[range]:
    """They follow from the examples and the config alone, so every rank finds the same."""
    size, most = config.micro_batch_size, config.micro_batch_tokens
    if most and (lengths := task.lengths(indices, is_training)) is not None:
        return [indices[own.start : own.stop] for own in within(lengths, size, most)]
    return [indices[start : start + size] for start in range(0, len(indices), size)]


def within(lengths: Sequence[int], most_rows: int, most_tokens: float) -> list[range]:
    """Runs of rows that hold at most so many tokens, padding included. A longer row goes alone."""
    runs, start, longest = [], 0, 0
    for place, length in enumerate(lengths):
        rows, longest = place + 1 - start, max(longest, length)
        if rows > most_rows or (rows > 1 and rows * longest > most_tokens):
            runs.append(range(start, place))
            start, longest = place, length
    return [*runs, range(start, len(lengths))] if len(lengths) else []
