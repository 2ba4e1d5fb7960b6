"""Run a command in this project's own environment, setting that up first where needed.

python3 bootstrap.py spectral-refiner
python3 bootstrap.py pytest
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PROGRAMS = ENVIRONMENT / ("Scripts" if os.name == "nt" else "bin")


def main() -> int:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    installed, wanted = ENVIRONMENT / "installed.toml", (ROOT / "pyproject.toml").read_bytes()
    if not installed.exists() or installed.read_bytes() != wanted:
        venv.create(ENVIRONMENT, with_pip=True, symlinks=os.name != "nt")
        for packages in (["torch==2.13.0"], ["--editable", f"{ROOT}[test]"]):  # the torch that the tests run on
            if status := subprocess.call([PROGRAMS / "python", "-m", "pip", "install", *packages]):
                return status
        installed.write_bytes(wanted)
    try:
        os.execv(PROGRAMS / sys.argv[1], [PROGRAMS / sys.argv[1], *sys.argv[2:]])
    except FileNotFoundError:
        sys.exit(f"there is no command {sys.argv[1]} in {PROGRAMS}")


if __name__ == "__main__":
    sys.exit(main())
