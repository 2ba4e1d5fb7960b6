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
from collections.abc import Callable
from pathlib import Path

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


def command(package: str, line: str) -> None:
    """Run in a child, with small batches and frequent commits, so that a short job has many stages."""
    from data_gen import generation
    from data_gen.formats import importing
    from fno.training import loop as training
    from torch_cfd.storage import writer

    torch.set_num_threads(1)
    writer.COMMIT_SECONDS, training.CHECKPOINT_SECONDS = 0.01, 0.03
    generation.BATCH_BYTES["cpu"], importing.BLOCK_POINTS = 3 * 32 * 32 * 8, 2**13
    quiet = os.open(os.devnull, os.O_WRONLY)
    os.dup2(quiet, 1)
    os.dup2(quiet, 2)
    raise SystemExit(
        importlib.import_module(f"{package}.cli").main(
            [*line.split(), *["--device", "cpu"] * ("import" not in line.split())]
        )
    )


def run(name: str, out: str, stop: tuple[float, int] | None = None) -> int | None:
    package, line = COMMANDS[name]
    child = multiprocessing.get_context("fork").Process(target=command, args=(package, line.replace("OUT", out)))
    child.start()
    if stop:
        time.sleep(stop[0])
        os.kill(child.pid or 0, stop[1])
    child.join()
    return child.exitcode


def results(folder: str) -> dict[str, np.ndarray]:
    """The arrays of every output that has its final name, without timings."""
    arrays = {}
    for path in Path(folder).glob("model.safetensors"):
        arrays |= safetensors.numpy.load_file(path)
    for path in Path(folder).glob("[!.]*.h5"):
        with h5py.File(path) as file:
            arrays |= {name: file[name][:] for name in file if "seconds" not in name and "restart" not in name}
    return arrays


def same(found: dict[str, np.ndarray], expected: dict[str, np.ndarray]) -> bool:
    return found.keys() == expected.keys() and all(
        np.allclose(found[k], expected[k], 1e-12, 1e-13, equal_nan=True) for k in found
    )


def trial(name: str, stop: tuple[float, int], expected: dict[str, np.ndarray]) -> tuple[bool, bool]:
    """Whether the stop came before the end, and whether nothing was lost."""
    shutil.rmtree("trial", ignore_errors=True)
    run(name, "trial", stop)
    left = results("trial")
    return not left, (not left or same(left, expected)) and run(name, "trial") == 0 and same(results("trial"), expected)


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.faults", description=__doc__)
    parser.add_argument("--kills", type=int, default=50, help="stops that interrupt each command (default: 50)")
    parser.add_argument("--seed", type=int, default=0)
    options, failures = parser.parse_args(), 0
    for module in (
        "finetune.job",
        "fno.training.loop",
        "data_gen.formats.importing",
        "torch_cfd.runs.simulation",
        "torch._dynamo",
    ):
        importlib.import_module(module)  # so that the kills land in the work, and not in the imports
    random = np.random.default_rng(options.seed)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        np.save("foreign.npy", random.standard_normal((60, 12, 32, 32)))
        for name in COMMANDS:
            if run(name, name):
                raise SystemExit(f"{name} fails without any fault")
            seconds, expected, outcomes = timed(lambda name=name: run(name, f"{name}-again")), results(name), []  # type: ignore[misc]
            while sum(interrupted for interrupted, _ in outcomes) < options.kills:
                stop = random.uniform(0, seconds), signal.SIGINT if len(outcomes) % 5 == 4 else signal.SIGKILL
                outcomes.append(trial(name, stop, expected))
            failures += (lost := sum(not intact for _, intact in outcomes))
            print(
                f"{name}: {options.kills} stops in mid-run, {len(outcomes) - options.kills} after the end, "
                f"{lost} with a wrong result",
                flush=True,
            )
    return int(failures > 0)


if __name__ == "__main__":
    raise SystemExit(main())
