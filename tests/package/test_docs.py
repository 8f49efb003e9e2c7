"""The examples in the docstrings and in the manual run."""

import doctest
import importlib
import pkgutil
import re

import pytest
import torch

import regdeep_native

from ..helpers import ROOT, run_on_two_ranks

pytest.importorskip("sklearn")
pytest.importorskip("matplotlib")

PACKAGES = [m.name for m in pkgutil.iter_modules(regdeep_native.__path__) if m.name[0] != "_"]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
CODE = {
    page.name: re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)
    for page in PAGES
}


@pytest.mark.parametrize("name", PACKAGES)
def test_docstrings(name):
    package = importlib.import_module(f"regdeep_native.{name}")
    public = {item: getattr(package, item) for item in package.__all__}
    names = {"torch": torch, **vars(regdeep_native), **public}
    runner = doctest.DocTestRunner()
    for item, value in public.items():
        assert value.__doc__, f"{item} has no docstring"
        for test in doctest.DocTestFinder().find(value, item, globs=names):
            report = []
            assert runner.run(test, out=report.append).failed == 0, "".join(report)


@pytest.mark.parametrize("page", [name for name, blocks in CODE.items() if blocks])
def test_the_manuals_code(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = "\n".join(CODE[page])
    for peer in re.findall(r"^import (kornia|transformers)", source, re.M):
        pytest.importorskip(peer, exc_type=ImportError)
    if page == "distributed.md":
        (tmp_path / "train.py").write_text(source, encoding="utf-8")
        run_on_two_ranks(tmp_path / "train.py")
    else:
        exec(compile(source, page, "exec"), {"__name__": "manual"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [title.lower().replace(" ", "-") for title in titles]
