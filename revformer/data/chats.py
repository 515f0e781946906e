"""Conversations: from the shapes that people save them in, and as tokens in a store."""

import json
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from revformer.data.files import find_files
from revformer.data.formats.base import PREFERENCE, Reading, Row, describe, get, is_preference
from revformer.data.records import first_row
from revformer.errors import DataError

Message = dict[str, Any]

_LISTS = "messages", "conversations", "conversation"
_PAIRS = [("prompt", "completion"), ("prompt", "response"), ("question", "answer")]
_PAIRS += [("instruction", "output"), ("instruction", "response")]
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_ROLES |= {"function_call": "assistant", "observation": "tool", "function": "tool"}
_REASONING = "reasoning_content", "thinking", "reasoning"


class ChatReading(Reading):
    """A record becomes JSON: `messages`, and the further arguments of a chat template.

    A record that is marked as a bad example becomes an empty text.
    """

    optional = (
        *_LISTS,
        *(name for pair in _PAIRS for name in pair),
        *("system", "history", "input", "context", "text", "label", "chosen", "rejected"),
        *("tools", "documents", "chat_template_kwargs"),
    )

    @classmethod
    def of(cls, text_field: str) -> "ChatReading":
        return cls(fields=("messages" if text_field == "text" else text_field,))

    @property
    def names(self) -> tuple[str, ...]:
        return () if self.fields == ("messages",) else self.fields

    @property
    def needs_fields(self) -> bool:
        return True

    def recognises(self, values: dict[str, Any]) -> bool:
        """Whether this record is a conversation rather than a text."""
        if any(isinstance(_parsed(values.get(name)), list) for name in self.names or _LISTS):
            return True
        is_pair = _pair_in(values) or is_preference(values)
        return bool(is_pair) and not self.names and not isinstance(values.get("text"), str)

    def input_of(self, block: str) -> str:
        """All but the answers."""
        messages = json.loads(block)["messages"] if block else []
        return super().input_of(
            "".join(str(m.get("content")) for m in messages if m["role"] != "assistant")
        )

    def text_of(self, row: Row, field: str) -> str:
        values = {name: value for name, value in row.values.items() if value is not None}
        if str(values.get("label")).lower() == "false":
            return ""
        messages = [_message(n, m) for n, m in enumerate(self._messages(values), 1)]
        if is_preference(values) and not (messages and messages[-1]["role"] == "assistant"):
            raise DataError(PREFERENCE)  # these messages are only its prompt
        if values.get("system") and not any(m["role"] == "system" for m in messages):
            messages.insert(0, {"role": "system", "content": get(values, "system", str)})
        if not any(message["role"] == "assistant" for message in messages):
            raise DataError('no message has the role "assistant", so there is nothing to learn.')
        options = dict(_parsed(values.get("chat_template_kwargs") or {}))
        options |= {n: given for n in ("tools", "documents") if (given := _parsed(values.get(n)))}
        return json.dumps(options | {"messages": messages}, ensure_ascii=False, default=str)

    def _messages(self, values: dict[str, Any]) -> list[Any]:
        if name := next((name for name in self.names or _LISTS if name in values), None):
            return get({name: _parsed(values[name])}, name, list)
        if is_preference(values):
            raise DataError(PREFERENCE)
        if not (pair := _pair_in(values)):
            return get(values, self.fields[0], list)
        question, answer = (get(values, name, str, list) for name in pair)
        if all(str(text).startswith('[{"') and '"role"' in text for text in (question, answer)):
            question, answer = _parsed(question), _parsed(answer)
        if isinstance(question, list):  # only the completion is to be learned
            asked = [m | {"weight": 0} if isinstance(m, dict) else m for m in question]
        else:
            given = [question, values.get("input"), values.get("context")]
            said = [text for turn in _parsed(values.get("history") or []) for text in turn]
            said.append("\n\n".join(filter(None, given)))
            roles = "user", "assistant"
            asked = [{"role": roles[n % 2], "content": text} for n, text in enumerate(said)]
        reply = [{"role": "assistant", "content": answer}] if isinstance(answer, str) else answer
        return asked + reply


def holds_chats(path: str | None, format: str, encoding: str | None, text_field: str) -> bool:
    """By its first record. What is wrong with a path is reported when it is read."""
    reading = replace(ChatReading.of(text_field), format=format, encoding=encoding)
    with suppress(DataError):
        if (
            path
            and format not in ("text", "bytes")
            and (row := first_row(find_files(path), reading))
        ):
            return reading.recognises(row.values)
    return False


def encode_rows(
    rows: list[list[tuple[int, int, bool]]], mark: int
) -> tuple[np.ndarray, np.ndarray]:
    """The ids and widths of a conversation, from each token's id, width and whether it is scored.

    `mark` stands before and after each range of scored tokens. An empty range separates two rows.
    """
    pairs, was_scored = [], False
    for number, row in enumerate(rows):
        pairs += [(mark, 0)] * (2 + was_scored if number else 0)
        was_scored = False
        for token, width, is_scored in row:
            pairs += [(mark, 0)] * (is_scored != was_scored) + [(token, width)]
            was_scored = is_scored
    ids, widths = np.array(pairs).T
    return ids, widths


def decode_rows(ids: np.ndarray, mark: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """The tokens of each row, and which of them are scored."""
    is_mark = ids == mark
    is_scored = is_mark.cumsum() % 2 == 1
    breaks = np.flatnonzero(is_mark[:-1] & is_scored[:-1] & is_mark[1:])
    places = (
        start + np.flatnonzero(~is_mark[start:end])
        for start, end in pairwise([0, *breaks, len(ids)])
    )
    return [(ids[row], is_scored[row]) for row in places if len(row)]


def _pair_in(values: dict[str, Any]) -> tuple[str, str] | None:
    return next((pair for pair in _PAIRS if values.keys() >= set(pair)), None)


def _message(number: int, given: Any) -> Message:
    """With a `role`, text as its `content`, and any reasoning as `reasoning_content`."""
    fields = {k: v for k, v in given.items() if v is not None} if isinstance(given, dict) else {}
    role = fields.pop("role", None) or fields.pop("from", None)
    content = fields.pop("content" if "content" in fields else "value", None)
    if role == "function_call":  # ShareGPT's
        fields["function_call"], content = _parsed(content), None
    calls = _parsed(fields.pop("tool_calls", None) or fields.pop("function_call", None) or [])
    reasoning = [text for name in _REASONING if (text := fields.pop(name, None))][:1]
    if not isinstance(role, str) or (content is None and not (calls or reasoning)):
        raise DataError(f'message {number} must be as {{"role": "user", "content": "text"}}.')
    if isinstance(content, list):
        content, thought = _joined(number, content)
        reasoning += [thought] if thought else []
    elif isinstance(content, dict | int | float):  # as a tool's reply often is
        content = json.dumps(content, ensure_ascii=False)
    message = {"role": _ROLES.get(role.lower(), role.lower()), "content": content or ""}
    if calls:
        message["tool_calls"] = [*map(_call, calls if isinstance(calls, list) else [calls])]
    if reasoning:
        message["reasoning_content"] = reasoning[0]
    if (weight := fields.pop("weight", fields.pop("train", 1))) not in (0, 1):
        raise DataError(f"message {number} has the weight {describe(weight)}; use 0 or 1.")
    return fields | message | ({} if weight else {"weight": 0})


def _joined(number: int, parts: list[Any]) -> tuple[str, str]:
    """The text and the reasoning among the parts of a message."""
    texts: dict[str, list[str]] = {"text": [], "thinking": []}
    for part in parts:
        part = part if isinstance(part, dict) else {"text": part}
        kind = str(part.get("type", "text")).removeprefix("input_").removeprefix("output_")
        if kind not in texts:
            raise DataError(f"message {number} has a part of the type {kind}; keep only text.")
        texts[kind].append(get(part, kind, str))
    return "".join(texts["text"]), "".join(texts["thinking"])


def _call(call: Any) -> dict[str, Any]:
    """As `transformers` wants it: the arguments are an object, where OpenAI's files have text."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and "name" in function):
        raise DataError('a tool call must be as {"function": {"name": "f", "arguments": {}}}.')
    function = {"name": function["name"], "arguments": _parsed(function.get("arguments") or {})}
    others = {key: value for key, value in call.items() if key not in function}
    return others | {"type": "function", "function": function}


def _parsed(value: Any) -> Any:
    """Tables hold nested values as JSON text."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value
