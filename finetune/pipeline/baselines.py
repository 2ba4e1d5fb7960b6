"""What a refinement is compared with. Each finished row is kept, so that a stopped run continues."""

import itertools
import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from finetune.forecasts import ModelForecasts
from finetune.measurement import LastFrame, final_error
from finetune.pipeline.experiments import Experiment
from finetune.refinement import refine_frames
from finetune.results import Refinement, without_floor
from fno import load
from torch_cfd._support.files import replacing
from torch_cfd._support.jobs import Job
from torch_cfd._support.progress import progress
from torch_cfd.storage import Dataset

STEP_RISE = 1.2
"""The search for the cheapest accurate solve raises the number of steps by this factor."""

Row = dict[str, float]
Method = Callable[[int], Row]
"""From a test trajectory's position to its figures."""


@dataclass
class Baselines:
    """The other ways to the same forecasts.

    Args:
        experiment: What was run.
        folder: Where its files are.
        forecasts: The main network's.
        refined: Their refinement, with a solved truth.
        device: Where the baselines run.
    """

    experiment: Experiment
    folder: Path
    forecasts: ModelForecasts
    refined: Dataset
    device: torch.device

    def all(self) -> dict[str, dict[str, list[float]]]:
        """Each method's figures by name, with a value for each trajectory that it ran on."""
        everyone = self.refined.samples
        few = min(everyone, self.experiment.compared_samples)
        methods: dict[str, tuple[Method, int]] = {}
        if self.experiment.fno3d is not None:
            methods["FNO3d, same epochs"] = (self._fno3d, everyone)
        methods |= {
            "refinement without the network": (self._without_network, everyone),
            "solver alone, equal accuracy": (self._equal_accuracy, everyone),
            "solver alone, equal time": (self._equal_time, everyone),
            "the grid's own error": (self._grid_error, everyone),
        }
        for optimizer, norm in itertools.product(("gauss-newton", "lbfgs", "adam"), ("h-1", "l2")):
            methods[f"compared: {optimizer}, {norm}"] = (partial(self._tuned, optimizer, norm), few)
        if self.experiment.preset == "taylor-green":
            methods["refined, against the exact solution"] = (self._refined_against_exact, everyone)
            methods["RK2/CN at dt = 1e-4, against the exact solution"] = (self._published_solver, everyone)
        with progress("baselines", sum(count for _, count in methods.values()), unit="run") as bar:
            return {name: self._columns(name, method, count, bar.update) for name, (method, count) in methods.items()}

    def _columns(self, name: str, method: Method, count: int, tick: Callable[[], object]) -> dict[str, list[float]]:
        path = self.folder / "baselines.json"
        job = Job({"refinement": self.refined.fingerprint})
        stored = json.loads(path.read_text("utf-8")) if path.exists() else {}
        if not job.matches({"refinement": stored.get("job")}):
            stored = {"job": self.refined.fingerprint}
        rows = []
        for member in range(count):
            key = f"{name} {member}"
            if key not in stored:
                stored[key] = method(member)
                with replacing(path, locked=True) as temporary:
                    temporary.write_text(json.dumps(stored), "utf-8")
            rows.append(stored[key])
            tick()
        return {column: [row[column] for row in rows] for column in rows[0]}

    def _last_frame(self, member: int) -> LastFrame:
        return LastFrame.of(self.forecasts, member, self.device)

    def _truth(self, member: int) -> Tensor:
        return torch.from_numpy(self.refined.file["truth"][member, -1])

    def _row(self, member: int, result: Refinement) -> Row:
        report = result.report
        return {
            "error": final_error(result.trajectory, self._truth(member)),
            "estimate": without_floor(report.estimate_after[-1].item(), report.floor[-1].item()).item(),
            "seconds": result.seconds,
            "updates": len(report.residuals) - 1,
        }

    def _solve(self, member: int, **options: Any) -> tuple[Tensor, float]:
        return self._last_frame(member).timed_solve(self.refined.times, **options)

    @torch.no_grad()
    def _fno3d(self, member: int) -> Row:
        model = load(self.folder / "fno3d", self.device)
        (future,) = model(self.forecasts.history(member, self.device)[None].float())
        return {"error": final_error(future.double(), self._truth(member))}

    def _without_network(self, member: int) -> Row:
        flow, field, start = self._last_frame(member)
        held_still = field.expand(len(self.refined.times) + 1, *field.shape)
        options = self.experiment.tuning.but(sampling="exact")
        return self._row(member, refine_frames(flow, held_still, [start, *self.refined.times], **dict(options))[0])

    def _tuned(self, optimizer: str, norm: str, member: int) -> Row:
        iterations = None if optimizer == "gauss-newton" else self.experiment.compared_iterations
        options = self.experiment.tuning.but(optimizer=optimizer, norm=norm, iterations=iterations)
        return self._row(member, self.forecasts.refine(member, options, self.device))

    def _with_steps(self, member: int, steps: int) -> Row:
        frames, seconds = self._solve(member, dt=self.refined.spacing / steps)
        return {"error": final_error(frames, self._truth(member)), "seconds": seconds}

    def _refinement_steps(self, member: int) -> int:
        return max(1, round(self.refined.spacing / self.refined.file["dt"][member]))

    def _equal_accuracy(self, member: int) -> Row:
        """The fewest fixed steps that are as accurate as the refinement."""
        steps = 1
        while True:
            row = self._with_steps(member, steps)
            if row["error"] <= self.refined.file["error_after"][member] or steps >= 2 * self._refinement_steps(member):
                return row
            steps = math.ceil(STEP_RISE * steps)

    def _equal_time(self, member: int) -> Row:
        steps = self._refinement_steps(member)
        share = self.refined.file["seconds"][member] / self._with_steps(member, steps)["seconds"]
        return self._with_steps(member, max(1, int(steps * share)))

    def _grid_error(self, member: int) -> Row:
        """The truth, against a solve from the same frame on a grid twice as fine."""
        flow, field, start = self._last_frame(member)
        grid = flow.grid.resized([2 * n for n in flow.grid.shape])
        finer = LastFrame(flow.on(grid), grid.resample(field), start)
        reference, _ = finer.timed_solve(self.refined.times[-1:], tolerance=self.experiment.tuning.tolerance)
        return {"error": final_error(grid.resample(self._truth(member))[None], reference[-1])}

    def _exact(self, member: int) -> Tensor:
        """Taylor–Green vortex number i at the final time. It decays as exp(−2κ²νt), with κ = i + 1."""
        settings = self.experiment.settings
        wavenumber = int(self.refined.indices[member]) + 1
        x, y = (wavenumber * points for points in self.refined.equation(member).grid.coordinates())
        if settings.form == "vorticity":
            shape = 2 * wavenumber * x.sin() * y.sin()
        else:
            shape = torch.stack([x.sin() * y.cos(), -x.cos() * y.sin()])
        return shape * math.exp(-2 * wavenumber**2 * settings.viscosity * self.refined.times[-1])

    def _refined_against_exact(self, member: int) -> Row:
        return {"error": final_error(self.refined.read(member, -1), self._exact(member))}

    def _published_solver(self, member: int) -> Row:
        frames, seconds = self._solve(member, dt=1e-4, stepper="rk2-cn")
        return {"error": final_error(frames, self._exact(member)), "seconds": seconds}
