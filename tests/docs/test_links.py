import re

import pytest
from docs.pages import PAGES, ROOT, prose

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def links(page):
    """The file and the anchor of each relative link."""
    targets = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "code", prose(page)))
    parts = [target.partition("#") for target in targets if "://" not in target]
    return [((page.parent / path).resolve() if path else page, anchor) for path, _, anchor in parts]


def anchors(page):
    """As GitHub makes them from headings. A repeated one gets a number."""
    names = [
        re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", prose(page))
    ]
    return {f"{name}-{earlier}" if (earlier := names[:at].count(name)) else name for at, name in enumerate(names)}


@every_page
def test_every_link_and_anchor_resolves(page):
    broken = [
        f"{file.name}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert not broken


@every_page
def test_every_file_of_the_project_that_is_named_exists(page):
    named = re.findall(r"(?<![\w/])(?:tests|examples|benchmarks|src)/[\w/.]*\w", page.read_text(encoding="utf-8"))
    assert not [path for path in named if not (ROOT / path).exists()]


def test_the_readme_leads_to_every_page():
    readme, *others = PAGES
    assert not set(others) - {file for file, _ in links(readme)}


def test_nothing_tells_pip_to_find_the_project_by_name():
    files = [*PAGES, *ROOT.glob("src/**/*.py"), *ROOT.glob("examples/*.py")]
    assert not [file for file in files if re.search(r"tokenloom\[|install \W?tokenloom", file.read_text("utf-8"))]
