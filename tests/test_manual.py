"""The manual's examples and the notebooks run."""

import re
import shlex
from pathlib import Path

import nbclient
import nbformat
import pytest

from dare.reading.spec import Spec

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if blocks(p, "python")], ids=lambda page: page.name
)
def test_python_examples(page, tmp_path, monkeypatch):
    import dare

    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "manual"}
    exec("\n".join(blocks(page, "python")), namespace)
    for value in namespace.values():
        if isinstance(value, dare.Result):
            assert set(value.table["status"]) == {"ok"}


def test_specs_and_commands(tmp_path, cli):
    specs = [text for page in PAGES for text in blocks(page, "toml")]
    specs += [path.read_text(encoding="utf-8") for path in ROOT.glob("experiments/specs/*.toml")]
    for text in specs:
        (tmp_path / "spec.toml").write_text(text, encoding="utf-8")
        assert Spec.read(tmp_path / "spec.toml").experiment().cells()
    (tmp_path / "experiments").symlink_to(ROOT / "experiments")
    lines = [line for page in PAGES for text in blocks(page, "sh") for line in text.splitlines()]
    for line in lines:
        if re.match(r"dare (sweep|adapt)(?!.*\$)", line):
            assert cli(*shlex.split(line, comments=True)[1:], "--dry-run")[0] == 0, line


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


def test_notebooks(tmp_path):
    """One kernel runs them all, so that they share their compiled code."""
    paths = sorted(ROOT.glob("experiments/notebooks/*.ipynb"))
    book = nbformat.v4.new_notebook()
    for path in paths:
        book.cells += [nbformat.v4.new_code_cell("%reset -f"), *nbformat.read(path, 4).cells]
    nbclient.NotebookClient(book, timeout=200, resources={"metadata": {"path": tmp_path}}).execute()
    shown = str([cell.get("outputs") for cell in book.cells])
    assert len(paths) == 4
    assert all(part in shown for part in ("<table", "data:image/png", '<progress value="1.000"'))
