"""The imperfect histories, their true futures, and the networks that forecast them."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import data_gen
import fno
import torch_cfd as cfd
from torch_cfd._support.files import replacing
from torch_cfd.runs import flows
from torch_cfd.runs.presets import PRESETS
from torch_cfd.storage import Dataset

KNOWN = 10
STORED = (64, 64)
FIRST_TEST_SAMPLE = 10_000
"""Beyond every preset's training samples."""
WINDOWS_PER_EPOCH = 250
SPIN_UP_GRID = (96, 96)
SETTLING_TIME = 3.0
"""Kolmogorov flow spins up on a coarse grid, and spends this last part of its warm-up on the fine one."""


@dataclass(frozen=True)
class Family:
    """A preset's flow, computed finely for testing, and a network trained on the preset's own 64² data.

    Args:
        preset: The flow.
        grid: Points on each axis of the test trajectories.
        out_steps: Frames to forecast.
        training_samples: Trajectories for ten epochs of `fno train`.
    """

    preset: str
    grid: int
    out_steps: int
    training_samples: int

    def network(self, folder: Path) -> torch.nn.Module:
        """The trained network. It is kept in `folder`, with its data."""
        data = data_gen.generate(self.preset, self.training_samples, folder / self.preset / "data.h5")
        windows = math.ceil(WINDOWS_PER_EPOCH / self.training_samples)
        settings = {"carry": True, "epochs": 10, "windows": windows, "out_steps": self.out_steps}
        return fno.train(data, folder / self.preset / "model", **settings).model

    def trajectory(self, number: int, folder: Path) -> tuple[cfd.Equation, Tensor, np.ndarray]:
        """The equation on the stored grid, a test trajectory (time, grid, grid), and its times."""
        settings = PRESETS[self.preset].settings
        times = settings.warmup + settings.spacing * np.arange(KNOWN + self.out_steps)
        path = folder / self.preset / f"test-{number}.npy"
        if not path.exists():
            with replacing(path) as temporary:
                np.save(temporary, self._solve(FIRST_TEST_SAMPLE + number, times).numpy())
        return flows.build_equation(settings, STORED), torch.from_numpy(np.load(path)), times

    def _solve(self, sample: int, times: np.ndarray) -> Tensor:
        settings = PRESETS[self.preset].settings.but(grid=self.grid, resolution=self.grid)
        flow = flows.build_equation(settings, settings.computing_shape)
        field = flows.initial_field(settings, sample)
        start = 0.0
        if self.preset == "kolmogorov":
            coarse = flow.on(flow.grid.resized(SPIN_UP_GRID))
            settled = times[0] - SETTLING_TIME
            (field,) = cfd.solve(coarse, coarse.grid.resample(field).float(), [settled], tolerance=1e-3)
            (field,) = cfd.solve(flow, flow.grid.resample(field), times[:1], t0=settled, tolerance=1e-3)
            start = times[0]
        return cfd.solve(flow, field.double(), times, t0=start)


KOLMOGOROV = Family("kolmogorov", 384, 10, 32)
DECAYING = Family("decaying-turbulence", 256, 10, 136)
FORCED = Family("forced-turbulence", 64, 40, 160)
FNO_PAPER = Family("fno-1e-5", 64, 10, 60)


@dataclass(frozen=True)
class Case:
    """One row of the table.

    Args:
        title: Its words.
        family: The flow.
        target: The mean error at the final frame that it must reach.
        points: Whether frames are every so many points, and not truncations.
        noise: White noise in the known frames, as a share of their RMS.
        missing: The share of their values that is missing, at random.
        viscosity_factor: The stated viscosity over the true one. Unless it is 1, the viscosity is fitted.
    """

    title: str
    family: Family
    target: float
    points: bool = False
    noise: float = 0.0
    missing: float = 0.0
    viscosity_factor: float = 1.0

    def sampled(self, fine: Tensor) -> Tensor:
        """The true frames (time, 64, 64) of a finer trajectory."""
        stride = fine.shape[-1] // STORED[-1]
        return fine[:, ::stride, ::stride] if self.points else cfd.Grid(STORED).resample(fine)

    def history(self, frames: Tensor, number: int) -> Tensor:
        """The known frames of trajectory `number`, with their noise and gaps."""
        random = np.random.default_rng(number)
        known = frames[:KNOWN]
        known = known + self.noise * known.square().mean().sqrt() * torch.from_numpy(random.normal(size=known.shape))
        return known.masked_fill(torch.from_numpy(random.random(known.shape) < self.missing), math.nan)


CASES = {
    "truncated": Case("Kolmogorov, 384² truncated", KOLMOGOROV, 1e-4),
    "points": Case("the same, every 6th point", KOLMOGOROV, 1e-2, points=True),
    "noisy": Case("the same, truncated, 2% noise", KOLMOGOROV, 2.5e-2, noise=0.02),
    "fit": Case("the same, truncated, ν 30% wrong and fitted", KOLMOGOROV, 1e-4, viscosity_factor=1.3),
    "decaying": Case("decaying, 256² truncated", DECAYING, 3e-3),
    "fno-file": Case("a file by the FNO paper's recipe, ν = 1e-5", FNO_PAPER, 5e-3, points=True),
    "forced": Case("forced, 10% noise, 40 frames", FORCED, 3e-3, noise=0.1),
    "gappy": Case("forced, 90% missing, 5% noise, 40 frames", FORCED, 1e-2, noise=0.05, missing=0.9),
}


def file_trajectory(path: Path, number: int) -> tuple[cfd.Equation, Tensor, np.ndarray]:
    """`Family.trajectory` for one sample of an imported file in the FNO paper's layout, from t = 1 as in that paper."""
    frames = slice(1, 1 + KNOWN + FNO_PAPER.out_steps)
    with Dataset(path) as data:
        return data.equation(number), data.read(number)[frames].double(), data.times[frames]
