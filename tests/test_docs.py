"""The manual's examples run, and its links lead somewhere."""

import doctest
import pkgutil
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from cli_support import run

import anchorkit as ak

ROOT = Path(__file__).resolve().parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def pages_with(language):
    return pytest.mark.parametrize(
        "page", [page for page in PAGES if blocks(page, language)], ids=lambda page: page.name
    )


@pages_with("python")
def test_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(blocks(page, "python"))
    for extra in re.findall(r"^(?:import|from) (torch|onnx)", code, re.M):
        pytest.importorskip(extra)
    # Examples that need files use those of `anchorkit demo demo`.
    if "demo/" in code:
        assert run("demo", "demo").exit_code == 0
    exec(compile(code, page.name, "exec"), {"__name__": "__main__"})


@pages_with("console")
def test_commands_print_what_is_shown(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run("demo", "demo").exit_code == 0
    for block in blocks(page, "console"):
        for command, shown in re.findall(
            r"^\$ anchorkit (.*demo/.*)\n((?:(?!\$).*\n)*)", block, re.M
        ):
            result = run(*shlex.split(command))
            assert result.exit_code in (0, 1)
            for passage in shown.split("...\n"):
                assert outline(passage) in outline(result.stdout)


def api_names():
    return re.findall(r"^::: (.*)", (ROOT / "docs/api.md").read_text("utf-8"), re.M)


def test_the_api_reference_shows_every_public_name():
    assert {f"anchorkit.{name}" for name in ak.__all__} <= set(api_names())


def public_objects():
    """What the API reference shows, and the members of its classes."""
    for name in api_names():
        yield name, (found := pkgutil.resolve_name(name))
        for member in vars(found) if isinstance(found, type) else ():
            if not member.startswith("_"):
                yield f"{name}.{member}", vars(found)[member]


def test_docstring_examples_run(tmp_path, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    assert run("demo", "demo").exit_code == 0
    runner, parser = doctest.DocTestRunner(), doctest.DocTestParser()
    for name, found in public_objects():
        runner.run(parser.get_doctest(found.__doc__ or "", {"ak": ak, "np": np}, name, None, None))
    assert runner.tries > 50
    assert runner.failures == 0


def outline(text):
    """Without line breaks and figures, whose last digits differ between processors."""
    return re.sub(r"<?\d[\d.]*", "0", " ".join(text.split()))


def anchors(page):
    """The ids that GitHub and MkDocs give to the page's headings."""
    prose = re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.M | re.S)
    headings = re.findall(r"^#+ (.*)", prose, re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8"))
    for path, anchor in links:
        target = page.parent / (path or page.name)
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
