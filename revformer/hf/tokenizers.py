"""A pretrained model's own tokenizer, for plain text and for conversations."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from os.path import commonprefix
from typing import Any

import numpy as np
from jinja2 import TemplateError
from transformers import AutoTokenizer

from revformer.data.tokenizer import FileTokenizer
from revformer.errors import ConfigError, DataError
from revformer.hf.hub import Source
from revformer.torch_private import tree_map

_FILLER = "\U0010fffd"  # for private use, so no template and hardly a text holds it


class PretrainedTokenizer(FileTokenizer):
    """The model's end-of-text token separates documents. If the model expects a token at the start
    of a text, each document gets it."""

    def __init__(self, source: Source) -> None:
        self.source, self.original = source, source.load(AutoTokenizer)
        original = self.original
        if not hasattr(original, "backend_tokenizer") or original.eos_token_id is None:
            raise ConfigError(
                f"The tokenizer of {source.name} has no tokenizer.json or no end-of-text token; "
                "save one that has both into a folder with the model."
            )
        super().__init__(original.backend_tokenizer.to_str())
        if original("a").input_ids[:1] == [original.bos_token_id]:
            self.start = original.bos_token_id

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.source,)

    @property
    def key(self) -> Any:
        return [self.definition, self.start]

    @property
    def separator(self) -> int:
        return self.original.eos_token_id

    def encode_blocks(self, blocks: Iterable[str]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        if self.start is not None:
            yield np.array([self.start]), np.zeros(1, int)
        yield from super().encode_blocks(blocks)

    def _decode(self, ids: list[int]) -> str:
        return self._backend.decode(ids, skip_special_tokens=True)


class ChatTokenizer(PretrainedTokenizer):
    """A document is a conversation in JSON. It is encoded by the model's chat template, with the id
    `base_size` before and after each stretch that the assistant says."""

    continues_prompt = False  # the model answers it

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        if not self.original.chat_template:
            raise ConfigError(
                f"{source.name} has no chat template, so it cannot read conversations; take its "
                "instruction-tuned version, or train on plain text."
            )
        added = self.original.added_tokens_decoder
        self._special = {number: token.content for number, token in added.items() if token.special}
        longest_first = sorted(self._special.values(), key=len, reverse=True)
        self._any_special = re.compile("|".join(map(re.escape, longest_first)))

    @property
    def key(self) -> Any:
        return [self.definition, self.original.chat_template, self.original.special_tokens_map]

    def prompt(self, text: str) -> list[int]:
        """A user's turn, and the start of the answer."""
        chat = {"messages": [{"role": "user", "content": text}], "add_generation_prompt": True}
        return [token for token, _, _ in self._tokens(chat)[1]]

    def encode_blocks(self, blocks: Iterable[str]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        chat = json.loads("".join(blocks))
        text, tokens = self._tokens(chat)
        is_said = np.zeros(len(text) + 1, bool)
        for start, end in self._answers(chat, text):
            is_said[start:end] = True
        pairs, was_scored = [], False
        for token, start, end in tokens:
            if (is_scored := bool(is_said[start : max(end, start + 1)].any())) != was_scored:
                pairs.append((self.base_size, 0))
            pairs.append((token, len(text[start:end].encode())))
            was_scored = is_scored
        ids, widths = np.array(pairs).T
        yield ids, widths

    def _tokens(self, chat: dict[str, Any]) -> tuple[str, list[tuple[int, int, int]]]:
        """The rendered text, and each token with its start and end there.

        The name of a special token inside a message is text like any other.
        """
        text, hidden = self._render(chat), self._without_special(chat)
        frame = text if hidden == chat else self._render(hidden)
        if len(frame) != len(text):
            raise DataError("the chat template reacts to a special token's name in a message.")
        found = self.original(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        tokens = []
        for token, (start, end) in zip(found.input_ids, found.offset_mapping, strict=True):
            is_text = token in self._special and frame[start:end] != text[start:end]
            tokens += [
                (n, start, end) for n in (self.encode(text[start:end]) if is_text else [token])
            ]
        return text, tokens

    def _answers(self, chat: dict[str, Any], text: str) -> Iterator[tuple[int, int]]:
        """Where the text changes if an answer does, and the special token that ends that turn."""
        messages = chat["messages"]
        for number, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            if not message.get("tool_calls"):
                spans = [self._answer(chat, number, text)]
            else:  # a tool's reply may name the call, or need it, so this is also tried without
                cut = chat | {
                    "messages": [*messages[: number + 1], {"role": "user", "content": "."}]
                }
                spans = []
                for version in chat, cut:
                    with suppress(DataError):
                        start, end = self._answer(version, number, other := self._render(version))
                        spans += [(start, end)] * (other[:end] == text[:end] and start < end)
                if not spans:
                    raise DataError(
                        f"the chat template does not show where turn {number + 1} ends."
                    )
            yield min(spans, key=lambda span: span[1])

    def _answer(self, chat: dict[str, Any], number: int, text: str) -> tuple[int, int]:
        messages = list(chat["messages"])
        messages[number] = {"role": "assistant", "content": _FILLER * 3}
        before, found, after = self._render(chat | {"messages": messages}).partition(_FILLER * 3)
        if not found:  # the template leaves this turn out
            return 0, 0
        start = _shared_length(before, text)
        end = len(text) - _shared_length(after[::-1], text[start:][::-1])
        closing = self._any_special.search(text, end)
        is_closed = closing and not text[end : closing.start()].strip()
        return start, closing.end() if closing and is_closed else end

    def _without_special(self, chat: dict[str, Any]) -> dict[str, Any]:
        def hide(value: Any) -> Any:
            is_text = isinstance(value, str)
            return self._any_special.sub(lambda m: _FILLER * len(m[0]), value) if is_text else value

        return tree_map(hide, chat)

    def _render(self, chat: dict[str, Any]) -> str:
        options = {name: value for name, value in chat.items() if name != "messages"}
        try:
            return self.original.apply_chat_template(chat["messages"], tokenize=False, **options)
        except (TemplateError, TypeError, ValueError) as error:
            raise DataError(
                f"the model's chat template refuses this conversation: {error}"
            ) from None


def _shared_length(one: str, other: str) -> int:
    return len(commonprefix([one, other]))  # noqa: RUF071 (these are no paths)
