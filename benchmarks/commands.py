"""Whole commands in fresh processes: what users wait for, and the memory that it takes."""

import itertools
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np
import torch

from benchmarks.harness import Bench, Problem, Row
from benchmarks.solver import initial_fields
from fno import load
from fno.data.windows import TrainingWindows, split
from fno.settings import Training
from torch_cfd.diagnostics import relative_error
from torch_cfd.runs.presets import PRESETS
from torch_cfd.stepping.solver import solve
from torch_cfd.storage import Dataset

SAMPLES = 1280
# The high-water mark comes from /proc, because getrusage would include the parent's memory at the fork.
LAUNCHER = """
import atexit, pathlib, runpy, sys
status = lambda: pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
atexit.register(lambda: pathlib.Path("peak").write_text(status()))
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""
FIRST_SOLVE = """
import torch, torch_cfd as cfd
cfd.solve(cfd.NavierStokes2D(cfd.Grid((256, 256)), 1e-3), torch.zeros(256, 256), [0.1], 0.01)
"""
LONG_GRADIENT = """
import torch, torch_cfd as cfd
grid = cfd.Grid((256, 256))
viscosity = torch.tensor(1e-3, requires_grad=True)
initial = cfd.initial.mcwilliams(grid, 0).float().requires_grad_()
cfd.solve(cfd.NavierStokes2D(grid, viscosity), initial, [2.0], 2e-4).square().sum().backward()
assert initial.grad.isfinite().all() and viscosity.grad < 0
"""


def measure(bench: Bench, label: str, command: str = "", script: str = "", **environment: str) -> Row:
    """Run one of our commands, or a Python script, in the scratch folder. It needs Linux."""
    if script:
        (bench.folder / "script.py").write_text(script)
    name, *arguments = shlex.split(command) or [""]
    program = str(Path(sys.executable).with_name(name)) if command else "script.py"
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", LAUNCHER, program, *arguments],
        cwd=bench.folder,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise SystemExit(f"{label} failed:\n{done.stderr[-2000:]}")
    return {
        "case": label,
        "seconds": time.perf_counter() - start,
        "peak MB": int((bench.folder / "peak").read_text()) // 1024,
    }


def startup(bench: Bench) -> Iterator[Row]:
    """Waits, from the start of a fresh process."""
    cache = bench.folder / "kernels"
    yield measure(bench, "`import torch`, for scale", script="import torch")
    yield measure(
        bench, "import and ten steps at 256², first run", script=FIRST_SOLVE, SPECTRAL_REFINER_CACHE=str(cache)
    )
    compiled = {path: path.stat().st_mtime_ns for path in cache.iterdir()}
    yield measure(bench, "the same, second run", script=FIRST_SOLVE, SPECTRAL_REFINER_CACHE=str(cache))
    if compiled != {path: path.stat().st_mtime_ns for path in cache.iterdir()}:
        raise SystemExit("the second run compiled a kernel")
    for name in ("torch-cfd", "data-gen", "fno", "finetune", "spectral-refiner"):
        yield measure(bench, f"`{name} --help`", f"{name} --help")


def memory(bench: Bench) -> Iterator[Row]:
    """The largest single runs."""
    yield measure(bench, "gradient through 10,000 steps at 256², float32", script=LONG_GRADIENT)
    yield measure(
        bench,
        "`simulate` at 256³, float32, 3/2 rule, chosen steps",
        "torch-cfd simulate taylor-green-3d --resolution 256 --frames 2 --spacing 0.02 --device cpu",
    )


def generation(bench: Bench) -> Iterator[Row]:
    """`data-gen forced-turbulence` with 1,280 trajectories. The published recipe's time is extrapolated from 100
    steps.
    """
    command = f"data-gen forced-turbulence --samples {SAMPLES} --out {SAMPLES}.h5 --device {bench.device}"
    ours = measure(bench, f"{SAMPLES} trajectories", command)
    error = _worst_generation_error(bench.folder / f"{SAMPLES}.h5")
    if not error < 1e-5:
        raise SystemExit(f"a generated trajectory errs by {error:.1e} over 8 time units")
    peer, seconds = _fastest_peer_on_published_recipe(bench)
    yield ours | {
        "worst error of 32": error,
        "closest peer": peer,
        "peer, s (extrapolated)": seconds,
        "ratio": seconds / ours["seconds"],
    }


def scaling(bench: Bench) -> Iterator[Row]:
    """Time and memory at a usual size and ten times it, with 100 frames at 64²."""
    for samples in (SAMPLES // 10, SAMPLES):
        path = bench.folder / f"{samples}.h5"
        model = bench.folder / f"model-{samples}"
        if not path.exists():
            command = f"data-gen forced-turbulence --samples {samples} --out {path.name}"
            yield measure(bench, f"generate {samples}", command)
        row = measure(bench, f"train 1 epoch on {samples}", f"fno train {path.name} --epochs 1 --out {model.name}")
        with Dataset(path) as data:
            yield row | {"loader, %": 100 * _loading_seconds(data) / load(model).provenance["seconds"]}
            _write_foreign_files(data, bench.folder)
        for name, kind in (("foreign.npy", ".npy"), ("foreign.mat", "MATLAB v7.3")):
            command = f"data-gen import {name} --preset forced-turbulence --out imported.h5"
            yield measure(bench, f"import {samples} from {kind}", command)
            (bench.folder / name).unlink()
            (bench.folder / "imported.h5").unlink()


def _worst_generation_error(path: Path) -> float:
    """Solve 40 frames of 32 trajectories again, from various starts, on a finer grid with small steps."""
    frames = 40
    with Dataset(path) as data:
        starts = {row: row % (len(data.times) - frames) for row in range(0, SAMPLES, 41)}
        windows = torch.stack([data.read(row, start, start + frames + 1) for row, start in starts.items()]).double()
        fine = data.equation(0, (96, 96))
        converged = solve(fine, fine.grid.resample(windows[:, 0]), [frames * data.spacing], dt=0.02)[:, 0]
    return relative_error(fine.grid.resample(windows[:, -1]), converged).max().item()


def _fastest_peer_on_published_recipe(bench: Bench) -> tuple[str, float]:
    """Its name, and the seconds that it would take for the whole dataset."""
    preset = PRESETS["forced-turbulence"]
    recipe = preset.settings.but(**preset.published)
    batch = 4
    steps = 100
    problem = Problem(recipe, initial_fields(recipe, batch, bench.device), recipe.dt, steps)
    ours = problem.ours(recipe.stepper).cpu()
    timers = {}
    for peer, variant in itertools.product(("exponax", "jax-cfd", "torch-cfd"), ("", "map")):
        timers[f"{peer} {variant}"], result = problem.peer(bench, peer, recipe.stepper, variant)
        if not relative_error(result, ours).max() < 1e-2:
            raise SystemExit(f"the first-order scheme of {peer} disagrees with ours")
    times = bench.race(timers)
    fastest = min(times, key=times.__getitem__)
    all_steps = SAMPLES * recipe.times[-1] / recipe.dt
    return fastest.split()[0], times[fastest] * all_steps / (batch * steps)


def _loading_seconds(data: Dataset) -> float:
    """The time to read one epoch's windows."""
    windows = TrainingWindows(data, split(data).training, Training())
    start = time.perf_counter()
    for _ in windows:
        pass
    return time.perf_counter() - start


def _write_foreign_files(data: Dataset, folder: Path) -> None:
    frames = data.file["vorticity"][:]
    np.save(folder / "foreign.npy", frames)
    with h5py.File(folder / "foreign.mat", "w") as file:
        file["t"] = data.times[:, None]
        reversed_axes = file.create_dataset("u", (len(data.times), *data.shape[::-1], data.samples), frames.dtype)
        for index in range(len(data.times)):
            reversed_axes[index] = frames[:, index].T
