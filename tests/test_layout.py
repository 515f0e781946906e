"""The rules of the package's layout, read off its source."""

import ast
import builtins
import re
import subprocess
import sys

from revformer import errors
from tests.tiny_runs import ROOT

PACKAGE = ROOT / "revformer"
SOURCES = {path.relative_to(PACKAGE): path.read_text() for path in PACKAGE.rglob("*.py")}
# A part imports only from the floors below its own.
FLOORS = [
    {"drafts", "errors", "migrate", "patching", "torch_private"},
    {"free_memory", "quantizing", "registry", "settings"},
    {"kernels", "data"},
    {"attention", "reversible", "allocator", "streaming"},
    {"models"},
    {"training", "hf"},
    {"rewinding"},
    {"runs"},
    {"cli"},
    {"__init__", "__main__", "train", "evaluate", "export", "generate", "plot", "predict"},
]
FLOOR_OF = {part: number for number, parts in enumerate(FLOORS) for part in parts}


def imports():
    """Each (part, name that it imports), also from inside functions."""
    for path, source in SOURCES.items():
        part = path.parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), f"{path} has a relative import"
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((part, prefix + alias.name) for alias in node.names)


def importers_of(pattern):
    return {part for part, name in imports() if re.match(pattern, name)}


def test_imports_point_downwards():
    arrows = {(part, name.split(".")[1]) for part, name in imports() if name[:10] == "revformer."}
    assert ("models", "reversible") in arrows
    assert [(a, b) for a, b in arrows if a != b and FLOOR_OF[a] <= FLOOR_OF[b]] == []


def test_each_of_these_libraries_has_one_home():
    assert importers_of("hydra|omegaconf") == {"cli"}
    assert importers_of("transformers|peft") == {"hf"}
    assert importers_of("triton") == {"kernels"}
    assert "data" not in importers_of("torch")


def test_private_names_of_torch_stand_in_one_file():
    assert importers_of(r"torch.*\._") == {"torch_private"}
    private = r"torch[\w.]*\._[A-Za-z]|(module|model)\._(parameters|buffers|modules)\b|_orig_mod"
    assert [str(p) for p, source in SOURCES.items() if re.search(private, source)] == [
        "torch_private.py"
    ]


def test_importing_the_package_loads_neither_the_trainer_nor_its_libraries():
    code = "import sys, revformer; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True
    ).stdout.split()
    assert "revformer.models.stack" in loaded
    assert not {"hydra", "transformers", "wandb", "torch._dynamo", "revformer.training"} & set(
        loaded
    )


def test_every_error_that_is_raised_on_purpose_is_ours():
    """Apart from those that Python's protocols ask for, and those that their own file catches."""
    protocols = {
        ("__init__.py", "AttributeError"),
        ("data/sampling.py", "IndexError"),
        ("hf/logits.py", "AttributeError"),
    }
    foreign = set()
    for path, source in SOURCES.items():
        for name in re.findall(r"raise (\w+Error)\b", source):
            if error := getattr(builtins, name, None):
                caught_as = "|".join(base.__name__ for base in error.__mro__)
                if not re.search(rf"except .*\b({caught_as})\b", source):
                    foreign.add((path.as_posix(), name))
    assert foreign == protocols
    ours = [value for value in vars(errors).values() if isinstance(value, type)]
    assert all(issubclass(error, errors.RevformerError) for error in ours)
