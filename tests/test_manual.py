"""The tutorials and the two examples that span the packages run as they are printed."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]
TUTORIALS = sorted((ROOT / "docs" / "tutorials").glob("*.md"))
BLOCK = re.compile(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```$', re.MULTILINE | re.DOTALL)


@pytest.fixture
def folder(run, tmp_path, monkeypatch):
    """An empty working folder, from which modules can be imported as in a user's own."""
    monkeypatch.syspath_prepend(tmp_path)
    torch.manual_seed(0)
    yield tmp_path
    for module in tmp_path.glob("*.py"):
        sys.modules.pop(module.stem, None)


@pytest.mark.parametrize("page", TUTORIALS, ids=lambda page: page.stem)
def test_a_tutorial(run, folder, page):
    """A block with a title is a file to save. The pages hold their own assertions."""
    blocks = BLOCK.findall(page.read_text("utf-8"))
    assert any("assert " in code for _, _, code in blocks)
    namespace = {"__name__": "__main__"}
    for language, title, code in blocks:
        if title:
            (folder / title).write_text(code, "utf-8")
        elif language == "sh":
            for line in code.splitlines():
                run(line)
        else:
            exec(compile(code, page.name, "exec"), namespace)


def example(name, most_lines):
    path = ROOT / "examples" / name
    assert len(path.read_text("utf-8").splitlines()) < most_lines
    return runpy.run_path(str(path), run_name="__main__")


def test_own_equation(folder):
    result = example("own_equation.py", most_lines=60)
    assert result["after"] < 1e-4 < result["before"]


def test_own_model(folder):
    pytest.importorskip("neuralop")
    result = example("own_model.py", most_lines=40)
    report = result["report"]
    assert result["scores"]["error"] < result["scores"]["persistence_error"]
    assert report.estimate_before[-1] == pytest.approx(result["scores"].errors["error"][-1], rel=0.5)
    assert report.estimate_after[-1] < 1e-4
