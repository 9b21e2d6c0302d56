import re

import pytest

from tests.docs.blocks import CHECKOUT
from tools.reference import reference

PAGES = sorted([*CHECKOUT.glob("*.md"), *CHECKOUT.glob("docs/*.md")])


def test_the_reference_is_current():
    written = (CHECKOUT / "docs" / "reference.md").read_text(encoding="utf-8")
    assert written.splitlines() == reference().splitlines(), "run `make reference`"


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    def leads_somewhere(name, anchor):
        target = page.parent / name if name else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose(page))
    assert {link for link in links if not leads_somewhere(*link)} == set()
