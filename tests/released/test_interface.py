"""A program that was written against a release keeps working."""

import json

import pytest

from tests.released import interface
from tests.tiny_runs import command


@pytest.fixture
def released(release):
    return json.loads((release / "interface.json").read_text())


def accepts_the_same_calls(before, now):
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
        ("a d=3 b=1 *c=2", False),
        ("a b=2 *c=2", False),
        ("a b=1", False),
        ("a b=1 *c=2 *d", False),
    ],
)
def test_arguments_may_be_added_but_not_moved_changed_or_required(now, accepts):
    assert accepts_the_same_calls(["a", "b=1", "*c=2"], now.split()) == accepts


def test_released_names_take_their_released_arguments(released):
    now = interface.names()
    assert released["names"].keys() - now.keys() == set()
    for name, before in released["names"].items():
        assert accepts_the_same_calls(before, now[name]), (name, before, now[name])


def test_released_keys_keep_their_defaults_and_groups_their_choices(released, tmp_path):
    now = interface.keys(command("revformer.train", "--cfg", "job", cwd=tmp_path).stdout)
    assert {key: now.get(key, "gone") for key in released["keys"]} == released["keys"]
    assert set(released["choices"]) <= set(interface.choices())


def test_released_flags_keep_their_defaults_and_choices(released):
    now = interface.flags()
    assert {flag: now.get(flag) for flag in released["flags"]} == released["flags"]
