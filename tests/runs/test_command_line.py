import io
import logging
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
import torch
from pydantic import BaseModel

from torch_cfd._support import plugins
from torch_cfd._support.command_line import Parser, given, user_path
from torch_cfd._support.progress import progress
from torch_cfd.errors import InputError


class Example(BaseModel):
    sizes: tuple[float, ...] = (1.0,)
    smooth: bool = True
    equation: str = "burgers"
    parameters: dict = {}


def call(command, *words):
    parser = Parser("tool")
    child = parser.add_subparsers(required=True).add_parser("do")
    child.set_defaults(command=command)
    child.add_argument("data", nargs="?", type=user_path, default=Path("default.h5"))
    child.add_argument("--count", type=int, default=1)
    child.add_output(None)
    child.add_settings("example", Example())
    return parser.run(list(words))


def parsed(*words):
    seen = []
    assert call(seen.append, "do", *words) == 0
    return seen[0]


@pytest.mark.parametrize("name", ["torch-cfd", "data-gen info", "fno train", "finetune", "spectral-refiner"])
def test_every_command_has_a_version_and_reads_toml(run, name):
    assert version("spectral-refiner") in run(name, "--version")
    Path("typo.toml").write_text("epohcs = 3")
    assert "no setting 'epohcs'" in run(name.replace("torch-cfd", "torch-cfd plot"), "--config", "typo.toml", status=1)


@pytest.mark.parametrize("lead", [["--config"], []])
def test_flags_override_the_file_whose_paths_start_at_its_folder(tmp_path, lead):
    path = tmp_path / "job.toml"
    path.write_text('data = "a.h5"\nout = "b.h5"\ncount = 3\noverwrite = true\nsmooth = false\nsizes = [-1e-9, 2]')
    options = parsed(*lead, str(path), "--count", "4")
    assert (options.data, options.out) == (tmp_path / "a.h5", tmp_path / "b.h5")
    assert (options.count, options.overwrite) == (4, True)
    assert Example(**given(options, Example)) == Example(sizes=(-1e-9, 2), smooth=False)


def test_unknown_flags_are_the_equations_parameters(tmp_path):
    path = tmp_path / "job.toml"
    path.write_text("stretching = [[-1, 1], [2, -2]]\nshear = [0, 0]")
    options = parsed("--shear", "1", "-.5", "mine.h5", "--kill-rate=0.1", "--config", str(path))
    assert options.parameters == {"stretching": [[-1, 1], [2, -2]], "shear": [1, -0.5], "kill_rate": 0.1}
    assert options.data == Path("mine.h5")


def test_only_the_command_line_imports_code(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("beside_me.py").write_text("from torch_cfd import Burgers\nclass Mine(Burgers): pass\nnumber = 3")
    Path("job.toml").write_text('equation = "beside_me:Mine"')
    assert call(print, "do", "job.toml") == 1
    assert "Pass --equation beside_me:Mine" in capsys.readouterr().err
    assert "beside_me" not in sys.modules
    assert parsed("job.toml", "--equation", "beside_me:Mine").equation == "beside_me:Mine"
    assert call(print, "do", "--equation", "beside_me:number") == 1
    for reference in ("beside_me:Other", "nowhere_at_all:Mine", "beside_me.py"):
        with pytest.raises(InputError, match=reference):
            plugins.load(reference)


def talk(options):
    logging.getLogger("fno.training").info("news")
    logging.getLogger("torch_cfd.runs").warning("careful")
    with progress("working", 2) as bar:
        bar.set_postfix_str("halfway")


def test_logs_become_lines_and_bars_stay_out_of_pipes(capsys):
    call(talk, "do")
    assert capsys.readouterr() == ("news\n", "tool: warning: careful\n")
    for words in (["--quiet", "do"], ["do", "--quiet"]):
        call(talk, *words)
        assert capsys.readouterr() == ("", "tool: warning: careful\n")


@pytest.mark.parametrize("quiet", [False, True])
def test_a_terminal_gets_a_bar_unless_quiet(monkeypatch, quiet):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    call(talk, "do", *(["--quiet"] if quiet else []))
    assert ("halfway" in terminal.getvalue()) != quiet


def fill_the_gpu(options):
    raise torch.OutOfMemoryError("Tried to allocate 80 GiB.\nSee the documentation.")


@pytest.mark.parametrize(
    "command", [lambda _: torch.empty(2**60, dtype=torch.int8), lambda _: np.empty(2**58), fill_the_gpu]
)
def test_running_out_of_memory_is_one_line(capsys, command):
    assert call(command, "do") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "out of memory" in line


def test_a_fault_of_the_program_keeps_its_traceback():
    with pytest.raises(RuntimeError, match="size"):
        call(lambda _: torch.ones(2) + torch.ones(3), "do")
