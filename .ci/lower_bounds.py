"""Run pytest, with these arguments, on the oldest Python and the oldest dependencies that pyproject.toml admits.

That Python must be on the PATH, as `python3.11` is. The bound of torch itself is not tested here.
"""

import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

ROOT = Path(__file__).resolve().parents[1]
ENVIRONMENT = ROOT / ".venv-lower-bounds"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
TORCH = "torch==2.13.0"
TEST_TOOLS = ("hypothesis", "pytest", "pytest-xdist")


def lower_bound(limits: SpecifierSet) -> str:
    (bound,) = (limit.version for limit in limits if limit.operator == ">=")
    return bound


def oldest_releases() -> list[str]:
    requirements = [Requirement(text) for text in PROJECT["dependencies"]]
    return [f"{needed.name}=={lower_bound(needed.specifier)}" for needed in requirements if needed.name != "torch"]


def main() -> int:
    name = f"python{lower_bound(SpecifierSet(PROJECT['requires-python']))}"
    if shutil.which(name) is None:
        sys.exit(f"{name} is not on the PATH, so the lower bounds cannot be tested")
    subprocess.check_call([name, "-m", "venv", ENVIRONMENT])
    python = ENVIRONMENT / "bin" / "python"
    install = [python, "-m", "pip", "install", "--quiet"]
    subprocess.check_call([*install, TORCH])
    subprocess.check_call([*install, *oldest_releases(), *TEST_TOOLS, "--editable", ROOT])
    return subprocess.call([python, "-m", "pytest", *sys.argv[1:]], cwd=ROOT)


if __name__ == "__main__":
    sys.exit(main())
