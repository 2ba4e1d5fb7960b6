"""The checks of the GPU path, in a process of their own: on a CUDA device, or else on an emulated one."""

import subprocess
import sys
from pathlib import Path


def test_the_device_checks_pass():
    checks = Path(__file__).with_name("device_checks.py")
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--numprocesses=0", str(checks)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=checks.parents[2])
    assert done.returncode == 0, done.stdout + done.stderr
