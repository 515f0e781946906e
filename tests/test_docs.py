"""The manual names all that exists, and nothing that does not."""

import ast
import re
import runpy

import revformer
from revformer.runs.config import RULES
from tests.released import interface
from tests.tiny_runs import ROOT

PAGES = {page: page.read_text() for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"))}
MANUAL = {page: text for page, text in PAGES.items() if page.name != "CHANGELOG.md"}
CODE = [
    code for text in MANUAL.values() for code in re.findall(r"```.*?```|`.+?`", text, re.DOTALL)
]


def found_in_code(pattern):
    matches = {match for code in CODE for match in re.findall(pattern, code)}
    assert matches
    return matches


def test_the_table_of_keys_is_up_to_date_and_whole():
    page = runpy.run_path(ROOT / "docs/reference/write.py")["page"]()
    assert page == PAGES[ROOT / "docs/reference/keys.md"], "run `make docs`"
    assert {*re.findall(r"(?m)^\| `(.+?)`", page)} == RULES.keys()


def test_every_public_name_is_in_the_api_reference():
    listed = re.findall(r"::: revformer\.(\w+)", PAGES[ROOT / "docs/reference/api.md"])
    assert sorted(listed) == sorted(revformer.__all__)


def test_the_keys_names_flags_and_experiments_that_are_shown_exist():
    keys = found_in_code(r"(?<![\w./+])((?:data|task|trainer|optim|wandb)\.\w+|model\.\w+(?==))")
    assert keys - RULES.keys() == set()
    modules = {path.stem for path in (ROOT / "revformer").iterdir()}
    names = found_in_code(r"(?<![\w./{])revformer\.(\w+)") - modules
    assert [name for name in names if not hasattr(revformer, name)] == []
    experiments = {path.stem for path in ROOT.glob("conf/experiment/*.yaml")}
    assert found_in_code(r"\+experiment=([a-z]\w+)") - experiments == {"mine"}
    commands = found_in_code(r"python -m revformer\.(?!train)(\w+)(.*)")
    flags = {
        f"{name} {flag}" for name, rest in commands for flag in re.findall(r" (--[\w-]+)", rest)
    }
    assert flags - interface.flags().keys() == set()


def test_the_classes_and_methods_that_explain_the_engine_exist():
    defined = set()
    for path in ROOT.glob("revformer/reversible/**/*.py"):
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ClassDef):
                defined |= {
                    node.name,
                    *(f"{node.name}.{getattr(n, 'name', '')}" for n in node.body),
                }
    named = set(re.findall(r"`([A-Z][a-z]\w+(?:\.\w+)?)`", PAGES[ROOT / "docs/engine.md"]))
    assert named - defined - set(revformer.__all__) == {"GradScaler"}
