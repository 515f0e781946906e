"""Every public name documents its arguments, and has an example that runs."""

import doctest
import inspect
from dataclasses import fields, is_dataclass
from pathlib import Path

import peft
import pytest
import torch
import transformers

import revformer
from revformer.runs.config import RULES
from tests.hf.tiny import save_base
from tests.tiny_runs import train


@pytest.mark.parametrize("name", revformer.__all__)
def test_its_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = inspect.getdoc(getattr(revformer, name))
    names = {"revformer": revformer, "torch": torch, "nn": torch.nn, "F": torch.nn.functional}
    names |= {"Path": Path, "peft": peft, "transformers": transformers, "__name__": __name__}
    if "(name)" in text:
        names["name"] = save_base(tmp_path / "base")
    if '"run"' in text:
        train(tmp_path / "run", "trainer.steps=1")
    example = doctest.DocTestParser().get_doctest(text, names, name, None, None)
    failed, attempted = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example)
    assert attempted
    assert not failed


def has_arguments(name):
    """The fields of the config classes are explained one by one."""
    value = getattr(revformer, name)
    is_plain_class = isinstance(value, type) and issubclass(value, Exception | dict)
    return not (is_dataclass(value) or is_plain_class)


@pytest.mark.parametrize("name", [*filter(has_arguments, revformer.__all__)])
def test_each_of_its_arguments_is_explained(name):
    text = inspect.getdoc(value := getattr(revformer, name))
    assert [a for a in inspect.signature(value).parameters if f"{a}: " not in text] == []


def test_editors_see_every_option_of_our_own_models():
    own = {field.name for field in fields(revformer.ModelConfig)} - {"vocab_size"}
    own -= {key[6:] for key, rules in RULES.items() if rules.of_pretrained and "memory" not in key}
    assert revformer.ModelOptions.__annotations__.keys() == own
