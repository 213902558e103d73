"""The manual's generated page, and its links."""

import json
import re
import runpy

import pytest
from support import ROOT

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "protocol/SPEC.md"]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.S)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def test_the_reference_is_what_the_code_gives():
    written = runpy.run_path(str(ROOT / "docs/reference.py"))["page"]()
    assert "`early_stopping.patience`" in written and "`should_stop`" in written
    assert written == (ROOT / "docs/reference.md").read_text(), "Run `make reference`."


def test_the_papers_tables_are_what_was_recorded():
    papers = runpy.run_path(str(ROOT / "docs/papers.py"))
    runs, written = json.loads(papers["RECORD"].read_text()), papers["PAGE"].read_text()
    assert papers["page"](runs) == written != papers["page"](runs[1:]), "Run docs/papers.py."


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
