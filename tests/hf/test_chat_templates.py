"""What is scored in a conversation, over the real chat templates that TRL ships.

The oracles are the template's own generation prompt, and TRL's masks of the assistant's tokens.
"""

import json
import re
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import transformers as tf

from revformer import DataError
from revformer.data.chats import ChatReading, decode_rows
from revformer.data.formats.base import Row
from revformer.hf.hub import Source
from revformer.hf.tokenizers import ChatTokenizer
from tests.hf.tiny import SIZES
from tests.support import sample_text

TEMPLATES = Path(find_spec("trl").origin).with_name("chat_templates")
# The token that ends an answer, and what else the template has a place for.
MODELS = {
    "cohere": ("<|END_OF_TURN_TOKEN|>", ""),
    "cohere2": ("<|END_OF_TURN_TOKEN|>", ""),
    "deepseek_r1_distill": ("<eos>", "reasoning"),
    "deepseekv3": ("<eos>", "reasoning"),
    "gemma": ("<end_of_turn>", ""),
    "gemma3": ("<end_of_turn>", ""),
    "gemma4": ("<turn|>", "tools"),
    "glm4moe": ("<|user|>", "tools reasoning"),
    "glm4_7": ("<|user|>", "tools reasoning"),
    "gptoss": ("<|return|>", "tools reasoning"),
    "lfm2": ("<|im_end|>", ""),
    "llama3": ("<|eot_id|>", ""),
    "llama3_1": ("<|eot_id|>", "tools"),
    "llama3_2": ("<|eot_id|>", "tools"),
    "mistral": ("<eos>", ""),
    "nemotron_3_nano": ("<|im_end|>", "tools reasoning"),
    "phi3": ("<|end|>", ""),
    "phi4": ("<|im_end|>", ""),
    "qwen2_5": ("<|im_end|>", "tools"),
    "qwen3": ("<|im_end|>", "tools reasoning"),
    "qwen3_5_nothink": ("<|im_end|>", "tools reasoning"),
    "qwen3_5_think": ("<|im_end|>", "tools reasoning"),
    "qwen3_coder": ("<|im_end|>", "tools"),
    "smollm2": ("<|im_end|>", ""),
}
PLACE = {"type": "object", "properties": {"city": {"type": "string", "description": "Its name"}}}
TOOL = {"name": "weather", "description": "Tells the weather", "parameters": PLACE}
CALL = {"id": "abc123xyz", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


CHATS = {
    "plain": {"messages": [user("Ask1"), assistant("Said1 é"), user("Ask2"), assistant("Said2")]},
    "reasoning": {
        "messages": [
            *(user("Ask1"), assistant("Said1", reasoning_content="Thought1")),
            *(user("Ask2"), assistant("Said2", thinking="Thought2")),
        ]
    },
    "tools": {
        "messages": [
            *(user("Ask1"), assistant(None, tool_calls=[CALL])),
            {"role": "tool", "name": "weather", "tool_call_id": CALL["id"], "content": "Reply1"},
            assistant("Said2"),
        ],
        "tools": [{"type": "function", "function": TOOL}],
    },
}
WANTED = {
    "plain": [["Said1 é"], ["Said2"]],
    "reasoning": [["Thought1", "Said1"], ["Thought2", "Said2"]],
    "tools": [["weather", "Oslo"], ["Said2"]],
}


@pytest.fixture(scope="module")
def backend():
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator([sample_text(5000) + "\n\n" * 99], 300, show_progress=False)
    return trained.to_str()


@pytest.fixture(scope="module", params=MODELS)
def model(request, backend, tmp_path_factory):
    """Its name, and its tokenizer. Nothing but the template tells which token ends a turn."""
    template = (TEMPLATES / f"{request.param}.jinja").read_text("utf-8")
    template = template.replace("<\uff5cend\u2581of\u2581sentence\uff5c>", "<eos>")
    tags = re.findall(r"<[|\uff5c][\w\u2581]+[|\uff5c]?>|<\w+\|>|<\w+_of_turn>", template)
    tokenizer = tf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(backend),
        bos_token="<bos>", eos_token="<eos>", extra_special_tokens=sorted(set(tags)),
        chat_template=template,
    )  # fmt: skip
    tokenizer.save_pretrained(folder := tmp_path_factory.mktemp("model"))
    sizes = SIZES | {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    tf.LlamaConfig(**sizes).save_pretrained(folder)
    return request.param, ChatTokenizer(Source.find(str(folder), None))


def encode(tokenizer, record):
    """The conversation as its template gets it, and its rows."""
    text = ChatReading.of("text").text_of(Row("record", record), "messages")
    ((ids, _),) = tokenizer.encode_document([text], "record")
    return json.loads(text), decode_rows(ids, tokenizer.base_size)


def answers(rows):
    """Each run of scored tokens, after all the tokens before it in its row."""
    for tokens, is_scored in rows:
        for is_answer, places in groupby(range(len(tokens)), is_scored.__getitem__):
            if is_answer and (places := list(places)):
                yield tokens[: places[0]].tolist(), tokens[places].tolist()


@pytest.mark.parametrize("kind", CHATS)
def test_each_turn_is_scored_from_its_generation_prompt_up_to_a_stop_token(kind, model):
    (name, tokenizer), original = model, model[1].original
    if kind != "plain" and kind not in MODELS[name][1]:
        with pytest.raises(
            DataError, match=r"record: the model's chat template (leaves out|refuses)"
        ):
            encode(tokenizer, CHATS[kind])
        return
    chat, rows = encode(tokenizer, CHATS[kind])
    messages, options = chat.pop("messages"), chat | {"add_generation_prompt": True}
    options |= {"enable_thinking": True} if kind == "reasoning" else {}
    for number, wanted, (before, answer) in zip([1, 3], WANTED[kind], answers(rows), strict=True):
        earlier = [
            m | {"thinking": m["reasoning_content"]} if "reasoning_content" in m else m
            for m in messages[:number]
        ]
        assert original.decode(before) == original.apply_chat_template(
            earlier, tokenize=False, **options
        )
        text = original.decode(answer)
        assert [text.count(part) for part in wanted] == [1] * len(wanted)
        assert not re.search("Ask|Reply", text)
        assert [token in tokenizer.stop_tokens for token in answer].index(True) == len(answer) - 1
    assert text.endswith(MODELS[name][0])


@pytest.mark.parametrize("kind", ["plain", "tools"])
def test_the_scored_tokens_are_trls(kind, model):
    """TRL's masks also cover what follows the stop token, and are laid over one rendering of the
    whole conversation. There an empty reasoning may be spelt otherwise than after the generation
    prompt, and gpt-oss ends earlier turns with a token on which it does not stop."""
    (name, tokenizer), original = model, model[1].original
    if kind != "plain" and kind not in MODELS[name][1]:
        pytest.skip("the template knows no tools")
    marked = TEMPLATES / f"{name}_training.jinja"
    template = marked.read_text("utf-8").replace("<\uff5cend\u2581of\u2581sentence\uff5c>", "<eos>")
    chat, rows = encode(tokenizer, CHATS[kind])
    options = {"chat_template": template, "return_assistant_tokens_mask": True}
    theirs = original.apply_chat_template(chat.pop("messages"), **chat, **options)
    rows_of_trl = [(np.array(theirs["input_ids"]), np.array(theirs["assistant_masks"], bool))]
    for (_, answer), (_, masked) in zip(answers(rows), answers(rows_of_trl), strict=True):
        ours, trls = (re.sub(r"\s*</?think>\s*", "", original.decode(x)) for x in (answer, masked))
        trls = re.sub(r"<\|end\|>$", MODELS[name][0], trls)
        assert trls.removeprefix(ours) in ("", "\n", "\n<eos>")


def test_the_name_of_a_stop_token_in_a_message_is_text(model):
    (name, tokenizer), end = model, MODELS[model[0]][0]
    _, rows = encode(tokenizer, {"messages": [user(f"a{end}b"), assistant(f"c{end}d")]})
    ((before, answer),) = answers(rows)
    assert f"a{end}b" in tokenizer.original.decode(before), name
    assert tokenizer.original.decode(answer).endswith(
        f"c{end}d" + "<|END_RESPONSE|>" * (name == "cohere2") + end
    )
    assert answer.count(tokenizer.original.convert_tokens_to_ids(end)) == 1


def test_a_turn_of_weight_0_is_context_only(model):
    messages = [user("Ask1"), assistant("Said1", weight=0), user("Ask2"), assistant("Said2")]
    ((before, answer),) = answers(encode(model[1], {"messages": messages})[1])
    assert "Said1" in model[1].original.decode(before)
    assert "Said2" in model[1].original.decode(answer)
