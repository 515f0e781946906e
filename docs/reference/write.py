"""Write keys.md from the config classes. `make docs` runs this, and a test holds the two equal."""

import ast
import inspect
import json
from dataclasses import fields, is_dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from revformer.runs.config import RULES, RunConfig
from revformer.runs.resolve import DEFAULTS

INTRODUCTION = """<!-- Written by write.py from the docstrings of the config classes. -->

# Config keys

These are the defaults of `python -m revformer.train`. Where a Python class has another, it follows
in brackets. The task, the data and a pretrained model change some of them:
[Configuration](../configuration.md) says how, and `--cfg job` prints those of your command.
"""


def page() -> str:
    sections = {field.name: field.type for field in fields(RunConfig) if is_dataclass(field.type)}
    tables = (_table(title, kind) for title, kind in {"Top level": RunConfig, **sections}.items())
    return "\n".join([INTRODUCTION, *tables])


def _table(title: str, section: Any) -> str:
    lines = [f"## {title}", "", "| key | default | meaning |", "|---|---|---|"]
    for name, meaning in _docstrings(section).items():
        rules = RULES[key := section._prefix + name]
        default = _typed(value := DEFAULTS.values.get(key, rules.default))
        default += f" ({_typed(rules.default)})" * (value != rules.default)
        meaning += f" One of {', '.join(map(_typed, rules.choices))}." * bool(rules.choices)
        meaning += f" At most {rules.most:,}." if rules.most else ""
        lines.append(f"| `{key}` | {default} | {meaning} |")
    return "\n".join(lines) + "\n"


def _docstrings(section: Any) -> dict[str, str]:
    """Python discards the docstring of a field, so it is read from the source."""
    (definition,) = ast.parse(inspect.getsource(section)).body
    return {
        ast.unparse(field.target): " ".join(ast.literal_eval(following.value).split())
        for field, following in pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(following, ast.Expr)
    }


def _typed(value: Any) -> str:
    return "`" + json.dumps(value, separators=(",", ":")).replace('"', "") + "`"


if __name__ == "__main__":
    Path(__file__).with_name("keys.md").write_text(page(), "utf-8")
