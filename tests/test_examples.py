import re
import runpy
from pathlib import Path

import pytest

import torch_cfd as cfd


def example(name):
    return runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py"))


def test_recover_parameters():
    result = example("recover_parameters")
    assert result["viscosity"] == pytest.approx(0.05, rel=1e-3)
    assert result["source_error"] < 1e-3


def test_optimise_initial_condition():
    assert example("optimise_initial_condition")["miss"] < 1e-3


def test_train_closure():
    result = example("train_closure")
    assert result["after"] < 0.95 * result["before"]


def test_new_equation():
    assert example("new_equation")["miss"] < 1e-5


@pytest.mark.parametrize("page", ["solver.md", "equations.md"])
def test_the_solver_s_pages_run(page, tmp_path):
    text = (Path(__file__).parents[1] / "docs" / page).read_text(encoding="utf-8")
    script = tmp_path / "page.py"
    script.write_text("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), encoding="utf-8")
    result = runpy.run_path(str(script))
    energies = cfd.diagnostics.energy(result["flow"], result["w" if page == "solver.md" else "frames"])
    assert energies.isfinite().all() and energies.min() > 0
