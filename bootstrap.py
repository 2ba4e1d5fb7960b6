"""Run a command in this project's own environment, setting that up first where needed.

python3 bootstrap.py spectral-refiner
python3 bootstrap.py pytest
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
ON_WINDOWS = os.name == "nt"
PROGRAMS = ENVIRONMENT / ("Scripts" if ON_WINDOWS else "bin")
PYTHON = PROGRAMS / ("python.exe" if ON_WINDOWS else "python")
OLDEST_PYTHON = (3, 11)
TESTED_PYTHON = (ROOT / ".python-version").read_text("utf-8").strip()
"""The newest for which every dependency has a build."""


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    stamp = ENVIRONMENT / "installed.toml"
    project = (ROOT / "pyproject.toml").read_bytes()
    if not (PYTHON.exists() and stamp.exists() and stamp.read_bytes() == project):
        if not environment_is_usable():
            create_environment()
        install()
        stamp.write_bytes(project)
    run(sys.argv[1], sys.argv[2:])


def environment_is_usable() -> bool:
    """Ask its interpreter, which need not be the one that runs this script or the one that pyvenv.cfg names."""
    with contextlib.suppress(OSError):
        return subprocess.call([str(PYTHON), "-c", f"import sys; sys.exit(sys.version_info < {OLDEST_PYTHON})"]) == 0
    return False


def create_environment() -> None:
    if sys.version_info < OLDEST_PYTHON:
        needed = "{}.{}".format(*OLDEST_PYTHON)
        found = "{}.{}".format(*sys.version_info)
        sys.exit(f"This project needs Python {needed} or later, and this is {found}. Try python{needed} bootstrap.py.")
    stale = (ENVIRONMENT / "pyvenv.cfg").exists()
    if stale:
        print(f"The Python in {ENVIRONMENT} is too old or gone, so that environment is made anew.", file=sys.stderr)
    options = ["--without-pip", "--clear"] if stale else ["--without-pip"]
    run_module(interpreter(), "venv", *options, str(ENVIRONMENT))


def interpreter() -> str:
    """This one, unless it is newer than the tested one and that is at hand."""
    if sys.version_info[:2] <= tuple(map(int, TESTED_PYTHON.split("."))):
        return sys.executable
    name = f"python{TESTED_PYTHON}"
    tested = shutil.which(name)
    if tested is None:
        print(f"A dependency may have no build for this Python. If so, delete .venv and use {name}.", file=sys.stderr)
    return tested or sys.executable


def install() -> None:
    run_module(str(PYTHON), "ensurepip", "--default-pip")
    run_module(str(PYTHON), "pip", "install", "--editable", f"{ROOT}[test]")


def run_module(python: str, *arguments: str) -> None:
    """Run `python -m`, and exit with its status if it fails."""
    status = subprocess.call([python, "-m", *arguments])
    if status:
        sys.exit(status)


def run(name: str, arguments: list) -> None:
    """Hand over to a command of the environment, and exit with its status."""
    program = shutil.which(name, path=PROGRAMS)
    if program is None:
        sys.exit(f"there is no command {name} in {PROGRAMS}")
    os.environ["PATH"] = os.pathsep.join([str(PROGRAMS), *os.get_exec_path()])  # for those that torchrun starts
    if ON_WINDOWS:  # there execv would return to the prompt at once, without the status
        signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is for the command
        sys.exit(subprocess.call([program, *arguments]))
    os.execv(program, [program, *arguments])


if __name__ == "__main__":
    main()
