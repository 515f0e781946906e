"""A program that was written against a release keeps working."""

import json
import re

import pytest

from revformer.runs.config import RULES
from tests.released import interface
from tests.released.conftest import RELEASES
from tests.tiny_runs import ROOT, configure

# Removed, and shown by no release's manual.
NEVER_PROMISED = "attend_slice", "learning_rate"


@pytest.fixture
def released(release):
    return json.loads((release / "interface.json").read_text())


def accepts_the_same_calls(before, now):
    """Defaults may change, but an argument that had one must keep one."""

    def plain(arguments):
        return [re.sub("=.*", "=", argument) for argument in arguments]

    before, now = plain(before), plain(now)
    positional = [argument for argument in before if argument[0] != "*"]
    by_keyword = {argument.removeprefix("*") for argument in now}
    added = by_keyword - {argument.removeprefix("*") for argument in before}
    return (
        now[: len(positional)] == positional
        and all(argument.removeprefix("*") in by_keyword for argument in before)
        and all("=" in argument or argument[0] == "*" for argument in added)
    )


@pytest.mark.parametrize(
    ("now", "accepts"),
    [
        ("a b=1 c=2", True),
        ("a b=1 d=3 *c=2 **options", True),
        ("a b=2 *c=2", True),
        ("a d=3 b=1 *c=2", False),
        ("a b *c=2", False),
        ("a b=1", False),
        ("a b=1 *c=2 *d", False),
    ],
)
def test_arguments_may_be_added_but_not_moved_or_required(now, accepts):
    assert accepts_the_same_calls(["a", "b=1", "*c=2"], now.split()) == accepts


def test_documented_names_take_their_released_arguments(released):
    now = interface.names()
    changelog = (ROOT / "CHANGELOG.md").read_text()
    passed_on = [a for a in now["revformer.SelfAttention"] if a[0] == "*"]
    for name, before in released["names"].items():
        is_withdrawn = name not in now and f"`{name.rpartition('.')[2]}` is gone" in changelog
        if before[-1:] == ["**options"] and "**options" not in now.get(name, before):
            before = before[:-1] + passed_on  # which it now spells out
        if not (is_withdrawn or name.endswith(NEVER_PROMISED)):
            assert accepts_the_same_calls(before, now[name]), (name, before, now[name])


def test_released_keys_and_choices_exist_unless_the_changelog_names_them(released):
    gone = (released["keys"].keys() - RULES.keys()) | (
        set(released["choices"]) - set(interface.choices())
    )
    assert [name for name in gone if f"`{name}`" not in (ROOT / "CHANGELOG.md").read_text()] == []


def test_released_flags_exist(released):
    assert released["flags"].keys() - interface.flags().keys() == set()


@pytest.mark.parametrize("release", [r for r in RELEASES if (r / "experiments.json").exists()])
def test_an_experiment_has_its_released_values_unless_the_changelog_names_the_key(
    release, monkeypatch
):
    monkeypatch.chdir(release)
    changed, named = set(), (ROOT / "CHANGELOG.md").read_text()
    for name, before in json.loads((release / "experiments.json").read_text()).items():
        now = configure(
            f"+experiment={name}", *["model.pretrained=base"] * (name == "finetune")
        ).as_keys()
        # The release filled in the last two only when a run started.
        for key in before.keys() - {
            "data.dir",
            "model.pretrained",
            "model.revision",
            "model.base_dtype",
        }:
            changed |= {key} if now.get(key) != before[key] else set()
    assert [key for key in changed if f"`{key}" not in named] == []
