"""`python -m benchmarks.faults`: kill each command at seeded random moments, run it again, and compare.

Every fifth stop is a Ctrl-C, and the others are SIGKILL. It needs a system with `fork`.
"""

import argparse
import contextlib
import importlib
import multiprocessing
import os
import shutil
import signal
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np
import safetensors.numpy
import torch

FLOW = "forced-turbulence --grid 32 --resolution 32 --warmup 3 --dtype float64 --tolerance 1e-6"
COMMANDS = {
    "simulate": ("torch_cfd", f"simulate {FLOW} --frames 400 --out OUT/simulation.h5"),
    "generate": ("data_gen", f"{FLOW} --frames 12 --samples 24 --out OUT/data.h5"),
    "import": ("data_gen", "import foreign.npy --preset forced-turbulence --offset 0.5 --out OUT/imported.h5"),
    "train": ("fno", "train generate/data.h5 --epochs 4 --width 4 --modes 4 --layers 2 --out OUT"),
    "finetune": ("finetune", "--data generate/data.h5 --model train --out OUT/refined.h5"),
}
SLOW_IMPORTS = (
    "finetune.job",
    "fno.training.loop",
    "data_gen.formats.importing",
    "torch_cfd.runs.simulation",
    "torch._dynamo",
    "xarray",
)
"""Loaded before any fork, so that the kills land in the work and not in the imports."""
CTRL_C_EVERY = 5

Arrays = dict[str, np.ndarray]


class Stop(NamedTuple):
    """A signal, so many seconds after a command's start."""

    seconds: float
    signal: int


def command(package: str, line: str) -> None:
    """Run in a child, with small batches and frequent commits, so that a short job has many stages."""
    from data_gen import generation
    from data_gen.formats import importing
    from fno.training import loop
    from torch_cfd.storage import writer

    torch.set_num_threads(1)
    writer.COMMIT_SECONDS = 0.01
    loop.CHECKPOINT_SECONDS = 0.03
    generation.BATCH_BYTES["cpu"] = 3 * 32 * 32 * 8  # three samples
    importing.BLOCK_POINTS = 8 * 32 * 32  # eight frames
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)
    os.dup2(nowhere, 2)
    arguments = line.split()
    if arguments[0] != "import":
        arguments += ["--device", "cpu"]
    raise SystemExit(importlib.import_module(f"{package}.cli").main(arguments))


def run(name: str, folder: str, stop: Stop | None = None) -> int | None:
    """Run one of the `COMMANDS` into a folder, and return its exit status."""
    package, line = COMMANDS[name]
    child = multiprocessing.get_context("fork").Process(target=command, args=(package, line.replace("OUT", folder)))
    child.start()
    assert child.pid
    if stop:
        time.sleep(stop.seconds)
        os.kill(child.pid, stop.signal)
    child.join()
    return child.exitcode


def results(folder: str) -> Arrays:
    """The arrays of every output that has its final name, without timings."""
    arrays = {}
    for path in Path(folder).glob("model.safetensors"):
        arrays |= safetensors.numpy.load_file(path)
    for path in Path(folder).glob("[!.]*.h5"):
        with h5py.File(path) as file:
            arrays |= {name: file[name][:] for name in file if "seconds" not in name and "restart" not in name}
    return arrays


def same(found: Arrays, expected: Arrays) -> bool:
    """Whether two runs agree to rounding."""
    if found.keys() != expected.keys():
        return False
    return all(_agree(found[name], expected[name]) for name in found)


def _agree(found: np.ndarray, expected: np.ndarray) -> bool:
    if found.dtype.kind != "f":
        return np.array_equal(found, expected)
    return np.allclose(found, expected, rtol=1e-12, atol=1e-13, equal_nan=True)


def wrong_results(name: str, kills: int, random: np.random.Generator) -> int:
    """Stop a command until `kills` stops have come in mid-run. Print and return how many left a wrong result."""
    if run(name, name):
        raise SystemExit(f"{name} fails without any fault")
    expected = results(name)
    start = time.perf_counter()
    run(name, f"{name}-again")  # timed now that the kernels are compiled
    seconds = time.perf_counter() - start
    stops = 0
    in_mid_run = 0
    wrong = 0
    while in_mid_run < kills:
        stops += 1
        shutil.rmtree("trial", ignore_errors=True)
        kind = signal.SIGINT if stops % CTRL_C_EVERY == 0 else signal.SIGKILL
        run(name, "trial", Stop(random.uniform(0, seconds), kind))
        left = results("trial")
        if not left:
            in_mid_run += 1
        whole_or_absent = not left or same(left, expected)
        rerun_is_right = run(name, "trial") == 0 and same(results("trial"), expected)
        if not (whole_or_absent and rerun_is_right):
            wrong += 1
    print(f"{name}: {kills} stops in mid-run, {stops - kills} after the end, {wrong} with a wrong result", flush=True)
    return wrong


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.faults", description=__doc__)
    parser.add_argument("--kills", type=int, default=50, help="stops that interrupt each command (default: 50)")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for module in SLOW_IMPORTS:
        importlib.import_module(module)
    random = np.random.default_rng(options.seed)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        np.save("foreign.npy", random.standard_normal((60, 12, 32, 32)))
        wrong = sum(wrong_results(name, options.kills, random) for name in COMMANDS)
    return 1 if wrong else 0


if __name__ == "__main__":
    raise SystemExit(main())
