"""ListOps, by the grammar of Long Range Arena (Tay et al. 2021): [MAX 2 9 [MIN 4 7 ] 0 ] is 9."""

import random
from collections.abc import Callable
from statistics import median

import tokenizers

_OPERATORS: dict[str, Callable[[list[int]], int]] = {
    "[MIN": min,
    "[MAX": max,
    "[MED": lambda values: int(median(values)),
    "[SM": lambda values: sum(values) % 10,
}
WORDS = [*"0123456789", *_OPERATORS, "]"]  # a token is a word's place here
_DEEPEST, _MOST_ARGUMENTS, _NESTING = 10, 10, 0.25
_FUNCTIONS = [*_OPERATORS.values()]


def expression(seed: int, longest: int) -> tuple[list[int], int]:
    """Its tokens and its value. It has between a quarter of `longest` and `longest` tokens."""
    draw, tokens = random.Random(seed).random, list[int]()

    def operation(depth: int) -> int:
        tokens.append(10 + (kind := int(draw() * len(_FUNCTIONS))))
        values = []
        for _ in range(2 + int(draw() * (_MOST_ARGUMENTS - 1))):
            if depth + 1 < _DEEPEST and draw() < _NESTING and len(tokens) < longest:
                values.append(operation(depth + 1))
            else:
                values.append(int(draw() * 10))
                tokens.append(values[-1])
        tokens.append(len(WORDS) - 1)
        return _FUNCTIONS[kind](values)

    while True:
        value = operation(1)
        if longest / 4 < len(tokens) < longest:
            return tokens, value
        tokens.clear()


def tokenizer_definition() -> str:
    """It passes over the round brackets of the benchmark's own files."""
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(WORDS)}))
    backend.normalizer = tokenizers.normalizers.Replace(tokenizers.Regex("[()]"), " ")
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Split(
        tokenizers.Regex(r"\]|[^\s\]]+"), "removed", invert=True
    )
    return backend.to_str()
