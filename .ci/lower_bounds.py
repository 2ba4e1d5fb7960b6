"""Run pytest, with these arguments, on the oldest release of each dependency that pyproject.toml admits.

They go into an environment that lies over the running one, which supplies the test tools and torch. Older builds of
torch are several gigabytes, so its own bound is not tested here.
"""

import os
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parents[1]
ENVIRONMENT = ROOT / ".venv-lower-bounds"


def oldest_releases() -> list[str]:
    with (ROOT / "pyproject.toml").open("rb") as file:
        requirements = [Requirement(text) for text in tomllib.load(file)["project"]["dependencies"]]
    pins = []
    for requirement in requirements:
        (bound,) = (limit.version for limit in requirement.specifier if limit.operator == ">=")
        if requirement.name != "torch":
            pins.append(f"{requirement.name}=={bound}")
    return pins


def main() -> int:
    venv.create(ENVIRONMENT, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(ENVIRONMENT)}))
    (packages / "beneath.pth").write_text(sysconfig.get_path("purelib") + "\n", "utf-8")
    python = ENVIRONMENT / "bin" / "python"
    subprocess.check_call([python, "-m", "pip", "install", "--quiet", *oldest_releases(), "--editable", ROOT])
    # Packages beneath announce pytest plugins that their older releases above may lack.
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    plugins = ["-p", "xdist", "-p", "hypothesispytest"]
    return subprocess.call([python, "-m", "pytest", *plugins, *sys.argv[1:]], cwd=ROOT, env=environment)


if __name__ == "__main__":
    sys.exit(main())
