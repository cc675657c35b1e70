import ast
import re
import runpy

import pytest

import perfkit
from manual import PAGES, ROOT, blocks

API = ROOT / "docs/api.md"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), (path, anchor)


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


@pytest.fixture(scope="module")
def writer():
    return runpy.run_path(ROOT / "docs/write_api.py")


def test_the_api_reference_is_current(writer):
    assert API.read_text(encoding="utf-8") == writer["page"](), "Run python docs/write_api.py"


def test_the_api_reference_has_every_name_and_method_and_is_no_program():
    names = {f"perfkit{name.lower()}" for name in perfkit.__all__}
    assert names | {"checkpointersave", "checkpointerpreempted", "perfkitkernelsattention"} <= anchors(API)
    assert blocks(API, "pycon") and not blocks(API)


def test_a_docstring_becomes_markdown(writer):
    docstring = """Add.

Args:
    x: A number,
        such as: 1.
    *rest: More.

Returns:
    The sum.

Prose again.

Example:
    For one:
    >>> add(1)
    1"""
    assert list(writer["markdown"](docstring)) == [
        "Add.",
        "**Args**",
        "- `x`: A number, such as: 1.\n- `*rest`: More.",
        "**Returns**",
        "The sum.",
        "Prose again.",
        "**Example**",
        "For one:",
        "```pycon\n>>> add(1)\n1\n```",
    ]


def test_troubleshooting_quotes_real_messages():
    nodes = (node for file in ROOT.glob("perfkit/**/*.py") for node in ast.walk(ast.parse(file.read_text())))
    texts = "\n".join(node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    quoted = re.findall(r"^\| `(.*?)` \|", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    assert quoted
    assert [words for words in quoted if words not in texts] == []
