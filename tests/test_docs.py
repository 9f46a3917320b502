"""Every relative link in the README, the changelog and the manual leads somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *MANUAL]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    targets = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    return [target for target in targets if not re.match(r"\w+:", target)]


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_its_links_resolve(page):
    assert [link for link in links(page) if not resolves(page, link)] == []


def test_a_missing_page_or_heading_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# The `--json` file\n[a](#the---json-file) [b](#gone) [c](gone.md)\n")
    assert [link for link in links(page) if not resolves(page, link)] == ["#gone", "gone.md"]


def test_the_pages_that_code_and_settings_name_exist():
    folders = "tunecli", "benchmarks", "configs", "workloads", "examples"
    files = [f for d in folders for f in (ROOT / d).rglob("*") if f.suffix in (".py", ".yaml")]
    named = {page for f in files for page in re.findall(r"docs/[\w-]+\.md", f.read_text("utf-8"))}
    assert named and [page for page in named if not (ROOT / page).exists()] == []
