"""A pretrained model's own tokenizer, for plain text and for conversations."""

import gc
import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from itertools import chain
from typing import Any

import numpy as np

from revformer.data.chats import encode_rows
from revformer.data.tokenizer import FileTokenizer
from revformer.errors import ConfigError, DataError
from revformer.hf.chat_template import ChatTemplate, Row, any_of
from revformer.hf.hub import Source
from revformer.torch_private import tree_map

# Stands inside the name of a special token in a message, so that nothing takes it for that token.
_BREAK = "\U0010fffc"
_PLAIN_TEMPLATE = "{{ bos_token if with_start }}{% for m in messages %}{{ m.content }}{% endfor %}"


class SourceTokenizer(FileTokenizer):
    """That of a pretrained model."""

    comes_with_model = True

    def __init__(self, source: Source) -> None:
        self.source = source
        original = self.original
        if not hasattr(original, "backend_tokenizer"):
            raise ConfigError(
                f"The tokenizer of {source.name} has no tokenizer.json; save one that has into a "
                "folder with the model."
            )
        super().__init__(original.backend_tokenizer.to_str())
        if len(original) > (rows := _vocabulary_size(source)):
            raise ConfigError(
                f"The tokenizer of {source.name} has {len(original):,} tokens, and the model only "
                f"{rows:,}; call model.resize_token_embeddings({len(original)}) and save it again."
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.source,)

    @cached_property
    def original(self) -> Any:
        """transformers' tokenizer."""
        return self.source.tokenizer()

    def unload(self) -> None:
        """These parts take about a kilobyte for each token of the vocabulary."""
        for name in "original", "template", "_backend":
            vars(self).pop(name, None)
        gc.collect()


def _vocabulary_size(source: Source) -> int:
    if not (size := getattr(source.config().get_text_config(), "vocab_size", None)):
        raise ConfigError(f"{source.name} has no vocabulary in its config; take a model of text.")
    return size


class FramingTokenizer(SourceTokenizer):
    """For a model with a new head. Its frames hold such tokens as BERT's [CLS] and [SEP].

    Attributes:
        segment_end: The token after which the model wants token types of 1, if it has such types.
    """

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        one, two = self.original("a"), self.original("a", "b")
        self.frame, self._pair_frame = _added_tokens(one, 1), _added_tokens(two, 2)
        has_types = 1 in two.get("token_type_ids", []) and self._pair_frame[1]
        self.segment_end = self._pair_frame[1][-1] if has_types else None

    @property
    def pair_frame(self) -> tuple[list[int], ...]:
        return self._pair_frame


def _added_tokens(encoded: Any, count: int) -> tuple[list[int], ...]:
    """Those before, between and after the `count` texts of an encoding."""
    parts, passed = tuple(list[int]() for _ in range(count + 1)), 0
    for token, text in zip(encoded.input_ids, encoded.sequence_ids(), strict=True):
        if text is None:
            parts[passed].append(token)
        else:
            passed = text + 1
    return parts


class PretrainedTokenizer(SourceTokenizer):
    """The model's end-of-text token separates documents. If the model expects a token at the start
    of a text, each document gets it."""

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        original = self.original
        if original.eos_token_id is None:
            raise ConfigError(
                f"The tokenizer of {source.name} has no end-of-text token, as a language model's "
                "has. For an encoder, set task=classification, regression or tagging."
            )
        self._end = original.eos_token_id
        if original("a").input_ids[:1] == [original.bos_token_id]:
            self.start = original.bos_token_id
        # Those on which generation ends.
        self.stop_tokens = [*dict.fromkeys([self._end, *source.stop_tokens()])]

    @property
    def key(self) -> Any:
        return [self.definition, self.start]

    @property
    def separator(self) -> int:
        return self._end

    def encode_blocks(self, blocks: Iterable[str]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        rest = iter(blocks)
        first, second = next(rest, ""), next(rest, None)
        if self._rendered_chat.match(first):
            raise DataError(
                "this text is a conversation that the chat template has rendered already, so its "
                'answers cannot be told from the rest; give its turns as "messages" instead.'
            )
        # A text may come with the tokens at its two ends spelt out, which are added here anyway.
        if self.start is not None:
            yield np.array([self.start]), np.zeros(1, int)
            first = first.removeprefix(self.original.bos_token)
        if second is None:
            yield from super().encode_blocks([first.removesuffix(self.original.eos_token)])
        else:
            yield from super().encode_blocks(chain([first, second], rest))

    @cached_property
    def _rendered_chat(self) -> re.Pattern[str]:
        """Matches a text that begins as the chat template does, and in which a user's turn ends."""
        text, tag = "", r"<[^<>\s]+>|\[[^\[\]\s]+\]"
        with suppress(Exception):  # there may be no template
            messages = [{"role": "user", "content": _BREAK}]
            text = self.original.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True
            )
        before, after = (re.findall(tag, part) for part in text.partition(_BREAK)[::2])
        if not (before and after):
            return re.compile("(?!)")
        opening = any_of([*before, "<|system|>"]).pattern
        return re.compile(rf"\s*({opening}).*?{re.escape(after[0])}", re.DOTALL)

    def _decode(self, ids: list[int]) -> str:
        return self._backend.decode(ids, skip_special_tokens=True)


class ChatTokenizer(PretrainedTokenizer):
    """A document is a conversation in JSON, and is stored as `data.chats.encode_rows` lays it out.

    Without a chat template, a model takes only a prompt and its completion, joined as they are.
    """

    continues_prompt = False  # the model answers it

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        original = self.original
        self._ends = [*filter(None, original.convert_ids_to_tokens(self.stop_tokens))]
        self.stop_tokens = original.convert_tokens_to_ids(self.template.stops)
        special = [
            token.content for token in original.added_tokens_decoder.values() if token.special
        ]
        self._special = any_of({*special, *self.template.stops} - {"<think>", "</think>"})

    @property
    def key(self) -> Any:
        original = self.original
        return [
            self.definition,
            original.chat_template,
            original.special_tokens_map,
            self.stop_tokens,
        ]

    @cached_property
    def template(self) -> ChatTemplate:
        original = self.original
        plain = {"chat_template": _PLAIN_TEMPLATE, "with_start": self.start is not None}
        apply = partial(original.apply_chat_template, **{} if original.chat_template else plain)
        return ChatTemplate(apply, original.get_added_vocab(), self._ends)

    def prompt(self, text: str) -> list[int]:
        """A user's turn, and the start of the answer."""
        chat = self._with_breaks({"messages": [{"role": "user", "content": text}]})
        return [token for token, _, _ in self._tokens(Row(self.template.prompt(chat), []))]

    def encode_blocks(self, blocks: Iterable[str]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        if not (text := "".join(blocks)):
            return
        chat = self._with_breaks(json.loads(text))
        if not self.original.chat_template and len(chat["messages"]) > 2:
            raise DataError(
                f"{self.source.name} has no chat template, so it cannot read conversations; take "
                "its instruction-tuned version, or train on plain text."
            )
        if rows := [[*self._tokens(row)] for row in self.template.rows(chat)]:
            yield encode_rows(rows, self.base_size)

    def example(self) -> tuple[np.ndarray, np.ndarray]:
        """The tokens of a short and finished conversation, and which of them are scored."""
        turns = {"user": "What is two plus two?", "assistant": "Two plus two is four."}
        chat = {"messages": [{"role": role, "content": text} for role, text in turns.items()]}
        tokens, _, is_scored = np.array([*self._tokens(self.template.rows(chat)[0])]).T
        return tokens, is_scored

    def _with_breaks(self, chat: dict[str, Any]) -> dict[str, Any]:
        """The name of a special token inside a message is text like any other."""

        def broken(value: Any) -> Any:
            is_text = isinstance(value, str)
            return (
                self._special.sub(lambda m: m[0][0] + _BREAK + m[0][1:], value)
                if is_text
                else value
            )

        return tree_map(broken, chat)

    def _tokens(self, row: Row) -> Iterator[tuple[int, int, bool]]:
        """Each token, the bytes that it stands for, and whether it is scored."""
        text = row.text.replace(_BREAK, "")
        marks = [found.start() for found in re.finditer(_BREAK, row.text)]
        literal = {place - 1 - number for number, place in enumerate(marks)}
        borders = [place - bisect_left(marks, place) for answer in row.answers for place in answer]
        found = self.original(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        done = 0
        for token, (start, end) in zip(found.input_ids, found.offset_mapping, strict=True):
            passed = bisect_right(borders, start)
            if end <= done:  # a further byte of a character that has been encoded anew
                continue
            if passed % 2 == 0 and passed < len(borders) and borders[passed] < end:
                # In generation, no token reaches from the prompt into the answer.
                border, done = borders[passed], end
                yield from self._anew(text[start:border], False)
                yield from self._anew(text[border:end], True)
            elif end - len(text[start:end].lstrip()) in literal and self._special.search(
                text[start:end]
            ):
                yield from self._anew(text[start:end], passed % 2 == 1)
            else:
                yield token, len(text[start:end].encode()), passed % 2 == 1

    def _anew(self, text: str, is_scored: bool) -> Iterator[tuple[int, int, bool]]:
        """Encoded after another character, since some tokenizers begin a text with a space."""
        found = self._encode(_BREAK + text)
        for token, (start, end) in zip(found.ids, found.offsets, strict=True):
            if end > 1:
                yield token, len(text[max(start - 1, 0) : end - 1].encode()), is_scored
