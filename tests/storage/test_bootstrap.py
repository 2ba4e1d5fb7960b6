"""bootstrap.py, with its installation step left out."""

import importlib.util
import shutil
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses shell scripts as programs")


@pytest.fixture
def bootstrap(tmp_path, monkeypatch):
    for name in ("bootstrap.py", "pyproject.toml", ".python-version"):
        shutil.copy(Path(__file__).parents[2] / name, tmp_path)
    spec = importlib.util.spec_from_file_location("bootstrap", tmp_path / "bootstrap.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.install = lambda: None
    module.ON_WINDOWS = True  # so that it waits for the command, and does not replace this process
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr("sys.argv", ["bootstrap.py", "python", "-c", "raise SystemExit(7)"])
    return module


def test_an_old_python_is_told_so_and_leaves_nothing_behind(bootstrap):
    bootstrap.OLDEST_PYTHON = (3, 99)
    with pytest.raises(SystemExit, match=r"needs Python 3\.99 or later"):
        bootstrap.main()
    assert not bootstrap.ENVIRONMENT.exists()


def test_an_environment_with_an_old_python_is_made_anew_and_runs_the_command(bootstrap):
    bootstrap.PROGRAMS.mkdir(parents=True)
    (bootstrap.ENVIRONMENT / "pyvenv.cfg").write_text("version = 3.11.0\n")
    bootstrap.PYTHON.write_text("#!/bin/sh\nexit 1\n")
    bootstrap.PYTHON.chmod(0o755)
    with pytest.raises(SystemExit) as stop:
        bootstrap.main()
    assert stop.value.code == 7


def test_a_python_newer_than_the_tested_one_gives_way_to_that(bootstrap, tmp_path, monkeypatch, capsys):
    bootstrap.TESTED_PYTHON = "3.2"
    assert bootstrap.interpreter() == sys.executable
    assert "python3.2" in capsys.readouterr().err
    tested = tmp_path / "python3.2"
    tested.touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert bootstrap.interpreter() == str(tested)
    bootstrap.TESTED_PYTHON = "3.99"
    assert bootstrap.interpreter() == sys.executable
