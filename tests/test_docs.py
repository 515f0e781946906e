"""The manual names all that exists, and nothing that does not."""

import ast
import re

import revformer
from revformer.runs.config import RULES
from tests.released import interface
from tests.tiny_runs import ROOT

PAGES = {page: page.read_text() for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"))}
MANUAL = {page: text for page, text in PAGES.items() if page.name != "CHANGELOG.md"}
CODE = [
    code for text in MANUAL.values() for code in re.findall(r"```.*?```|`.+?`", text, re.DOTALL)
]


def found_in_code(pattern):
    matches = {match for code in CODE for match in re.findall(pattern, code)}
    assert matches
    return matches


def test_the_tables_of_keys_list_each_key_under_its_own_section():
    intro, *sections = PAGES[ROOT / "docs/configuration.md"].split("\n## ")
    listed = {key for key in RULES if f"`{key}`" in intro and "." not in key}
    for section in sections:
        first_cells = "".join(re.findall(r"^\| (`.*?) \|", section, re.MULTILINE))
        listed |= {f"{section.split()[0]}.{name}" for name in re.findall(r"`(\w+)`", first_cells)}
    assert listed == RULES.keys()


def test_every_public_name_is_shown():
    assert set(revformer.__all__) - found_in_code(r"\w+") == set()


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


def test_links_lead_to_a_file_and_a_heading():
    links = [
        (p, link) for p, text in PAGES.items() for link in re.findall(r"\]\((?!http)(.+?)\)", text)
    ]
    assert links
    for page, link in links:
        path, _, anchor = link.partition("#")
        target = (page.parent / path).resolve() if path else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", PAGES[target], re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings
            ], link
