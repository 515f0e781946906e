"""Which text of a conversation a model must learn to say, by its own chat template.

The rule: for each assistant's turn, exactly what the model must generate after the template's
generation prompt, up to and including a token on which generation stops.
"""

import json
import re
from collections.abc import Callable, Collection, Iterator
from os.path import commonprefix
from typing import Any, NamedTuple

from jinja2 import TemplateError

from revformer.errors import DataError

Chat = dict[str, Any]  # `messages`, and the template's further arguments

_TRACER = "\U0010fffd"  # a character for private use, which no template holds
_THINK, _END_THINK = "<think>", "</think>"
_USER = {"role": "user", "content": "Hello"}
_CALL = {"id": "call00000", "type": "function"}


class Row(NamedTuple):
    """A text to train on, and the ranges of characters in it that are scored."""

    text: str
    answers: list[tuple[int, int]]


class ChatTemplate:
    """A tokenizer's template, and the tokens on which its model must stop.

    Args:
        apply: `apply_chat_template` of a tokenizer.
        markers: The tokens that were added to its vocabulary.
        stops: Those on which its model is known to stop. The first is the end of a text.
    """

    def __init__(
        self, apply: Callable[..., Any], markers: Collection[str], stops: list[str]
    ) -> None:
        self._apply, self._markers = apply, any_of([m for m in markers if m.strip()])
        self.stops = list(stops)
        self._end_of_turn, self._end_of_call = self._find_ends()
        self.stops = [*dict.fromkeys([*stops, self._end_of_turn, self._end_of_call])]
        self._any_stop = any_of(self.stops)

    def prompt(self, chat: Chat) -> str:
        return self._render(chat, chat["messages"], add_generation_prompt=True)

    def rows(self, chat: Chat) -> list[Row]:
        """Turns share a row unless the template rewrites earlier ones, as by dropping reasoning."""
        messages = chat["messages"]
        if any("reasoning_content" in message for message in messages):
            chat = {"enable_thinking": True, "thinking": True} | chat
        traced, fields = _with_tracers(chat)
        rows: list[Row] = []
        for number, message in enumerate(messages):
            if message["role"] != "assistant" or message.get("weight") == 0 or number == 0:
                continue
            prompt, answer, rest = self._turn(chat, number)
            self._check_fields(traced, fields, number)
            last = rows[-1] if rows else None
            is_same_row = last and prompt.startswith(last.text[: last.answers[-1][1]])
            earlier = rows.pop().answers if is_same_row else []
            rows.append(
                Row(prompt + answer + rest, [*earlier, (len(prompt), len(prompt + answer))])
            )
        return rows

    def _turn(self, chat: Chat, number: int) -> tuple[str, str, str]:
        """The prompt of this turn, what the model must generate, and what the template adds."""
        earlier, message = chat["messages"][:number], chat["messages"][number]
        prompt = self._render(chat, earlier, add_generation_prompt=True)
        whole = self._render(chat, [*earlier, message])
        if whole.startswith(prompt):
            said = whole[len(prompt) :]
        else:
            said = self._after_other_prompt(chat, earlier, message)
        if prompt.rstrip().endswith(_THINK) and _END_THINK not in said:
            # Such a prompt opens the reasoning, which its template leaves out of past turns.
            inline = message["content"].rpartition(_END_THINK)[0].strip().removeprefix(_THINK)
            thought = message.get("reasoning_content", inline).strip()
            said = f"{thought}\n{_END_THINK}\n\n{said.lstrip()}"
        if stop := self._any_stop.search(said):
            return prompt, said[: stop.end()], said[stop.end() :]
        return (
            prompt,
            said + (self._end_of_call if "tool_calls" in message else self._end_of_turn),
            "",
        )

    def _after_other_prompt(self, chat: Chat, earlier: list[Any], message: Any) -> str:
        """What the turn adds, where the template opens it otherwise than its generation prompt."""
        marked = [*earlier[:-1], earlier[-1] | {"content": earlier[-1]["content"] + _TRACER * 2}]
        _, found, opening = self.prompt(chat | {"messages": marked}).rpartition(_TRACER * 2)
        _, found_too, said = self._render(chat, [*marked, message]).rpartition(_TRACER * 2)
        if not (found and found_too):
            raise DataError(f"the chat template does not show where turn {len(marked) + 1} begins.")
        shared = re.sub("<[^<>]*$", "", commonprefix([opening, said]))  # noqa: RUF071
        return said[len(shared) :]

    def _check_fields(self, traced: Chat, fields: list[tuple[int, str]], number: int) -> None:
        """Refuse a conversation of which the template leaves something out."""
        messages, (prompt, answer, _) = traced["messages"], self._turn(traced, number)
        for index, (owner, name) in enumerate(fields):
            is_context = owner < 0 or (owner < number and messages[owner]["role"] != "assistant")
            if (owner == number or is_context) and _tracer(index) not in (
                answer if owner == number else prompt
            ):
                raise DataError(
                    f"the model's chat template leaves out {name}; remove that, or take a model "
                    "whose template has a place for it."
                )

    def _find_ends(self) -> tuple[str, str]:
        """The tokens that end an answer and a call of a tool, found on small conversations."""
        opening = self._markers.findall(self._render({}, [_USER]).partition(_USER["content"])[0])
        answer = {"role": "assistant", "content": _TRACER}
        alone, followed = self._what_follows(answer, _USER)
        closing = commonprefix([alone, followed]) or alone  # noqa: RUF071
        known = [token for token in closing if token in self.stops]
        # Some templates end every text by opening a turn, as they do at its start.
        own = closing[: next((n for n, t in enumerate(closing) if n and t in opening[:2]), None)]
        end_of_turn = [*known, *own[-1:], *followed, self.stops[0]][0]

        function = {"name": "f", "arguments": {"a": _TRACER}}
        call = {"role": "assistant", "content": "", "tool_calls": [_CALL | {"function": function}]}
        reply = {"role": "tool", "name": "f", "tool_call_id": _CALL["id"], "content": "1"}
        try:
            ends, later = self._what_follows(call, reply)
        except DataError:  # the template knows no tools
            return end_of_turn, end_of_turn
        known = [token for token in ends if token in (*self.stops, end_of_turn)]
        return end_of_turn, [*known, *(ends[-1:] if closing else later[len(ends) :]), end_of_turn][
            0
        ]

    def _what_follows(self, answer: Any, reply: Any) -> Iterator[list[str]]:
        """The markers after the tracer in `answer`, as the last turn and before `reply`."""
        for messages in [_USER, answer], [_USER, answer, reply]:
            yield self._markers.findall(self._render({}, messages).partition(_TRACER)[2])

    def _render(self, chat: Chat, messages: list[Any], **options: Any) -> str:
        options = {name: value for name, value in chat.items() if name != "messages"} | options
        try:
            try:
                return self._apply([*map(_for_template, messages)], tokenize=False, **options)
            except TypeError:  # older templates join the arguments of a call to other text
                older = [_for_template(message, json.dumps) for message in messages]
                return self._apply(older, tokenize=False, **options)
        except (TemplateError, TypeError, ValueError) as error:
            raise DataError(
                f"the model's chat template refuses this conversation: {error}"
            ) from None


def any_of(texts: Collection[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def _for_template(message: Any, arguments: Callable[[Any], Any] = lambda given: given) -> Any:
    """Templates look for the reasoning under three names."""
    if thought := message.get("reasoning_content"):
        message = message | {"thinking": thought, "reasoning": thought}
    if calls := message.get("tool_calls"):
        functions = (call["function"] for call in calls)
        changed = [{"function": f | {"arguments": arguments(f["arguments"])}} for f in functions]
        message = message | {"tool_calls": [a | b for a, b in zip(calls, changed, strict=True)]}
    return message


def _tracer(index: int) -> str:
    return f"{_TRACER}{index}{_TRACER}"


def _with_tracers(chat: Chat) -> tuple[Chat, list[tuple[int, str]]]:
    """A copy with a tracer in each field. Also each field's message (-1 for none) and its name."""
    traced, fields = json.loads(json.dumps(chat)), list[tuple[int, str]]()

    def trace(holder: Any, key: str, owner: int, name: str) -> None:
        if isinstance(holder, dict) and isinstance(text := holder.get(key), str) and text.strip():
            before, think, after = text.partition(_THINK) if _THINK in text else ("", "", text)
            holder[key] = before + think + _tracer(len(fields)) + after + _tracer(len(fields) + 1)
            fields.extend([(owner, name)] * 2)

    for tool in traced.get("tools") or ():
        trace(
            tool.get("function", tool) if isinstance(tool, dict) else None, "name", -1, "the tools"
        )
    for document in traced.get("documents") or ():
        trace(document, "text", -1, "the documents")
    for number, message in enumerate(traced["messages"]):
        place = f"of message {number + 1}"
        trace(message, "content", number, f"the content {place} ({message['role']})")
        trace(message, "reasoning_content", number, f"the reasoning {place}")
        for call in message.get("tool_calls", ()):
            trace(call["function"], "name", number, f"a tool call {place}")
    return traced, fields
