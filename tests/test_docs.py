import re

import revformer
from revformer.runs.config import RULES
from tests.tiny_runs import ROOT

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def test_every_setting_and_public_name_is_documented():
    settings = (ROOT / "docs" / "configuration.md").read_text()
    assert [
        k for k in RULES if f"`{k}`" not in settings and f"`{k.partition('.')[2]}`" not in settings
    ] == []
    manual = "".join(page.read_text() for page in PAGES)
    assert [name for name in revformer.__all__ if name not in manual] == []
    assert all(hasattr(revformer, name) for name in revformer.__all__)


def test_links_between_pages_lead_somewhere():
    links = [
        (page, link)
        for page in PAGES
        for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    ]
    assert links
    assert [link for page, link in links if not (page.parent / link).exists()] == []
