"""`python -m benchmarks.gpu`: run the tests and benchmarks that need a GPU, and write a report to share."""

import argparse
import os
import platform
import subprocess
import sys
import time
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]
MINUTES = 9.5
"""For everything. A part that is still running then is stopped, and the report says so."""
VARIABLES = {"TQDM_DISABLE": "1"}
TESTS = {
    "The GPU's tests": ["tests/gpu/device_checks.py", "tests/gpu/test_commands.py"],
    "Other tests": ["tests/solver", "tests/models", "tests/refinement", "-k", "cuda"],
}
WORKERS = min(8, os.cpu_count() or 1)
"""The tests spend most of their time compiling on the host."""
SUITES_WITHOUT_PEERS = ("forcings", "modules")
SUITES_WITH_PEERS = ("large", "steps", "gradient", "calls", "closures", "equations", "networks", "accuracy")


def section(title: str, arguments: list[str], deadline: float) -> tuple[str, bool]:
    """Run Python with `arguments` until the `deadline`. Returns a section under `title`, and whether it passed."""
    start = time.monotonic()
    if start >= deadline:
        return f"## {title}\n\nNot run: the time was up.\n", False
    print(f"{title}...", flush=True)
    try:
        done = subprocess.run(
            [sys.executable, "-u", *arguments],
            cwd=ROOT,
            env=VARIABLES | os.environ,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=deadline - start,
        )
        output = done.stdout
        outcome = "Failed, or missed a target," if done.returncode else "Passed"
    except subprocess.TimeoutExpired as stopped:
        output = stopped.stdout or b""
        outcome = "Stopped"
    printed = output.decode(errors="replace").strip()
    text = f"## {title}\n\n{outcome} after {time.monotonic() - start:.0f} s.\n\n````text\n{printed}\n````\n"
    return text, outcome == "Passed"


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description="Exits with 1 unless every part passes.")
    parser.add_argument(
        "--peers", type=Path, default=Path(".venv-peers/bin/python"), help="the peers' Python (default: %(default)s)"
    )
    parser.add_argument(
        "--out", type=Path, default=Path("runs/gpu"), help="a folder whose results are replaced (default: %(default)s)"
    )
    options = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("torch sees no CUDA device")
    deadline = time.monotonic() + 60 * MINUTES
    options.out.mkdir(parents=True, exist_ok=True)
    report = options.out / "report.md"
    system = f"torch {torch.__version__}, CUDA {torch.version.cuda}, Python {platform.python_version()}"
    sections = [f"# {torch.cuda.get_device_name()}\n\n{system}, {platform.platform()}\n"]
    suites = list(SUITES_WITHOUT_PEERS)
    if options.peers.exists():
        suites += SUITES_WITH_PEERS
    else:
        sections.append("The peers are not installed, so their suites were left out.\n")
    parts = {
        title: ["-m", "pytest", "-q", "--tb=short", f"--numprocesses={WORKERS}", *paths]
        for title, paths in TESTS.items()
    }
    flags = ["--device", "cuda", "--peers", str(options.peers.absolute()), "--out", str(options.out.absolute())]
    parts |= {f"The suite `{name}`": ["-m", "benchmarks", name, *flags] for name in suites}
    all_passed = True
    for title, arguments in parts.items():
        text, passed = section(title, arguments, deadline)
        all_passed &= passed
        sections.append(text)
        report.write_text("\n".join(sections), encoding="utf-8")
    print(f"Wrote {report}.")
    return int(not all_passed)


if __name__ == "__main__":
    raise SystemExit(main())
