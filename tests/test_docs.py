"""The manual's examples and the example scripts run."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in page.read_text()
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_examples_run_and_print_no_nan(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    exec(compile("\n".join(blocks), page.name, "exec"), {"__name__": "__main__"})
    assert not re.search(r"\bnan\b", capsys.readouterr().out, re.IGNORECASE)


def test_the_example_scripts(data_dir, tmp_path, capsys):
    runpy.run_path(str(ROOT / "examples/mnist_500.py"))["main"](data_dir, 1, 2, 200)
    errors = re.findall(r"([\d.]+)% test error", capsys.readouterr().out)
    assert len(errors) == 2 and max(map(float, errors)) < 50
    runpy.run_path(str(ROOT / "examples/filters.py"))["main"](data_dir, tmp_path / "f.png", 200, 1)
    assert (tmp_path / "f.png").stat().st_size > 10_000
